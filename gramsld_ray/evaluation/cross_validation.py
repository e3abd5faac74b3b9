"""The cross-validated estimate, from each fold's predictions on its held-out images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gramsld_ray.data.detections import Detections
from gramsld_ray.evaluation.comparison import count_matches
from gramsld_ray.evaluation.intervals import Estimate
from gramsld_ray.method.agreement import Thresholds, select_final_labels

_SCORE_THRESHOLDS = np.arange(0.1, 0.8, 0.05).tolist()


def estimate_from_folds(pairs: Sequence[tuple[Detections, Detections]], thresholds: Thresholds) -> Estimate:
    """Estimate from one (predictions, ground truth) pair per image, at the score threshold with the best F1.

    `thresholds.rho` is not used: a briefly trained detector has low scores, and would rarely reach it.
    """
    candidates = [replace(thresholds, rho=rho, prior=None) for rho in _SCORE_THRESHOLDS]
    counts = [[count_matches(select_final_labels(boxes, c), target) for boxes, target in pairs] for c in candidates]
    true_positives, false_positives, false_negatives = np.reshape(counts, (len(counts), -1, 3)).sum(axis=1).T
    f1_scores = 2 * true_positives / np.maximum(2 * true_positives + false_positives + false_negatives, 1)
    return Estimate.from_counts(counts[np.argmax(f1_scores)])
