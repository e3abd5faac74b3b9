import numpy as np
import pytest
import torch

from gramsld_ray.config.model_config import DEFAULT_CONFIG
from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.encoder import Encoder
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.detectors.layers import dense
from gramsld_ray.detectors.layers.matching import PaddedTargets


@pytest.fixture
def detector(weights):
    return DetectorConfig("dinov2", 3, weights[0], 150).build()


@pytest.mark.parametrize(
    ("size_wh", "expected"), [((640, 480), (336, 252)), ((3000, 4000), (252, 336)), ((50, 50), (294, 294))]
)
def test_compute_input_wh_preserves_the_aspect_ratio(weights, size_wh, expected):
    assert Encoder(weights[0], 291).compute_input_wh(size_wh) == expected


def test_compute_input_wh_bounds_the_area(weights):
    assert np.prod(Encoder(weights[0], 291).compute_input_wh((100_000, 2))) <= 291**2


def test_losses_reach_every_parameter_without_boxes(detector):
    """Data-parallel workers deadlock on a gradient that one of them lacks."""
    losses, _ = detector.losses(torch.randn(2, 5, 7, 1152), [(Detections.of(), Detections.of())] * 2)
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())


def test_losses_use_each_branchs_targets(detector):
    losses, _ = detector.losses(torch.randn(1, 5, 7, 1152), [(Detections.of([0.2, 0.2, 0.8, 0.8]), Detections.of())])
    assert losses["box1"] > 0 == losses["box2"]


def test_go_on_preserves_the_weights_trained_on_human_labels(detector):
    torch.manual_seed(0)
    classifier, features = detector.branches[0].class_head, torch.randn(2, 3 * 384)
    # After the human labels, two rounds of pseudo-labels give the first object class 2.
    for class_ids in ([0, 1], [2, 1], [2, 1]):
        optimiser = torch.optim.AdamW(classifier.parameters(), 0.01)
        for _ in range(30):
            optimiser.zero_grad()
            classifier.compute_loss(features, torch.tensor(class_ids), torch.ones(2)).backward()
            optimiser.step()
        detector.go_on()
    assert classifier.eval().predict(features)[0].tolist() == pytest.approx([2 / 3, 0, 1 / 3], abs=0.05)


def test_detect_is_independent_of_the_batch(detector):
    torch.manual_seed(0)
    maps = torch.randn(3, 5, 7, 1152)
    with portable():
        detector.losses(maps, [(Detections.of([0.2, 0.2, 0.8, 0.8]),) * 2] * 3)
        batched, separate = detector.eval().detect(maps), [detector.detect(image[None])[0] for image in maps]
    assert len({len(first) for first, _ in batched}) > 1
    for (first, _), (expected, _) in zip(batched, separate, strict=True):
        assert first.xyxy == pytest.approx(expected.xyxy, abs=1e-4)
        assert first.score == pytest.approx(expected.score, abs=1e-4)


def test_compute_dense_losses_skips_ignore_regions():
    outputs = torch.tensor([-20.0, 0, 0, 0, 0]).repeat(1, 4, 4, dense.SPLIT**2)
    outputs[0, 0, 0, 0] = 5
    region, no = torch.tensor([[[0.0, 0, 1, 1]]]), torch.tensor([[False]])
    as_background, ignored = (
        dense.compute_dense_losses(
            *dense.decode_points(outputs, DEFAULT_CONFIG.dense), PaddedTargets(region, None, no, flag)
        )[0]
        for flag in (no, ~no)
    )
    assert ignored < 1e-6 < 4 < as_background


def test_assign_targets_separates_two_boxes_in_one_cell():
    xyxy, yes = torch.tensor([[[1.1, 0.1, 1.2, 0.2], [1.6, 0.6, 1.7, 0.7]]]), torch.tensor([[True, True]])
    target_xyxy, _, positive, _ = dense.assign_targets(PaddedTargets(xyxy, None, yes, ~yes), 4, 4)
    assert positive[0].nonzero().tolist() == [[0, 2], [1, 3]]
    assert torch.equal(target_xyxy[positive], xyxy[0])
