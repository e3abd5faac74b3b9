import json
import subprocess
import sys

import pytest

import gramsld_ray
from gramsld_ray import GramsldError


def build_coco(classes, images, first_id=1):
    """`images` holds each image's boxes, as (class, score or None)."""
    boxes = [
        {"image_id": image_id, "category_id": first_id + classes.index(name), "bbox": [0, 0, 5, 5]}
        | ({} if score is None else {"score": score})
        for image_id, image_boxes in enumerate(images, first_id)
        for name, score in image_boxes
    ]
    return {
        "images": [{"id": first_id + i, "file_name": f"{i}.jpg"} for i in range(len(images))],
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(classes, first_id)],
        # Not in the order of the images.
        "annotations": boxes[::-1],
    }


PREDICTIONS = build_coco(
    ["boat", "cat", "fork", "knife"],
    [
        [("fork", 0.9), ("knife", 0.35), ("knife", 0.25)],
        [("fork", 0.91), ("knife", 0.8), ("boat", 0.7)],
        [("knife", 0.4), ("cat", 0.6), ("cat", 0.45)],
        [],
    ],
    first_id=7,
)
EXPECTED_BOXES = [box for box in PREDICTIONS["annotations"] if box["score"] in (0.9, 0.35, 0.91, 0.8, 0.6)]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = build_coco(["knife", "fork", "boat"], [[("fork", None), ("knife", None)], [("boat", None)]])
    percent = [box | {"score": 90} for box in EXPECTED_BOXES]
    documents = {
        "labels": labels,
        "predictions": PREDICTIONS,
        "results": PREDICTIONS["annotations"],
        "percent": percent,
        "none": [],
    }
    for name, document in (documents | {"dogs": build_coco(["dog"], [[("dog", 0.9)]])}).items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))


def test_rescore_adds_and_drops_boxes_and_preserves_other_fields(tmp_path, capsys):
    result = gramsld_ray.rescore("predictions.json", "labels.json", "kept.json")
    assert json.loads((tmp_path / "kept.json").read_text()) == PREDICTIONS | {"annotations": EXPECTED_BOXES}
    assert (result.boxes, result.kept, result.rescued, result.dropped) == (9, 5, 1, 1)
    assert "rho alone: cat" in capsys.readouterr().err


def test_rescore_reads_results_list_without_ray_or_torch(tmp_path):
    arguments = [
        "rescore",
        "results.json",
        "--ids",
        "predictions.json",
        "--labels",
        "labels.json",
        "--out",
        "kept.json",
    ]
    process = subprocess.run([sys.executable, "-X", "importtime", "-m", "gramsld_ray", *arguments], capture_output=True)
    assert json.loads((tmp_path / "kept.json").read_text()) == EXPECTED_BOXES
    assert not {b"torch", b"ray"} & set(process.stderr.split())


def test_rescore_accepts_empty_predictions():
    assert gramsld_ray.rescore("none.json", "labels.json", "kept.json", "predictions.json").kept == 0


@pytest.mark.parametrize(
    ("predictions_file", "ids_file", "output_file", "message"),
    [
        ("results.json", None, "kept.json", "--ids must name"),
        ("percent.json", "predictions.json", "kept.json", "`score` from 0 to 1"),
        ("labels.json", None, "kept.json", "`score` from 0 to 1"),
        ("dogs.json", None, "kept.json", "No class of"),
        ("predictions.json", None, "labels.json", "already exists"),
    ],
)
def test_rescore_rejects_invalid_input(predictions_file, ids_file, output_file, message):
    with pytest.raises(GramsldError, match=message):
        gramsld_ray.rescore(predictions_file, "labels.json", output_file, ids_file)
