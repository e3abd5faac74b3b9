"""Per-image error counts, and a significance test between two models."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gramsld_ray.data.detections import Detections
from gramsld_ray.evaluation.matching import match_predictions

_STANDARD_ERRORS = 2


class MatchCounts(NamedTuple):
    """The counts of one image, at IoU 0.5."""

    true_positives: int
    false_positives: int
    false_negatives: int


def count_matches(predictions: Detections, ground_truth: Detections) -> MatchCounts:
    """`predictions` and `ground_truth` must be in the same coordinate frame."""
    matches = match_predictions(predictions.objects, ground_truth)
    true_positives = int(np.sum(matches.object_index >= 0))
    return MatchCounts(true_positives, int(matches.is_false_positive.sum()), len(ground_truth.objects) - true_positives)


def count_errors(predictions: Detections, ground_truth: Detections) -> int:
    counts = count_matches(predictions, ground_truth)
    return counts.false_positives + counts.false_negatives


def is_significantly_higher(values: ArrayLike, baseline: ArrayLike) -> bool:
    """A paired test over images: the mean differences exceeds two standard errors."""
    differences = np.asarray(values) - np.asarray(baseline)
    if len(differences) < 2:
        return False
    return bool(differences.mean() > _STANDARD_ERRORS * differences.std(ddof=1) / np.sqrt(len(differences)))
