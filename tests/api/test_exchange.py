import json
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import unquote
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gramsld_ray import GramsldError, convert, evaluate, export
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.output import remove_output_on_failure
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.annotation_package import write_package
from gramsld_ray.datasets.export import FORMATS, write_dataset
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.labels import read_dataset, read_labels
from gramsld_ray.pipeline.selection import export_annotation_batch
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.image_changes import record_image_fingerprints
from gramsld_ray.runs.image_source import record_images

FILES = ["a/1.jpg", "b/1.jpg", "1.jpg", "x.jpg", "x.png", "é & <1>#%20.JPG", "scan.tif", "train/images/v1.2.png"]
NAMES = sorted([*FILES, "phone.jpg", "clip.mp4_frame000010.jpg"])
CLASSES = ["cup", "<b>&'\"é"]
WHITE = Detections.of([10, 20, 40, 35], 1, 0.75)


@pytest.fixture(scope="module")
def source_images(tmp_path_factory):
    """Each is 100×60 when upright, and white at WHITE."""
    root, image = tmp_path_factory.mktemp("photos"), Image.new("RGB", (100, 60))
    image.paste("white", (10, 20, 40, 35))
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(root / "phone.jpg", exif=exif)
    video = cv2.VideoWriter(str(root / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 10, (100, 60))
    for number in range(12):
        video.write(np.array(image) * np.uint8(number == 10))
    video.release()
    return Location.parse(root)


@pytest.fixture
def labelled(source_images, tmp_path):
    """A run directory with four human images, three confident and three doubtful."""
    run = RunDirectory.check(tmp_path / "run")
    run.create()
    record_images(run, source_images.path)
    statuses = ["human"] * 4 + ["confident"] * 3 + ["doubtful"] * 3
    items = [LabelledImage(name, (100, 60), WHITE, status) for name, status in zip(NAMES, statuses, strict=True)]
    write_coco(run.labels, CLASSES, items)
    return run


def find_white_box(path):
    """Return the white box in stored pixels, ignoring EXIF orientation."""
    with Image.open(path) as image:
        return list(image.convert("L").point(lambda value: value > 127).getbbox())


def make_span_strategy(limit):
    return st.lists(st.integers(0, limit * 100), min_size=2, max_size=2, unique=True).map(sorted)


BOX = st.tuples(make_span_strategy(100), make_span_strategy(60), st.integers(0, 1), st.booleans())
CLASS = st.text("aZ é&<\"':,#0-中", min_size=1, max_size=5).map(lambda name: " ".join(name.split())).filter(bool)


@pytest.mark.parametrize("to", FORMATS)
@settings(max_examples=20)
@given(
    classes=st.lists(CLASS, min_size=2, max_size=2, unique=True),
    rows_by_name=st.dictionaries(st.sampled_from(NAMES), st.lists(BOX, max_size=3)),
    with_images=st.booleans(),
)
def test_write_dataset_round_trips_every_format(
    source_images, tmp_path_factory, to, classes, rows_by_name, with_images
):
    # Both files of one stem, or else YOLO's x.txt could mean either.
    rows_by_name = rows_by_name | {"x.jpg": [([0, 10000], [0, 6000], 0, False)], "x.png": []}
    items = []
    for name, rows in sorted(rows_by_name.items()):
        columns = [(np.divide([x[0], y[0], x[1], y[1]], 100), class_id, 1, ignore) for x, y, class_id, ignore in rows]
        items.append(LabelledImage(name, (100, 60), Detections.of(*zip(*columns, strict=True))))
    out = Location.parse(tmp_path_factory.mktemp(to) / "out")
    write_dataset(out, to, classes, items, source_images if with_images else None)
    reloaded = read_labels([out], source_images, list_images(source_images), empty="empty")
    assert list(reloaded.images) == [item.name for item in items]
    for item in items:
        expected, actual = item.boxes.objects if to == "yolo" else item.boxes, reloaded.images[item.name].boxes
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-6)
        assert [reloaded.classes[i] for i in actual.class_id] == [classes[i] for i in expected.class_id]
        assert actual.ignore.tolist() == expected.ignore.tolist()


def test_export_writes_a_trainable_yolo_dataset(labelled, tmp_path):
    assert export(labelled.root.path, "yolo", tmp_path / "out").images == len(NAMES)
    data = yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())
    assert data["names"] == dict(enumerate(CLASSES))
    train, val = (
        [p for p in (tmp_path / "out" / data[s]).rglob("*.*") if p.suffix not in (".txt", ".yaml")]
        for s in ("train", "val")
    )
    assert (len(train), len(val)) == (9, 1)
    assert val[0].relative_to(tmp_path / "out/images/val").as_posix() in NAMES[:4]
    for image in train + val:
        label = "/labels/".join(image.with_suffix(".txt").as_posix().rsplit("/images/", 1))
        assert np.loadtxt(label).tolist() == pytest.approx([1, 0.25, 27.5 / 60, 0.3, 0.25])
        assert find_white_box(image) == [10, 20, 40, 35]


@pytest.mark.parametrize("to", FORMATS)
def test_convert_omits_exported_automatic_labels(labelled, source_images, tmp_path, to):
    assert export(labelled.root.path, to, tmp_path / "out", confident=True).images == 7
    assert to == "yolo" or len(read_dataset(tmp_path / "out").images) == 7
    convert(tmp_path / "out", source_images.path, "coco", tmp_path / "back.json", quiet=True)
    assert list(read_dataset(tmp_path / "back.json").images) == NAMES[:4]


def test_export_reads_or_reports_edited_labels(labelled, tmp_path):
    content = labelled.labels.read()
    labelled.labels.write(content.replace(b'"image_id":9,', b'"image_id":1,'))
    assert export(labelled.root.path, "voc", tmp_path / "out", labels_only=True).boxes == 10
    assert sorted(len(image.boxes) for image in read_dataset(tmp_path / "out").images.values()) == [0, *[1] * 8, 2]
    labelled.labels.write(content.replace(b'"image_id":9,"category_id":2', b'"image_id":9,"category_id":3'))
    with pytest.raises(GramsldError, match=r"annotations\[8\]` has category_id 3"):
        export(labelled.root.path, "coco", tmp_path / "out.json")


def test_evaluate_scores_a_run_on_a_ground_truth_subset(labelled, tmp_path):
    ground_truth = [LabelledImage(f"there/{name}", (100, 60), WHITE) for name in ("scan.tif", "unknown.jpg")]
    write_coco(Location.parse(tmp_path / "truth.json"), CLASSES, ground_truth)
    scores = evaluate(labelled.labels.path, tmp_path / "truth.json")
    assert (scores.precision, scores.recall) == (1, 0.5)


@pytest.mark.parametrize(
    ("to", "out", "message"),
    [
        ("coco", "mine/notes.txt", "already exists"),
        ("onnx", "mine/notes.txt", "already exists"),
        ("yolo", "mine", "already exists"),
        ("coco", "mine", "is a directory"),
        ("voc", "run/model", "The run writes"),
        ("onnx", "new.onnx", "nothing to export"),
        ("csv", "new", "one of coco, yolo"),
    ],
)
def test_export_refuses_to_overwrite(labelled, tmp_path, to, out, message):
    Location.parse(tmp_path / "mine/notes.txt").write(b"mine")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(GramsldError, match=message):
        export(labelled.root.path, to, tmp_path / out)
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "mine/notes.txt").read_text() == "mine"


def test_export_handles_moved_or_changed_images(labelled, source_images, tmp_path):
    record_images(labelled, tmp_path / "gone")
    with pytest.raises(GramsldError, match="--images"):
        export(labelled.root.path, "voc", tmp_path / "out")
    Image.new("RGB", (9, 9)).save(tmp_path / "1.jpg")
    with pytest.raises(GramsldError, match=r"1\.jpg \(it is 9×9"):
        export(labelled.root.path, "voc", tmp_path / "out", images=tmp_path)
    assert not (tmp_path / "out").exists()
    assert export(labelled.root.path, "voc", tmp_path / "out", images=source_images.path).images == len(NAMES)
    assert export(labelled.root.path, "voc", tmp_path / "bare", labels_only=True).images == len(NAMES)


def test_record_images_redacts_credentials(labelled):
    record_images(labelled, "s3://key:secret@bucket/photos?region=eu-west-1&session_token=secret")
    assert json.loads((labelled.root / "steps/images.json").read())["images"] == "s3://bucket/photos?region=eu-west-1"


def test_convert_loads_neither_ray_nor_torch(labelled, source_images, tmp_path):
    arguments = [
        "convert",
        labelled.labels.path,
        "--images",
        source_images.path,
        "--to",
        "cvat",
        "--out",
        tmp_path / "out",
    ]
    script = "import sys; sys.modules.update(ray=None, torch=None); from gramsld_ray.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert "4 images with 4 boxes" in done.stdout and "Automatic labels" in done.stderr


def test_export_annotation_batch_prefills_automatic_labels(labelled, source_images, tmp_path):
    export_annotation_batch(labelled, source_images, NAMES, ["jar", CLASSES[1]], prefill=True)
    package = tmp_path / "run/package"
    config = ElementTree.parse(package / "label-studio/config.xml")
    assert [label.get("value") for label in config.iter("Label")] == ["jar", CLASSES[1], "cup"]
    for task in json.loads((package / "label-studio/tasks.json").read_text()):
        assert find_white_box(package / unquote(task["data"]["image"].partition("?d=")[2])) == [10, 20, 40, 35]
        (box,) = task["predictions"][0]["result"]
        assert [box["value"][key] for key in ("x", "width", "rectanglelabels")] == [10, 30, [CLASSES[1]]]
    names = [image.get("name") for image in ElementTree.parse(package / "annotations.xml").iter("image")]
    assert len(names) == len(NAMES) and zipfile.ZipFile(package / "images.zip").namelist() == names
    assert (package / "images/x.jpg").read_bytes() == (source_images / "x.jpg").read()
    assert read_image(Location.parse(package / "images/clip.mp4_frame000010.jpg")).size_wh == (100, 60)
    for untouched in ("annotations.xml", "label-studio/tasks.json"):
        with pytest.raises(GramsldError, match="No human label"):
            read_labels([package / untouched], source_images, list_images(source_images))


def test_write_package_replaces_the_package_and_keeps_user_files(source_images, tmp_path):
    out = Location.parse(tmp_path / "package")
    Image.new("RGB", (9, 9)).save(tmp_path / "only.jpg")
    for name in ("x.jpg", "x.png"):
        write_package(out, source_images, [], [LabelledImage(name, (100, 60), Detections.of())])
    assert not (tmp_path / "kept-from-package-1").exists()
    (out / "images/x.xml").write(b"an hour's work")
    write_package(out, source_images, [], [LabelledImage("1.jpg", (100, 60), Detections.of())])
    assert [entry.base_name for entry in (out / "images").list_entries()] == ["1.jpg"]
    assert (tmp_path / "kept-from-package-1/images/x.xml").read_text() == "an hour's work"
    assert [file.name for file in list_images(Location.parse(tmp_path))] == ["only.jpg"]


@pytest.mark.parametrize("to", ["yolo", "voc", "cvat", "label-studio"])
@pytest.mark.parametrize("name", ["b.jpg", "b.png", "b.bmp", "b.gif"])
def test_convert_omits_a_truncated_image(tmp_path, capsys, to, name):
    pool = tmp_path / "pool"
    pool.mkdir()
    for each in ("a.jpg", name):
        Image.effect_noise((100, 60), 50).convert("RGB").save(pool / each)
    (pool / name).write_bytes((pool / name).read_bytes()[:-1000])
    items = [LabelledImage(each, (100, 60), WHITE) for each in ("a.jpg", name)]
    write_coco(Location.parse(tmp_path / "labels.json"), CLASSES, items)
    written = convert(tmp_path / "labels.json", pool, to, tmp_path / "out")
    assert (written.images, written.boxes) == (1, 1) and name in capsys.readouterr().err
    assert not list((tmp_path / "out").rglob("b.*"))
    assert list(read_labels([tmp_path / "out"], Location.parse(pool), list_images(Location.parse(pool))).images) == [
        "a.jpg"
    ]


@pytest.mark.parametrize("to", FORMATS)
def test_convert_does_not_confirm_a_blank_image(source_images, tmp_path, to):
    items = [LabelledImage(name, (100, 60), WHITE, "") for name in ("a/1.jpg", "b/1.jpg")]
    items.append(LabelledImage("phone.jpg", (100, 60), Detections.of(), ""))
    write_coco(Location.parse(tmp_path / "labels.json"), CLASSES, items)
    convert(tmp_path / "labels.json", source_images.path, to, tmp_path / "out", quiet=True)
    labels = read_labels([tmp_path / "out"], source_images, list_images(source_images), requested_names=["phone.jpg"])
    assert list(labels.images) == ["a/1.jpg", "b/1.jpg"]


@pytest.mark.parametrize(("to", "expected_count"), [("coco", 9), ("voc", 8)])
def test_export_omits_images_that_changed_after_label(labelled, source_images, tmp_path, capsys, to, expected_count):
    pool = shutil.copytree(source_images.path, tmp_path / "pool")
    record_images(labelled, pool)
    record_image_fingerprints(labelled, dict(list_images(Location.parse(pool))), {})
    Image.effect_noise((100, 60), 50).save(pool / "x.jpg")
    (pool / "scan.tif").unlink()
    assert export(labelled.root.path, to, tmp_path / "out").images == expected_count
    assert not [name for name in read_dataset(tmp_path / "out").images if name.startswith("x.jpg")]
    warnings = capsys.readouterr().err
    assert "x.jpg" in warnings and "scan.tif" in warnings


def test_remove_output_on_failure_keeps_files_of_other_processes(tmp_path):
    with pytest.raises(KeyboardInterrupt), remove_output_on_failure(Location.parse(tmp_path / "out")) as output:
        (output / "images/train/a.jpg").write(b"partial")
        (output / "labels/a.txt").write(b"partial")
        (tmp_path / "out/labels/other.txt").write_text("other")
        raise KeyboardInterrupt
    assert sorted(path.name for path in (tmp_path / "out").rglob("*")) == ["labels", "other.txt"]
