from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.detections import Detections

corners = st.tuples(st.integers(0, 50), st.integers(0, 50), st.integers(51, 99), st.integers(51, 99))


@given(st.lists(corners, max_size=6), st.sampled_from("CF"))
def test_compute_iou_has_a_unit_diagonal_in_any_memory_order(xyxy, order):
    boxes = Detections.of(np.array(xyxy, order=order))
    assert boxes.compute_iou(boxes).diagonal().tolist() == [1] * len(xyxy)


@given(st.lists(corners, max_size=6))
def test_to_lists_round_trips(xyxy):
    lists = Detections.of(xyxy, range(len(xyxy)), 0.5, True).to_lists()
    assert Detections.of(**lists).to_lists() == lists


def test_frame_conversions_scale_each_axis_and_declare_the_frame():
    normalised = Detections.of([16, 8, 32, 24]).to_normalised((64, 32))
    assert (normalised.frame, normalised.xyxy.tolist()) == ("normalised", [[0.25, 0.25, 0.5, 0.75]])
    pixels = Detections.concat([Detections.of(), normalised[:1]]).to_pixels((8, 4))
    assert (pixels.frame, pixels.xyxy.tolist()) == ("pixels", [[2, 1, 4, 3]])


def test_detections_rejects_mixed_frames():
    pixels = Detections.of([16, 8, 32, 24]).declare_frame("pixels")
    normalised = pixels.to_normalised((64, 32))
    for operation in (
        lambda: pixels.to_pixels((64, 32)),
        lambda: normalised.to_normalised((64, 32)),
        lambda: pixels.compute_iou(normalised),
        lambda: Detections.concat([pixels, normalised]),
    ):
        with pytest.raises(ValueError, match="pixel and normalised"):
            operation()


def test_split_and_concat_keep_an_additional_column_and_the_frame():
    @dataclass(frozen=True, eq=False)
    class MaskedDetections(Detections):
        masks: np.ndarray

    columns = map(np.array, Detections.of(np.arange(12)).to_lists().values())
    boxes = MaskedDetections(*columns, np.array([5, 6, 7]), frame="pixels")
    parts = boxes.split([1, 0, 2])
    assert [part.masks.tolist() for part in parts] == [[5], [], [6, 7]]
    joined = MaskedDetections.concat(parts)
    assert (joined.to_lists(), joined.frame) == (boxes.to_lists(), "pixels")


def test_clip_to_unit_square_ignores_objects_under_70_percent_visible():
    clipped = Detections.of([[-0.1, 0, 0.4, 1], [-0.2, 0, 0.3, 1], [1.1, 0, 1.2, 1]]).clip_to_unit_square()
    assert (clipped.xyxy[:, 0].tolist(), clipped.ignore.tolist()) == ([0, 0], [False, True])
