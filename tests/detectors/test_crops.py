import numpy as np
import pytest
import torch

from gramsld_ray.config.model_config import DEFAULT_CONFIG
from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors import crops

CONFIG = DEFAULT_CONFIG.refiner


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("xyxy", [(10, 20, 50, 45), (300, 100, 900, 700), (0, 0, 40, 90)])
def test_sample_training_crops_targets_the_object(xyxy, flip):
    rgb = np.zeros((800, 1000, 3), np.uint8)
    rgb[xyxy[1] : xyxy[3], xyxy[0] : xyxy[2], 0] = 255
    torch.manual_seed(0)
    patches = crops.extract_patches(rgb, Detections.of([xyxy] * 4).scale((1 / 1000, 1 / 800)))
    for crop, log_aspect, edges in zip(*crops.sample_training_crops(*patches, flip, CONFIG), strict=True):
        redness = crop[0] - crop[2]
        rows, columns = np.nonzero(redness.numpy() > redness.max().item() / 2)
        expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert edges.numpy() * CONFIG.crop_side == pytest.approx(expected, abs=1.2)
        shape = log_aspect.exp() * (edges[2] - edges[0]) / (edges[3] - edges[1])
        assert shape == pytest.approx((xyxy[2] - xyxy[0]) / (xyxy[3] - xyxy[1]), rel=1e-3)


def test_crop_regions_is_continuous_at_the_border():
    image = crops.prepare_padded_image(np.random.default_rng(0).integers(0, 256, (100, 100, 3), dtype=np.uint8))
    windows = torch.tensor([-0.1, -0.1, 0.4, 0.4]) + torch.linspace(0, 0.02, 200)[:, None]
    assert crops.crop_regions(image, windows, CONFIG.crop_side).diff(dim=0).abs().max() < 0.1


def test_compute_required_pixels_follows_the_smallest_box():
    large, small = Detections.of([0, 0, 0.5, 0.5]), Detections.of([[0, 0, 0.5, 0.5], [0, 0, 0.1, 0.1]])
    counts = [crops.compute_required_pixels(boxes, 300, CONFIG) for boxes in (Detections.of(), large, small)]
    assert counts == [90_000, 90_000, 640_000]
