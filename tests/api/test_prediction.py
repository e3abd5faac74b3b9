import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

import gramsld_ray
from gramsld_ray import GramsldError
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.data.visualisation import DrawingWriter
from gramsld_ray.datasets.labels import read_dataset


@pytest.fixture(scope="module")
def detector(finished_run):
    return gramsld_ray.load(finished_run)


@pytest.fixture
def images_directory(tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "images/a.jpg")
    return tmp_path / "images"


def read_rgb(file):
    return read_image(Location.parse(file)).rgb


def test_predict_draws_images_and_video_and_matches_load(synthetic_dataset, finished_run, detector, tmp_path):
    images = tmp_path / "images"
    scenes = [read_rgb(file) for file in sorted((synthetic_dataset.root / "test").iterdir())[:4]]
    (images / "sub").mkdir(parents=True)
    Image.fromarray(scenes[0]).save(images / "sub/a.png")
    (images / "broken.jpg").write_text("no image")
    video = cv2.VideoWriter(str(images / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 4, (320, 240))
    for scene in scenes:
        video.write(cv2.resize(scene[..., ::-1], (320, 240)))
    video.release()

    output_file, drawn = tmp_path / "predictions.json", images / "drawn"
    result = gramsld_ray.predict(
        finished_run / "model", images, output_file, draw=drawn, frames_per_second=2, quiet=True
    )

    names = ["clip.avi_frame000000.jpg", "clip.avi_frame000002.jpg", "sub/a.png"]
    assert (result.images, list(result.unreadable)) == (3, ["broken.jpg"])
    drawings = [file.name for file in list_images(Location.parse(drawn))]
    assert drawings == [*names[:2], "sub/a.png.jpg"]
    assert not any("drawn" in file.name for file in list_images(Location.parse(images)))
    written = read_dataset(output_file)
    assert result.boxes > 3
    for name, drawing in zip(names, drawings, strict=True):
        rgb, expected = read_rgb(images / name), written.images[name].boxes
        predictions = detector(rgb)
        assert predictions.names == [written.classes[index] for index in expected.class_id]
        assert predictions.boxes == pytest.approx(expected.xyxy, abs=0.5)
        assert predictions.scores == pytest.approx(expected.score, abs=0.01)
        assert np.abs(read_rgb(drawn / drawing).astype(int) - rgb).max() > 100


def test_load_does_not_import_ray(finished_run):
    code = "import sys, numpy, gramsld_ray; gramsld_ray.load(sys.argv[1])(numpy.zeros((9, 9, 3), 'uint8'), 0)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'ray' not in sys.modules", finished_run], check=True)


def test_load_applies_min_score_to_strided_array(synthetic_dataset, detector):
    rgb = read_rgb(min((synthetic_dataset.root / "test").iterdir()))[:, ::-1]
    low_score_predictions = detector(rgb, min_score=0.02)
    assert len(detector(rgb, 1)) == 0 < len(detector(rgb, 0.1)) < len(low_score_predictions)
    assert low_score_predictions.scores.tolist() == sorted(low_score_predictions.scores, reverse=True)
    with pytest.raises(GramsldError, match="between 0 and 1"):
        detector(rgb, 50)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("image.jpg", "NumPy array, not a str"),
        *[(np.zeros(shape, np.uint8), "shape") for shape in [(8, 8), (8, 8, 4), (3, 8, 8), (1, 8, 8, 3), (0, 8, 3)]],
        (np.zeros((8, 8, 3), np.float32), "not float32"),
    ],
)
def test_load_rejects_invalid_array(detector, image, message):
    with pytest.raises(GramsldError, match=message):
        detector(image)


def test_load_rejects_missing_or_damaged_model(finished_run, tmp_path):
    with pytest.raises(GramsldError, match="no model"):
        gramsld_ray.load(tmp_path)
    model = shutil.copytree(finished_run / "model", tmp_path / "model")
    min(model.glob("*.safetensors"), key=lambda file: file.stat().st_size).write_bytes(b"truncated")
    with pytest.raises(GramsldError, match="damaged"):
        gramsld_ray.load(model)


def test_drawing_writer_scales_boxes_with_downscaled_image(images_directory, tmp_path):
    Image.new("RGB", (8192, 400)).save(images_directory / "wide.png")
    drawings = DrawingWriter(Location.parse(images_directory), Location.parse(tmp_path / "drawn"))
    drawings.write("wide.png", Detections.of([2000, 200, 4000, 380]), ["café <b>"])
    drawing = read_rgb(tmp_path / "drawn/wide.png.jpg")
    assert drawing.shape == (200, 4096, 3)
    assert np.flatnonzero(drawing[150].max(axis=1) > 128)[[0, -1]].tolist() == [1000, 2000]


def test_drawing_writer_overwrites_only_drawings(images_directory, tmp_path):
    drawings = DrawingWriter(Location.parse(images_directory), Location.parse(tmp_path / "drawn"))
    drawings.create()
    drawings.write("a.jpg", Detections.of(), [])
    drawings.check_overwrite(["a.jpg"])
    shutil.copy(images_directory / "a.jpg", tmp_path / "drawn/a.jpg")
    with pytest.raises(GramsldError, match="not drawn by `predict`"):
        drawings.check_overwrite(["a.jpg"])


@pytest.mark.parametrize(
    ("draw", "message"),
    [("images", "holds files"), (".", "holds files"), ("images/a.jpg", "is a file"), ("run/model", "taken")],
)
def test_predict_refuses_to_draw_among_other_files(images_directory, tmp_path, draw, message):
    with pytest.raises(GramsldError, match=message):
        gramsld_ray.predict(
            tmp_path / "run", images_directory / "a.jpg", tmp_path / "predictions.json", draw=tmp_path / draw
        )
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.jpg", "images"]


@pytest.mark.parametrize("frames_per_second", [0, -1, float("nan"), float("inf")])
def test_predict_rejects_invalid_frames_per_second(images_directory, tmp_path, frames_per_second):
    with pytest.raises(GramsldError, match="frames per second"):
        gramsld_ray.predict(
            tmp_path / "run", images_directory, tmp_path / "predictions.json", frames_per_second=frames_per_second
        )
