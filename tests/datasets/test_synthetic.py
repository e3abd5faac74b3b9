import json

import cv2
import numpy as np
import pytest

from gramsld_ray.datasets.synthetic import CLASSES, generate_dataset


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    generate_dataset(directory, train=60, test=3, seed=0)
    return directory


def read_classes_by_image(directory):
    coco = json.loads((directory / "train.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    return [
        [names[box["category_id"]] for box in coco["annotations"] if box["image_id"] == image["id"]]
        for image in coco["images"]
    ]


@pytest.mark.parametrize(("split", "count"), [("train", 60), ("test", 3)])
def test_generate_dataset_lists_exactly_the_written_images(directory, split, count):
    names = [image["file_name"] for image in json.loads((directory / f"{split}.json").read_text())["images"]]
    assert len(names) == count
    assert sorted(names) == sorted(path.name for path in (directory / split).iterdir())


def test_generate_dataset_draws_zero_to_five_products(directory):
    counts = np.bincount([len(names) for names in read_classes_by_image(directory)])
    assert len(counts) == 6
    assert 1 <= counts[0] <= 8


def test_generate_dataset_uses_every_class_and_never_mixes_cans_with_cartons(directory):
    images = [set(names) for names in read_classes_by_image(directory)]
    assert set().union(*images) == set(CLASSES)
    shapes = [{name.partition("_")[2] for name in names} for names in images]
    assert any({"can", "bottle"} <= present for present in shapes)
    assert not any({"can", "carton"} <= present for present in shapes)


def test_generate_dataset_aligns_boxes_with_objects(directory):
    coco = json.loads((directory / "train.json").read_text())
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    cola = next(category["id"] for category in coco["categories"] if category["name"] == "cola_can")
    red_fractions = []
    for box in (box for box in coco["annotations"] if box["category_id"] == cola):
        x, y, w, h = map(int, box["bbox"])
        crop = cv2.imread(str(directory / "train" / files[box["image_id"]]))[y : y + h, x : x + w]
        red_fractions.append((crop[..., 2] > 2.0 * crop[..., 1]).mean())
    assert min(red_fractions) > 0.3


@pytest.mark.parametrize("size_wh", [(320, 240), (96, 128), (640, 200)])
def test_generate_dataset_keeps_boxes_inside_images_of_any_size(tmp_path, size_wh):
    generate_dataset(tmp_path, train=4, test=0, seed=1, size_wh=size_wh)
    assert cv2.imread(str(next((tmp_path / "train").iterdir()))).shape[1::-1] == size_wh
    xywh = np.array([box["bbox"] for box in json.loads((tmp_path / "train.json").read_text())["annotations"]])
    assert (xywh[:, :2] >= 0).all()
    assert (xywh[:, 2:] > 5).all()
    assert (xywh[:, :2] + xywh[:, 2:] <= size_wh).all()


def test_generate_dataset_depends_only_on_seed_split_and_index(directory, tmp_path):
    def first(root, split):
        return min((root / split).iterdir()).read_bytes()

    generate_dataset(tmp_path / "same", train=1, test=1, seed=0)
    generate_dataset(tmp_path / "other", train=1, test=1, seed=1)
    assert first(tmp_path / "same", "test") == first(directory, "test")
    assert first(tmp_path / "other", "test") != first(directory, "test")
    assert first(directory, "train") != first(directory, "test")
