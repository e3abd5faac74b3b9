import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.augmentation import Augmentation
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.samples import Sample


@given(st.builds(Augmentation, st.integers(0, 10**12), st.booleans(), st.booleans()))
def test_transform_boxes_covers_exactly_the_transformed_object(augmentation):
    rgb = np.zeros((300, 400, 3), np.uint8)
    rgb[120:180, 140:200, 0] = 255
    pixels = augmentation.transform_image(rgb, (200, 150)).astype(int)
    is_red = pixels[..., 0] - pixels[..., 2] > 70
    boxes = augmentation.transform_boxes(Detections.of([0.35, 0.4, 0.5, 0.6])).to_pixels(pixels.shape[1::-1])

    def rasterise_boxes(margin):
        y, x = np.indices(is_red.shape)[..., None] + 0.5
        left, top, right, bottom = (boxes.xyxy + margin * np.array([-1, -1, 1, 1])).T
        return ((left < x) & (x < right) & (top < y) & (y < bottom)).any(axis=2)

    assert is_red[rasterise_boxes(-1)].all() and not is_red[~rasterise_boxes(1)].any()


def test_transform_boxes_may_drop_truncate_or_repeat_an_object():
    objects = Detections.of([0.3, 0.3, 0.5, 0.5]), Detections.of([0, 0, 0.15, 0.15])
    results = [Augmentation(seed).transform_boxes(boxes) for seed in range(1, 200) for boxes in objects]
    assert {len(boxes) for boxes in results} == {0, 1, 2, 3, 4}
    assert {tuple(boxes.ignore.tolist()) for boxes in results} >= {(True,), (False,)}


@pytest.mark.parametrize(
    ("allow_flip", "expected"), [(False, {(False, False)}), (True, {(False, False), (True, False), (True, True)})]
)
def test_augment_flips_and_rotates_only_if_allowed(allow_flip, expected):
    augmentations = [Sample("a.jpg", "").augment(index, 0, allow_flip).augmentation for index in range(40)]
    assert {(augmentation.flip, augmentation.rotate) for augmentation in augmentations} == expected


@pytest.mark.parametrize("augmentation", [None, Augmentation(7, flip=True)])
def test_sample_from_json_round_trips(augmentation):
    sample = Sample("a.jpg", "1-2", augmentation)
    assert {Sample.from_json(json.loads(json.dumps(sample)))} == {sample}
