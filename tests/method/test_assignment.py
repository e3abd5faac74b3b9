import tracemalloc

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from gramsld_ray.data.detections import Detections
from gramsld_ray.method.agreement import Thresholds, fuse_branches, score_agreement
from gramsld_ray.method.assignment import solve_assignment


def make_boxes(rng, count):
    corners = rng.uniform(0, 100, (count, 2))
    return Detections.of(np.hstack([corners, corners + rng.uniform(4, 8, (count, 2))]), rng.integers(2, size=count))


@pytest.mark.parametrize("counts", [(0, 0), (0, 5), (5, 0), (60, 80), (1500, 1200)])
def test_solve_assignment_equals_the_dense_solution(counts):
    rng = np.random.default_rng(0)
    first, second = (make_boxes(rng, count) for count in counts)
    gains = first.compute_iou(second) * (first.class_id[:, None] == second.class_id)
    gains[gains <= 0.3] = 0
    overlaps = first.find_overlaps(second, 0.3, same_class=True)
    assert sorted(zip(overlaps.rows, overlaps.columns, strict=True)) == list(zip(*np.nonzero(gains), strict=True))
    expected = [pair for pair in zip(*linear_sum_assignment(gains, maximize=True), strict=True) if gains[pair]]
    assert list(zip(*solve_assignment(*overlaps), strict=True)) == expected


def test_fusion_and_agreement_allocate_no_pairwise_matrix():
    corners = np.indices((70, 70)).reshape(2, -1).T * 10.0
    boxes = Detections.of(np.hstack([corners, corners + 8]), 0, 0.9)
    tracemalloc.start()
    fused = fuse_branches(boxes, boxes)
    result = score_agreement(boxes, boxes, Thresholds(0.6, 0.6, 0.5, 0.4, None, True))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(fused) == result.score == 4900
    assert peak_bytes < 4900**2
