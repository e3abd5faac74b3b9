import numpy as np
import pytest
import torch

from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.resizer import Resizer
from gramsld_ray.training.augmentation import augment_batch


def create_red_box(height, width):
    rgb = torch.zeros(height, width, 3, dtype=torch.uint8)
    rgb[height // 4 : height // 2, : width // 4, 0] = 255
    boxes = Detections.of([0, 0.25, 0.25, 0.5])
    return rgb, (boxes, boxes.as_ignored())


@pytest.mark.parametrize("flip", [False, True])
def test_augment_batch_moves_boxes_with_pixels_into_one_shape(flip):
    rng, outcomes = np.random.default_rng(0), []
    torch.manual_seed(0)
    for _ in range(20):
        batch = [create_red_box(96, 128), create_red_box(128, 96), create_red_box(32, 384)]
        for image, (first, second) in augment_batch(batch, flip, rng):
            assert (image.shape, image.dtype) == ((96, 128, 3), torch.uint8) and second.ignore.all()
            rows, columns = np.nonzero(image[..., 0].int().numpy() - image[..., 1].numpy() > 60)
            if len(rows) and len(first):
                expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                assert first.to_pixels((128, 96)).xyxy[0] == pytest.approx(expected, abs=1.5)
            assert len(first) or len(rows) < 40
            outcomes += [
                (bool(ignore), left > 0.6) for ignore, left in zip(first.ignore, first.xyxy[:, 0], strict=True)
            ]
    assert {ignore for ignore, _ in outcomes} == {False, True}
    assert any(on_the_right for _, on_the_right in outcomes) == flip


@pytest.mark.parametrize(
    ("size_wh", "input_wh"), [((640, 480), (448, 320)), ((9, 9), (384, 384)), ((9000, 1), (4608, 32))]
)
def test_compute_input_wh_keeps_the_area_in_multiples_of_32(size_wh, input_wh):
    assert Resizer(384).compute_input_wh(size_wh) == input_wh
