import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gramsld_ray.method.appearance import compute_grey_entropy, compute_hsv_histogram


@pytest.mark.parametrize(
    ("rgb", "hsv_bin"),
    [
        ((0, 0, 0), (0, 0, 0)),
        ((255, 255, 255), (0, 0, 3)),
        ((255, 0, 0), (0, 3, 3)),
        ((255, 0, 40), (0, 3, 3)),  # 351° is red again
        ((255, 128, 0), (1, 3, 3)),
        ((64, 128, 64), (3, 2, 2)),
        ((60, 60, 80), (5, 1, 1)),
        ((255, 0, 255), (7, 3, 3)),
    ],
)
def test_compute_hsv_histogram_puts_a_uniform_colour_in_one_bin(rgb, hsv_bin):
    assert compute_hsv_histogram(np.full((3, 5, 3), rgb, np.uint8)).reshape(8, 4, 4)[hsv_bin] == 1


@pytest.mark.parametrize(("levels", "bits"), [([7], 0), ([0, 255], 1), ([0, 0, 9, 99], 1.5), (range(256), 8)])
def test_compute_grey_entropy_computes_eq_2(levels, bits):
    assert compute_grey_entropy(np.dstack([np.array([levels], np.uint8)] * 3)) == pytest.approx(bits)


def test_compute_hsv_histogram_preserves_fractions_when_subsampling():
    rgb = np.zeros((1000, 1600, 3), np.uint8)
    rgb[:, :400] = 255
    assert compute_hsv_histogram(rgb)[[0, 3]] == pytest.approx([0.75, 0.25], abs=0.005)


@given(arrays(np.uint8, st.tuples(st.integers(1, 6), st.integers(1, 6), st.just(3))))
def test_histogram_and_entropy_are_in_range(rgb):
    histogram = compute_hsv_histogram(rgb)
    assert (histogram.shape, histogram.dtype) == ((128,), np.float32)
    assert histogram.sum() == pytest.approx(1)
    assert 0 <= compute_grey_entropy(rgb) <= 8
