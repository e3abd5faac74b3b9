from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.detections import Detections
from gramsld_ray.method.agreement import Thresholds, fuse_branches, is_confident, match_detections, score_agreement

THRESHOLDS = Thresholds(delta_acc=0.6, delta_iou=0.5, rho=0.5, rho_co=0.3, prior=None, ignore_doubtful=True)
ALL_FIT = replace(THRESHOLDS, prior=np.ones((3, 3)))


def make_boxes(*rows):
    """From (left, class, score). Boxes are 30 wide, so a shift of d gives an IoU of (30 − d) / (30 + d)."""
    return Detections.of([[x, 0, x + 30, 30] for x, _, _ in rows], [r[1] for r in rows], [r[2] for r in rows])


def get_left_edges(labels):
    """The left edges of the objects, and of the ignore regions."""
    return sorted(labels.objects.xyxy[:, 0]), sorted(labels.xyxy[labels.ignore, 0])


any_boxes = st.lists(st.tuples(st.integers(0, 90), st.integers(0, 2), st.floats(0.05, 1)), max_size=7).map(
    lambda rows: make_boxes(*rows)
)


@pytest.mark.parametrize(
    ("first", "second", "score"),
    [
        ([], [], 0),
        ([(0, 0, 0.9)], [], 0),
        ([(0, 0, 0.9), (99, 1, 0.7)], [(9, 0, 0.8), (99, 1, 0.7)], 2),
        ([(0, 0, 0.9)], [(10, 0, 0.9)], 0),  # the IoU is exactly δ_iou
        ([(0, 0, 0.9)], [(0, 0, 0.6)], 0),  # a confidence is exactly δ_acc
        ([(0, 0, 0.9)], [(0, 1, 0.9)], 0),
        ([(0, 0, 0.9), (2, 0, 0.9)], [(1, 0, 0.9)], 1),
        ([(0, 0, 0.1), (5, 0, 0.9)], [(0, 0, 0.9)], 1),  # the closer box is below δ_acc
        ([(0, 0, 0.9), (9, 0, 0.9)], [(0, 0, 0.9), (-9, 0, 0.9)], 2),  # the best pair first would give 1
    ],
)
def test_score_agreement_computes_eq_6(first, second, score):
    assert score_agreement(make_boxes(*first), make_boxes(*second), replace(THRESHOLDS, rho=0)).score == score


def test_match_detections_prefers_the_higher_iou():
    rows1, rows2 = match_detections(make_boxes((0, 0, 1)), make_boxes((8, 0, 1), (1, 0, 1)), 0.5)
    assert (rows1.tolist(), rows2.tolist()) == ([0], [1])


def test_score_agreement_exchanges_the_branches_boxes():
    result = score_agreement(make_boxes((0, 0, 0.9)), make_boxes((2, 0, 0.7)), THRESHOLDS)
    assert [get_left_edges(labels) for labels in result.labels] == [([2], []), ([0], [])]
    assert (result.score, result.disputed_count, result.agreed.score.tolist()) == (1, 0, [0.7])


@pytest.mark.parametrize(
    ("first", "second", "for_first", "for_second", "disputed"),
    [
        ([], [], ([], []), ([], []), 0),
        ([(0, 0, 0.1)], [(0, 0, 0.1)], ([], []), ([], []), 0),  # background
        ([(0, 0, 0.3)], [], ([], [0]), ([], [0]), 0),  # uncertain
        ([(0, 0, 0.9)], [(1, 0, 0.1)], ([], [0]), ([], [0]), 1),  # kept, but background for the other branch
        ([(0, 0, 0.9)], [(1, 0, 0.3)], ([], [0]), ([0], []), 1),  # the confident branch labels for the other
        ([(0, 0, 0.9)], [(1, 1, 0.8)], ([], [0]), ([], [0]), 1),  # one object, two classes
        ([(0, 0, 0.9)], [(99, 0, 0.9)], ([], [0, 99]), ([], [0, 99]), 2),
        ([(0, 0, 0.9), (3, 1, 0.4)], [(1, 0, 0.9), (8, 0, 0.3)], ([1], []), ([0], []), 0),  # low-score duplicates
    ],
)
def test_score_agreement_ignores_uncertain_boxes(first, second, for_first, for_second, disputed):
    result = score_agreement(make_boxes(*first), make_boxes(*second), THRESHOLDS)
    assert [get_left_edges(labels) for labels in result.labels] == [for_first, for_second]
    assert result.disputed_count == disputed


def test_score_agreement_labels_every_kept_box_without_ignore_regions():
    result = score_agreement(
        make_boxes((0, 0, 0.9), (99, 0, 0.3)), make_boxes(), replace(THRESHOLDS, ignore_doubtful=False)
    )
    assert [get_left_edges(labels) for labels in result.labels] == [([], []), ([0], [])]


def test_score_agreement_labels_but_does_not_count_a_box_kept_by_context():
    both = make_boxes((0, 0, 0.9), (99, 1, 0.4))
    assert get_left_edges(score_agreement(both, both, THRESHOLDS).labels[0]) == ([0], [99])
    result = score_agreement(both, both, ALL_FIT)
    assert (result.score, get_left_edges(result.labels[0])) == (1, ([0, 99], []))


def test_score_agreement_suppresses_a_duplicate_kept_by_context():
    both = make_boxes((0, 0, 0.9), (1, 1, 0.4))
    assert score_agreement(both, both, ALL_FIT).labels[0].class_id.tolist() == [0]


def test_score_agreement_does_not_count_a_box_dropped_by_context():
    both = make_boxes((0, 0, 0.9), (99, 1, 0.9))
    result = score_agreement(both, both, replace(THRESHOLDS, prior=np.array([[0, 0.1], [1, 0]])))
    assert (result.score, get_left_edges(result.labels[0])) == (1, ([0], [99]))


def test_fuse_branches_averages_pairs_and_halves_unmatched_scores():
    fused = fuse_branches(make_boxes((99, 0, 0.8), (0, 0, 0.9)), make_boxes((4, 0, 0.3), (99, 1, 1.0)))
    assert fused.score == pytest.approx([0.6, 0.5, 0.4])
    assert fused.xyxy[:, 0] == pytest.approx([1, 99, 99])
    assert fused.class_id.tolist() == [0, 1, 0]


def test_fuse_branches_prefers_the_higher_score():
    assert fuse_branches(make_boxes((0, 0, 0.05), (5, 0, 0.9)), make_boxes((0, 0, 0.9))).score == pytest.approx(
        [0.9, 0.025]
    )


@pytest.mark.parametrize(
    ("first", "second", "labels", "expected"),
    [
        pytest.param([], [], [], True, id="empty image"),
        pytest.param([(0, 0, 0.9)], [(2, 0, 0.7)], [(1, 0, 0.8)], True, id="agreed"),
        pytest.param([(0, 0, 0.9), (99, 0, 0.1)], [(0, 0, 0.9)], [(0, 0, 0.9)], True, id="background candidate"),
        pytest.param([(0, 0, 0.9), (99, 0, 0.3)], [(0, 0, 0.9)], [(0, 0, 0.9)], False, id="uncertain candidate"),
        pytest.param([(0, 0, 0.9)], [(0, 0, 0.55)], [(0, 0, 0.7)], False, id="below delta_acc"),
        pytest.param([(0, 0, 0.9)], [(0, 1, 0.9)], [(0, 0, 0.9)], False, id="branches differ in class"),
        pytest.param([(0, 0, 0.9)], [(0, 0, 0.9)], [(0, 1, 0.9)], False, id="label differs in class"),
        pytest.param([(0, 0, 0.9)], [(0, 0, 0.9)], [], False, id="agreed box without a label"),
    ],
)
@pytest.mark.parametrize("ignore_doubtful", [True, False])
def test_is_confident_requires_agreement_on_exactly_the_labels(first, second, labels, expected, ignore_doubtful):
    thresholds = replace(THRESHOLDS, ignore_doubtful=ignore_doubtful)
    assert is_confident(make_boxes(*first), make_boxes(*second), make_boxes(*labels), thresholds) == expected


@given(any_boxes, any_boxes, st.floats(0, 0.95))
def test_match_detections_is_one_to_one_within_classes(first, second, delta_iou):
    rows1, rows2 = match_detections(first, second, delta_iou)
    assert len(set(rows1)) == len(set(rows2)) == len(rows1) == len(match_detections(second, first, delta_iou)[0])
    assert (first.class_id[rows1] == second.class_id[rows2]).all()
    assert (first.compute_iou(second)[rows1, rows2] > delta_iou).all()


@given(any_boxes, any_boxes)
def test_score_agreement_never_makes_a_candidate_background(first, second):
    result = score_agreement(first, second, ALL_FIT)
    both = Detections.concat([first, second])
    for labels in result.labels:
        assert (both[both.score >= THRESHOLDS.min_object_score].compute_iou(labels) > 0.5).any(axis=1).all()
    assert result.score == len(result.agreed) == score_agreement(second, first, ALL_FIT).score


@given(any_boxes, any_boxes)
def test_fuse_branches_sorts_and_preserves_the_mean_total_score(first, second):
    scores = fuse_branches(first, second).score
    assert (np.diff(scores) <= 0).all()
    assert scores.sum() == pytest.approx((first.score.sum() + second.score.sum()) / 2)
