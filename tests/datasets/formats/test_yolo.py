"""YOLO datasets: splits, row types, and the round trip through an export."""

import shutil

import pytest
from PIL import Image

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.export import write_dataset
from gramsld_ray.datasets.labels import read_labels
from gramsld_ray.errors import GramsldError

ROW, OTHER_ROW, XYXY = "0 0.2 0.25 0.2 0.3", "0 0.75 0.7 0.3 0.4", [20, 10, 60, 40]


def write_files(root, files):
    for name, text in files.items():
        Location.parse(root / name).write(text.encode())


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200, 100)).save(root / name)
    return Location.parse(root)


def read_boxes(source, images, **options):
    labels = read_labels([source], images, list_images(images), **options)
    return {name: image.boxes.xyxy.round(3).tolist() for name, image in labels.images.items()}


@pytest.mark.parametrize("source", ["data.yaml", ""])
@pytest.mark.parametrize(
    ("config", "label_file"),
    [
        ("train: images/train", "labels/train/a.txt"),
        ("train: [images/first, images/second]", "labels/second/a.txt"),
        ("path: /content/datasets/carts\nval: images/val", "labels/val/a.txt"),
        ("path: carts\ntrain: images", "carts/labels/a.txt"),
        ("path: data\ntrain: ../train/images", "train/labels/a.txt"),
        ("train: C:\\carts\\train\\images\\", "train/labels/a.txt"),
        ("train: train.txt", "labels/all/a.txt"),
    ],
)
def test_read_labels_reads_only_the_declared_splits(tmp_path, config, label_file, source):
    other_files = ["runs/detect/predict/labels/b.txt", "labels_old/a.txt", "output/labels/b.txt"]
    files = dict.fromkeys(other_files, OTHER_ROW) | {"runs/detect/val/predictions.json": '[{"image_id": 1}]'}
    files |= {"data.yaml": f"{config}\nnames: [cart]", label_file: ROW, "train.txt": "./images/all/a.jpg\n"}
    write_files(tmp_path / "project", files | {"requirements.txt": "2to3"})
    images = write_images(tmp_path / "pool", "a.jpg", "b.jpg")
    assert read_boxes(tmp_path / "project" / source, images) == {"a.jpg": [XYXY]}


def test_read_labels_uses_the_given_dataset_file(tmp_path):
    files = {f"{name}.yaml": f"train: {name}/images\nnames: [{name}]" for name in ("new", "old")}
    write_files(tmp_path, files | {"new/labels/a.txt": ROW, "old/labels/a.txt": OTHER_ROW})
    images = write_images(tmp_path / "pool", "a.jpg")
    labels = read_labels([tmp_path / "old.yaml"], images, list_images(images))
    assert (labels.classes, labels.images["a.jpg"].boxes.xyxy.round().tolist()) == (["old"], [[120, 50, 180, 90]])


@pytest.mark.parametrize(
    ("row", "config"),
    [
        (f"{ROW} 0.15 0.2 2 0.25 0.3 2 0 0 0", ""),
        (f"{ROW} 0.15 0.2 1 0.25 0.3 1", ""),
        (f"{ROW} 0.15 0.2 0.25 0.3", "kpt_shape: [2, 2]"),
        (f"{ROW} 0.9 1", ""),
        ("0 0.2 0.1 0.3 0.25 0.2 0.4 0.1 0.25", ""),
        ("0 0.2 0.1 0.3 0.25 0.2 0.4 0.1 0.25 0.9", ""),
        ("0 0.1 0.1 0.3 0.1 0.3 0.4 0.2 0.4 0.1 0.3", ""),
        ("0 0.2 0.25 0.3 0.4 0.1 0.1", "task: segment"),
    ],
    ids=["pose", "occluded pose", "2D pose", "track", "OBB", "scored OBB", "polygon", "declared polygon"],
)
def test_read_labels_finds_the_box_of_each_row_type(tmp_path, row, config):
    write_files(tmp_path / "yolo", {"data.yaml": f"names: [cart]\n{config}", "a.txt": row})
    assert read_boxes(tmp_path / "yolo", write_images(tmp_path / "pool", "a.jpg")) == {"a.jpg": [XYXY]}


@pytest.mark.parametrize("keypoints", ["0.15 0.2 0.25 0.3", "0.15 0.2 0.98 0.25 0.3 0.71"])
def test_read_labels_refuses_rows_that_can_be_keypoints_or_polygons(tmp_path, keypoints):
    write_files(tmp_path / "yolo", {"classes.txt": "cart", "a.txt": f"{ROW} {keypoints}"})
    with pytest.raises(GramsldError, match=r"a\.txt, line 1 .*kpt_shape"):
        read_boxes(tmp_path / "yolo", write_images(tmp_path / "pool", "a.jpg"))


@pytest.mark.parametrize("boxes", [[XYXY], []])
@pytest.mark.parametrize("name", ["classes.jpg", "labels.jpg", "train.jpg", "x/y/test.jpg", " a.jpg", " x/a .jpg"])
def test_write_dataset_round_trips_reserved_and_spaced_names(tmp_path, name, boxes):
    expected = {"a.jpg": [XYXY], "b.jpg": [XYXY], name: boxes}
    images = write_images(tmp_path / "pool", *expected)
    items = [LabelledImage(name, (200, 100), Detections.of(rows)) for name, rows in expected.items()]
    write_dataset(Location.parse(tmp_path / "out"), "yolo", ["cart"], items, images)
    assert read_boxes(tmp_path / "out", images) == expected
    assert read_labels([tmp_path / "out"], images, list_images(images)).classes == ["cart"]


def test_write_dataset_keeps_automatic_labels_automatic_until_edited(tmp_path):
    statuses = {"a.jpg": "human", "b.jpg": "confident", "c.jpg": "doubtful"}
    images = write_images(tmp_path / "pool", *statuses, "d.jpg")
    items = [LabelledImage(name, (200, 100), Detections.of(XYXY), status) for name, status in statuses.items()]
    items.append(LabelledImage("d.jpg", (200, 100), Detections.of(), "confident"))
    write_dataset(Location.parse(tmp_path / "out"), "yolo", ["cart"], items, None)
    archive = shutil.make_archive(tmp_path / "labels", "zip", tmp_path / "out/labels")
    for source in (tmp_path / "out", tmp_path / "out/data.yaml", tmp_path / "out/labels", archive):
        assert list(read_boxes(source, images, empty="empty")) == ["a.jpg"]
    file = tmp_path / "out/labels/train/b.txt"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(GramsldError, match="Automatic labels"):
        read_boxes(file, images)
    file.write_text(OTHER_ROW)
    assert list(read_boxes(tmp_path / "out", images)) == ["a.jpg", "b.jpg"]


SPLIT_NAMED_POOL = ["1.jpg", "train/1.jpg", "val/1.jpg", "train/train/1.jpg"]


def export_distinct_boxes(tmp_path, names):
    images = write_images(tmp_path / "pool", *SPLIT_NAMED_POOL)
    expected = {name: [[20 + 10 * index, 10, 100, 50]] for index, name in enumerate(names)}
    items = [LabelledImage(name, (200, 100), Detections.of(rows)) for name, rows in expected.items()]
    write_dataset(Location.parse(tmp_path / "out"), "yolo", ["cart"], items, images)
    return images, expected


@pytest.mark.parametrize("names", [SPLIT_NAMED_POOL, SPLIT_NAMED_POOL[:2], ["1.jpg"], ["train/1.jpg"]])
def test_write_dataset_round_trips_directories_named_like_splits(tmp_path, names):
    images, expected = export_distinct_boxes(tmp_path, names)
    archive = shutil.make_archive(tmp_path / "labels", "zip", tmp_path / "out/labels")
    for source in (tmp_path / "out", tmp_path / "out/labels", archive):
        assert read_boxes(source, images) == expected
    copies = read_boxes(tmp_path / "out", Location.parse(tmp_path / "out/images"))
    assert {name.partition("/")[2]: boxes for name, boxes in copies.items()} == expected


def test_read_labels_omits_the_exported_labels_of_a_deleted_image(tmp_path):
    images, expected = export_distinct_boxes(tmp_path, SPLIT_NAMED_POOL)
    (images / "1.jpg").delete()
    del expected["1.jpg"]
    assert read_boxes(tmp_path / "out", images) == expected
