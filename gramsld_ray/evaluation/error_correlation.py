"""The correlation of the two branches' errors. The higher it is, the less their agreement indicates."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.detections import Detections
from gramsld_ray.evaluation.matching import match_predictions


def compute_error_correlation(
    first: Sequence[Detections], second: Sequence[Detections], ground_truth: Sequence[Detections]
) -> float:
    """The Pearson correlation, over the ground-truth objects, of being a false negative of each branch.

    Each argument has one entry per image. The result is NaN if a branch detects all of the objects or none.
    """
    masks = [np.concatenate(list(map(_find_detected_objects, branch, ground_truth))) for branch in (first, second)]
    has_variance = all(0 < mask.sum() < len(mask) for mask in masks)
    return float(np.corrcoef(masks[0], masks[1])[0, 1]) if has_variance else float("nan")


def _find_detected_objects(predictions: Detections, ground_truth: Detections) -> NDArray[np.bool_]:
    objects = ground_truth.objects
    return np.isin(np.arange(len(objects)), match_predictions(predictions, objects).object_index)
