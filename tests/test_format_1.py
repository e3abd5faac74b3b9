"""A run and a model that commit 15c0515 stored. format_1/README.md says how they were made."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import gramsld_ray
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.detectors.hardware import portable

FIXTURE = Path(__file__).parent / "format_1"
EXPECTED_BOXES = json.loads((FIXTURE / "expected.json").read_text())
AUDITED_NAMES = sorted(json.loads(next((FIXTURE / "run/audit").iterdir()).read_text())["unit_boxes"])
REQUESTED_NAMES = (FIXTURE / "run/to_label.txt").read_text().split()
SHORT_TRAINING = {"input_size": 98, "views": 0, "steps": 4, "max_rounds": 0, "refine": False, "folds": 0}


def read_test_image(name):
    return np.array(Image.open(FIXTURE / "test" / name))


def assert_same_boxes(boxes, class_ids, scores, expected_rows, pixel_tolerance, score_tolerance):
    """In any order, since rounding may swap boxes with nearly equal scores."""
    assert len(boxes) == len(expected_rows) > 0
    for *box, class_id, score in expected_rows:
        is_close = (np.abs(boxes - box).max(axis=1) < pixel_tolerance) & (np.abs(scores - score) < score_tolerance)
        assert (is_close & (class_ids == class_id)).any(), (box, class_id, score)


def write_returned_batch(root):
    """The ground truth of the images that `review` requested."""
    coco = json.loads((root / "train.json").read_text())
    coco["images"] = [image for image in coco["images"] if image["file_name"] in REQUESTED_NAMES]
    image_ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] in image_ids]
    (root / "batch.json").write_text(json.dumps(coco))


def test_load_gives_the_released_boxes(format_1_root):
    with portable():
        detector = gramsld_ray.load(format_1_root / "run")
        for name, expected in EXPECTED_BOXES.items():
            for min_score in (None, 0):
                predictions = detector(read_test_image(name), min_score)
                assert_same_boxes(
                    predictions.boxes, predictions.class_ids, predictions.scores, expected[str(min_score)], 0.1, 2e-3
                )


def test_export_onnx_gives_the_released_boxes(format_1_onnx):
    session = onnxruntime.InferenceSession(format_1_onnx)
    for name, expected in EXPECTED_BOXES.items():
        outputs = session.run(["boxes", "class_ids", "scores"], {"image": read_test_image(name)})
        assert_same_boxes(*outputs, expected["None"], 0.5, 0.01)


def test_export_keeps_every_image_status_and_box(format_1):
    gramsld_ray.export(format_1 / "run", "coco", format_1 / "exported.json", quiet=True)
    actual, expected = (read_dataset(file) for file in (format_1 / "exported.json", FIXTURE / "run/labels.json"))
    assert (actual.classes, list(actual.images)) == (expected.classes, list(expected.images))
    for name, image in expected.images.items():
        assert actual.images[name].status == image.status
        assert actual.images[name].boxes.to_lists() == image.boxes.to_lists()


def test_review_repeats_the_released_sample(format_1):
    result = gramsld_ray.review(format_1 / "run", budget=6, audit=4)
    assert result.audit == AUDITED_NAMES
    assert (format_1 / "run/to_label.txt").read_text().split() == REQUESTED_NAMES


@pytest.mark.parametrize("label_files", [[], ["batch.json"]], ids=str)
def test_label_keeps_the_human_labels_and_scores_the_released_audit(format_1, in_process, label_files):
    write_returned_batch(format_1)
    labels = [format_1 / name for name in label_files]
    result = gramsld_ray.label(format_1 / "train", format_1 / "run", labels, settings=SHORT_TRAINING, quiet=True)
    assert (result.human, result.confident + result.doubtful) == ((20, 4) if labels else (14, 10))
    audits = [(audit.estimate.images, audit.sample_size, audit.provenance.labelled_count) for audit in result.audits]
    assert audits == ([(4, 4, 14)] if labels else [])
    written, human = read_dataset(format_1 / "run/labels.json"), read_dataset(FIXTURE / "human.json")
    for name, image in human.images.items():
        assert written.images[name].status == "human"
        assert written.images[name].boxes.to_lists() == image.boxes.to_lists()
    assert gramsld_ray.load(format_1 / "run").classes == human.classes
