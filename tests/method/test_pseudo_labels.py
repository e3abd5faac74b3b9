import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.method.pseudo_labels import (
    compute_cluster_thresholds,
    get_stop_reason,
    sample_class_balanced,
    select_pseudo_labels,
    select_rare_class_images,
)

agreed_boxes = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 2)), max_size=30).map(
    lambda pairs: np.array(pairs, dtype=int).reshape(-1, 2).T
)
masks = st.lists(st.booleans(), min_size=12, max_size=12).map(np.array)


def test_compute_cluster_thresholds_computes_eq_8():
    assert compute_cluster_thresholds([1, 2, 6, 4, 0], [0, 0, 0, 2, 2], 1.5).tolist() == [4.5, 0, 3]


@pytest.mark.parametrize(
    ("scores", "beta", "included"),
    [
        ([], 1, []),
        ([0, 0], 1, []),
        ([0, 1], 0, [1]),
        ([1, 2, 4, 5], 0.5, [1, 2, 3]),
        ([1, 2, 4, 5], 1, [2, 3]),
        ([1, 2, 4, 5], 1.5, [3]),
        ([1, 1, 1], 1, [0, 1, 2]),
        ([1, 1, 1], 1.5, [0, 1, 2]),
        ([35, 55, 60], 1.1, [1, 2]),  # 55 is a tie
    ],
)
def test_select_pseudo_labels_applies_the_cluster_threshold(scores, beta, included):
    selected = select_pseudo_labels(scores, [0] * len(scores), np.ones(len(scores), bool), beta)
    assert np.flatnonzero(selected).tolist() == included


def test_select_pseudo_labels_compares_only_remaining_images_of_a_cluster():
    remaining = np.array([False, True, True, True, True])
    assert np.flatnonzero(select_pseudo_labels([90, 1, 2, 7, 9], [0, 0, 0, 1, 1], remaining, 1)).tolist() == [2, 4]


@given(st.lists(st.integers(0, 5), min_size=12, max_size=12).map(np.array), masks, st.floats(0, 3))
def test_select_pseudo_labels_never_stalls_on_positive_scores(scores, remaining, beta):
    selected = select_pseudo_labels(scores, np.arange(12) % 3, remaining, beta)
    eligible = remaining & (scores > 0)
    assert (selected <= eligible).all()
    assert selected.any() == eligible.any()


def test_select_rare_class_images_selects_the_most_confident():
    rows, class_ids = np.array([0, 1, 2, 0, 3, 4, 4, 5]), np.array([0, 0, 0, 1, 1, 1, 1, 1])
    confidences = np.array([0.9, 0.9, 0.9, 0.9, 0.6, 0.95, 0.9, 0.7])
    included = np.arange(6) < 2
    remaining = np.array([False, False, False, True, True, True])
    selected = select_rare_class_images(rows, class_ids, confidences, included, remaining, quota=3)
    assert np.flatnonzero(selected).tolist() == [4, 5]


@given(agreed_boxes, masks, st.integers(0, 5))
def test_select_rare_class_images_fills_each_quota(boxes, included, quota):
    rows, class_ids = boxes
    selected = select_rare_class_images(rows, class_ids, np.ones(len(rows)), included, ~included, quota)
    assert not (selected & included).any()
    for class_id in range(3):
        images = np.unique(rows[class_ids == class_id])
        assert (included | selected)[images].sum() >= min(quota, len(images))


def test_sample_class_balanced_keeps_rare_classes():
    rows, class_ids = np.r_[np.arange(500), 7, 80, 499], np.r_[np.zeros(500, int), 1, 1, 1]
    sample = sample_class_balanced(rows, class_ids, np.ones(500, bool), 10, np.random.default_rng(0))
    assert len(sample) == 10
    assert {7, 80, 499} <= set(sample)


@given(agreed_boxes, masks, st.integers(0, 14))
def test_sample_class_balanced_returns_sorted_included_images(boxes, included, limit):
    sample = sample_class_balanced(*boxes, included, limit, np.random.default_rng(0))
    assert len(sample) == min(limit, included.sum())
    assert included[sample].all()
    assert (np.diff(sample) > 0).all()


@pytest.mark.parametrize(
    ("remaining", "added", "rounds_done", "reason"),
    [
        (0, 5, 1, "no images remain"),
        (9, 5, 1, "fewer than 10 images remain"),
        (10, 5, 3, None),
        (10, 0, 3, "no new image was admitted"),
        (10, 5, 4, "the round limit of 4 was reached"),
    ],
)
def test_get_stop_reason_names_the_condition(remaining, added, rounds_done, reason):
    assert get_stop_reason(remaining, added, rounds_done, min_remaining=10, max_rounds=4) == reason
