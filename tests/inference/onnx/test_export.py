import json
from dataclasses import replace
from itertools import cycle

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.base import BoxTensors
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.inference.loaded_detector import LoadedDetector
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.onnx import export
from gramsld_ray.method import agreement

THRESHOLDS = agreement.Thresholds(0.6, 0.6, rho=0.5, rho_co=0.3, prior=None, ignore_doubtful=True)


@pytest.fixture(scope="module")
def model(format_1_root):
    return Model.load(Location.parse(format_1_root / "run/model"))


@pytest.fixture(scope="module")
def session(format_1_onnx):
    return onnxruntime.InferenceSession(format_1_onnx)


def test_export_onnx_writes_one_file_of_standard_operators_with_class_names(model, format_1_onnx, session):
    onnx.checker.check_model(format_1_onnx)
    assert list(format_1_onnx.parent.iterdir()) == [format_1_onnx]
    assert [entry.domain for entry in onnx.load(format_1_onnx).opset_import] == [""]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert export.__file__.encode() not in format_1_onnx.read_bytes()


def test_export_onnx_matches_torch_at_any_image_size(format_1_root, model, session):
    sizes = [(320, 240), (1000, 750), (300, 330), (144, 108), (500, 250)]
    errors, refiner_moved = [], False
    with portable():
        detector, unrefined = LoadedDetector(model), LoadedDetector(replace(model, refiner=None))
        for file, size_wh in zip(cycle(sorted((format_1_root / "test").iterdir())), sizes, strict=False):
            rgb = cv2.resize(read_image(Location.parse(file)).rgb, size_wh)
            expected, unrefined_boxes = detector(rgb), unrefined(rgb, 0).boxes
            boxes, scores, class_ids = session.run(["boxes", "scores", "class_ids"], {"image": rgb})
            assert len(boxes) == len(expected)
            assert scores.tolist() == sorted(scores, reverse=True)
            for box, score, class_id in zip(expected.boxes, expected.scores, expected.class_ids, strict=True):
                row = np.abs(boxes - box).max(axis=1).argmin()
                errors.append([np.abs(boxes[row] - box).max(), abs(scores[row] - score)])
                assert class_ids[row] == class_id
                refiner_moved = refiner_moved or np.abs(unrefined_boxes - box).max(axis=1).min() > 1
    assert len(errors) > 10
    assert (np.max(errors, axis=0) < [1, 0.02]).all()
    assert refiner_moved


@pytest.mark.parametrize("shape", [(240, 320, 3), (1, 1, 3)])
def test_export_onnx_gives_no_boxes_for_a_blank_image(session, shape):
    outputs = session.run(None, {"image": np.full(shape, 128, np.uint8)})
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


def generate_crowded_boxes(rng, count):
    """Overlapping boxes, so that the matching is ambiguous."""
    corners = rng.uniform(0, 0.3, (count, 2))
    xyxy = np.hstack([corners, corners + rng.uniform(0.3, 0.4, (count, 2))])
    return Detections.of(xyxy, rng.integers(0, 3, count), rng.uniform(0.02, 1, count))


def to_sorted_rows(xyxy, class_id, score):
    rows = np.column_stack([xyxy, class_id, score])
    return rows[np.argsort(-rows[:, 5])][: np.count_nonzero(score)]


def test_fuse_branches_matches_the_numpy_implementation():
    class Fuse(torch.nn.Module):
        def forward(self, a, b, c, d, e, f):
            return tuple(export.fuse_branches(BoxTensors(a, b, c), BoxTensors(d, e, f), THRESHOLDS.same_object_iou))

    rng, axes = np.random.default_rng(0), [{0: "first"}] * 3 + [{0: "second"}] * 3
    graph = export.trace_module(
        Fuse(),
        [
            *BoxTensors.from_detections(generate_crowded_boxes(rng, 5)),
            *BoxTensors.from_detections(generate_crowded_boxes(rng, 7)),
        ],
        axes,
        ["x", "y", "z"],
    )
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for counts in [(0, 0), (0, 3), (3, 0), (1, 1), *rng.integers(2, 60, (30, 2))]:
        pair = [generate_crowded_boxes(rng, count) for count in counts]
        inputs = [column.numpy() for boxes in pair for column in BoxTensors.from_detections(boxes)]
        expected = agreement.fuse_branches(*pair)
        actual = to_sorted_rows(*session.run(None, dict(zip("abcdef", inputs, strict=True))))
        assert actual == pytest.approx(to_sorted_rows(expected.xyxy, expected.class_id, expected.score), abs=1e-5)


@pytest.mark.parametrize("with_prior", [False, True])
def test_select_final_labels_matches_the_numpy_implementation(with_prior):
    rng = np.random.default_rng(0)
    for count in rng.integers(1, 20, 100):
        boxes, thresholds = (
            generate_crowded_boxes(rng, count),
            replace(THRESHOLDS, prior=rng.random((3, 3)) if with_prior else None),
        )
        expected = agreement.select_final_labels(boxes, thresholds)
        actual = to_sorted_rows(
            *(column.numpy() for column in export.select_final_labels(BoxTensors.from_detections(boxes), thresholds))
        )
        assert actual == pytest.approx(to_sorted_rows(expected.xyxy, expected.class_id, expected.score), abs=1e-5)
