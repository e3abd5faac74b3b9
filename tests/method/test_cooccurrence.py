import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.detections import Detections
from gramsld_ray.method.cooccurrence import (
    compute_context_fit,
    compute_keep_mask,
    compute_paper_prior,
    compute_smoothed_prior,
    count_pairs,
)

FIGURE_2 = np.array([[0, 279, 387, 271], [279, 0, 28, 11], [387, 28, 0, 18], [271, 11, 18, 0]])


def make_boxes(class_ids, scores=1.0, ignore=False):
    return Detections.of([[20 * i, 0, 20 * i + 10, 10] for i in range(len(class_ids))], class_ids, scores, ignore)


def compute_prior(images, class_count):
    return compute_smoothed_prior(count_pairs(map(make_boxes, images), class_count), len(images))


def test_count_pairs_counts_images_and_skips_ignore_regions():
    images = [
        make_boxes([]),
        make_boxes([0, 0, 1]),
        make_boxes([0, 1, 2], ignore=[False, False, True]),
        make_boxes([0]),
    ]
    assert count_pairs(images, 3).tolist() == [[3, 2, 0], [2, 2, 0], [0, 0, 0]]


def test_compute_paper_prior_reproduces_figure_2():
    five_images = np.array([[3, 1, 2, 0], [1, 2, 1, 0], [2, 1, 3, 1], [0, 0, 1, 1]])
    assert compute_paper_prior(five_images)[0].tolist() == [0, 0.5, 1, 0]
    assert compute_paper_prior(FIGURE_2)[0] == pytest.approx([0, 0.72, 1, 0.70], abs=0.005)


def test_compute_paper_prior_gives_ones_to_a_class_without_pairs():
    assert compute_paper_prior(np.array([[2, 1, 0], [1, 1, 0], [0, 0, 9]]))[2].tolist() == [1, 1, 1]


def test_compute_smoothed_prior_does_not_penalise_rarity():
    coin, common, rare = 0, 1, 19
    images = [[coin, common]] * 32 + [[coin, food] for food in range(2, 20)]
    assert compute_paper_prior(count_pairs(map(make_boxes, images), 20))[coin, rare] == 1 / 32
    assert (compute_prior(images, 20) == 1).all()


@pytest.mark.parametrize(("image_count", "sigma"), [(0, 1), (3, 1), (20, 0.2996), (200, 0.02996)])
def test_compute_smoothed_prior_falls_with_more_disjoint_images(image_count, sigma):
    # image_count / 2 co-occurrences are expected; for a count of 0, the upper bound is −ln 0.05 = 2.996.
    assert compute_prior([[0]] * image_count + [[1]] * image_count, 2)[0, 1] == pytest.approx(sigma, rel=1e-3)


def test_compute_context_fit_computes_eq_3():
    boxes = make_boxes([1, 2, 3, 0], [0.9, 0.9, 0.4, 0.1])
    assert compute_context_fit(boxes, compute_paper_prior(FIGURE_2), 0.5) == pytest.approx(
        [28 / 387, 28 / 279, 18 / 387, 1]
    )


@pytest.mark.parametrize(
    ("class_ids", "scores", "kept"),
    [
        ([], [], []),
        ([1, 1, 1], [0.9, 0.5, 0.4], [True, False, False]),  # no other class: only ρ applies
        ([0, 2], [0.9, 0.35], [True, True]),  # kept by context: 0.35 × 1
        ([0, 3, 3], [0.9, 0.42, 0.44], [True, False, True]),  # × 0.70 gives 0.294 and 0.308
        ([1, 3], [0.9, 0.4], [True, False]),  # a box below ρ is not context
        ([1, 3], [0.9, 0.9], [False, False]),  # dropped: 0.9 × 11/271 and 0.9 × 11/279
    ],
)
def test_compute_keep_mask_computes_eq_4(class_ids, scores, kept):
    assert compute_keep_mask(make_boxes(class_ids, scores), compute_paper_prior(FIGURE_2), 0.5, 0.3).tolist() == kept


def test_compute_keep_mask_computes_eq_2_without_a_prior():
    assert compute_keep_mask(make_boxes([0, 1, 2], [0.51, 0.5, 0.4]), None, 0.5, 0.3).tolist() == [True, False, False]


@given(st.lists(st.lists(st.integers(0, 3), max_size=4), max_size=40))
def test_priors_are_between_zero_and_one(images):
    for prior in (compute_paper_prior(count_pairs(map(make_boxes, images), 4)), compute_prior(images, 4)):
        assert ((prior >= 0) & (prior <= 1)).all()


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0, 1)), max_size=8), st.floats(0, 0.5))
def test_compute_keep_mask_is_monotonic_in_rho_co(rows, rho_co):
    boxes, prior = make_boxes([row[0] for row in rows], [row[1] for row in rows]), compute_paper_prior(FIGURE_2)
    assert (compute_keep_mask(boxes, prior, 0.5, rho_co + 0.2) <= compute_keep_mask(boxes, prior, 0.5, rho_co)).all()
