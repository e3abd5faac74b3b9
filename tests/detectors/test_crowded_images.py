"""No stage caps the number of objects in an image."""

import numpy as np
import onnxruntime
import pytest
import torch

from gramsld_ray.config.model_config import DEFAULT_CONFIG
from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.base import BoxTensors, DetectorConfig
from gramsld_ray.detectors.crops import prepare_padded_image
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.detectors.layers import chunking, dense
from gramsld_ray.detectors.layers.heads import BranchOutput
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.detectors.refiner import Refiner
from gramsld_ray.inference.onnx.export import trace_module

TINY = PretrainedWeights("test_resnet", None)


def make_grid(side):
    """side² separate boxes, from 0 to 1."""
    corners = torch.cartesian_prod(torch.arange(side), torch.arange(side)) / side
    return torch.cat([corners, corners + 0.6 / side], dim=1)


def test_decode_boxes_keeps_every_object():
    logits, boxes = torch.linspace(1, 3, 3600).view(60, 60), make_grid(60).view(60, 60, 4)
    xyxy, quality = dense.decode_boxes(logits, boxes, DEFAULT_CONFIG.dense)
    torch.testing.assert_close(xyxy, make_grid(60).flip(0))
    torch.testing.assert_close(quality, logits.flatten().flip(0).sigmoid())


def test_decode_boxes_keeps_every_object_in_onnx():
    class Decode(torch.nn.Module):
        def forward(self, logits, boxes):
            return dense.decode_boxes(logits, boxes, DEFAULT_CONFIG.dense)

    logits, boxes = torch.linspace(1, 3, 900).view(30, 30), make_grid(30).view(30, 30, 4)
    graph = trace_module(Decode(), [logits, boxes], [{}, {}], ["xyxy", "quality"]).SerializeToString()
    xyxy, _ = onnxruntime.InferenceSession(graph).run(None, {"logits": logits.numpy(), "boxes": boxes.numpy()})
    np.testing.assert_allclose(xyxy, make_grid(30).flip(0), atol=1e-5)


def test_refine_keeps_every_object():
    torch.manual_seed(0)
    refiner = Refiner(TINY, 1, pretrained=False).eval()
    boxes = BoxTensors.from_detections(Detections.of(make_grid(26).numpy(), 0, 0.9))
    with portable():
        (refined,) = refiner.refine(
            [prepare_padded_image(np.full((260, 260, 3), 128, np.uint8))], [boxes], flip_pass=False
        )
    assert len(refined.xyxy) == 26**2


@pytest.mark.parametrize(("score", "expected_count"), [(0.6, 1600), (0.05, 100)])
def test_detect_limits_only_low_scores(score, expected_count):
    detector = DetectorConfig("retinanet", 1, TINY, 64).build().eval()
    detector.decode_candidates = lambda output: (64 * make_grid(40)[None], torch.full((1, 1600, 1), score))
    ((first, _),) = detector.detect(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))
    assert len(first) == expected_count


@pytest.mark.parametrize("family", ["faster-rcnn", "deformable-rfcn"])
@torch.no_grad()
def test_compute_outputs_proposes_every_object(family):
    detector = DetectorConfig(family, 1, TINY, 128).build().eval()
    anchors, logits = 128 * make_grid(30), torch.linspace(1, 3, 900)[None, :, None]
    # The second image has no object.
    rpn_output = BranchOutput(None, torch.cat([logits, logits - 9]), torch.zeros(2, 900, 4), anchors)
    detector.rpn.forward = lambda *_: rpn_output
    images = torch.zeros(2, 3, 128, 128)
    with portable():
        (output, _), _ = detector.compute_outputs(detector.backbone(images), images, [])
    assert [len(rois.unique(dim=0)) for rois in output.references] == [900, 128]
    assert output.logits.shape[:2] == (2, 900)


def test_map_chunks_changes_no_loss_or_box(weights, monkeypatch):
    def compute_outputs():
        torch.manual_seed(0)
        detector, refiner = DetectorConfig("dinov2", 3, weights[0], 150).build(), Refiner(TINY, 3, pretrained=False)
        maps, targets = torch.randn(2, 5, 7, 1152), Detections.of(make_grid(3).numpy(), np.arange(9) % 3)
        with portable():
            for branch in detector.branches:
                branch.box_head.bias.data[::5] = 0
            losses, _ = detector.losses(maps, [(targets, targets)] * 2)
            boxes, _ = detector.eval().detect(maps)[0]
            image = prepare_padded_image(np.full((50, 70, 3), 99, np.uint8))
            (refined,) = refiner.eval().refine([image], [BoxTensors.from_detections(boxes)], flip_pass=False)
        assert len(boxes) > 10
        return losses, boxes.xyxy, boxes.score, refined

    expected = compute_outputs()
    monkeypatch.setattr(chunking, "MAX_CHUNK_ELEMENTS", 100)
    torch.testing.assert_close(compute_outputs(), expected, atol=1e-5, rtol=1e-4)
