"""Precision and recall with 95% intervals, from a sample of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from gramsld_ray.evaluation.comparison import MatchCounts

_DRAW_COUNT = 4000
_DRAW_BATCH_SIZE = 100


@dataclass(frozen=True)
class Proportion:
    """From 0 to 1. Without any boxes, `value` is 0 and the interval is [0, 1]."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if self.high - self.low == 1:
            return "unknown"
        return f"{self.value:.0%} ({np.floor(100 * self.low):.0f} to {np.ceil(100 * self.high):.0f}%)"


@dataclass(frozen=True)
class Estimate:
    precision: Proportion
    recall: Proportion
    images: int

    @classmethod
    def from_counts(cls, images: Sequence[MatchCounts]) -> "Estimate":
        true_positives, false_positives, false_negatives = np.array(images, dtype=np.float64).reshape(-1, 3).T
        precision = _bootstrap_proportion(true_positives, true_positives + false_positives)
        recall = _bootstrap_proportion(true_positives, true_positives + false_negatives)
        return cls(precision, recall, len(images))

    def get_minimum(self, field: str) -> float:
        """The lower of precision's and recall's `value`, `low` or `high`."""
        return float(min(getattr(self.precision, field), getattr(self.recall, field)))

    def __str__(self) -> str:
        return f"precision {self.precision}, recall {self.recall}"


def _bootstrap_proportion(true_positives: NDArray[np.float64], box_counts: NDArray[np.float64]) -> Proportion:
    """A Bayesian bootstrap over images, since errors within an image are correlated. Both arrays are (images,).

    Each draw includes one pseudo-image, all correct in half of the draws and all wrong in the others, so that an
    error-free sample keeps a non-zero interval. Its box count is the box-weighted mean count of the sample.
    """
    if not box_counts.any():
        return Proportion(0.0, 0.0, 1.0)
    rng, pseudo_count = np.random.default_rng(0), box_counts @ box_counts / box_counts.sum()
    is_correct = np.arange(_DRAW_BATCH_SIZE) % 2
    draws = []
    for _ in range(_DRAW_COUNT // _DRAW_BATCH_SIZE):
        weights = rng.standard_exponential((_DRAW_BATCH_SIZE, len(box_counts)))
        extra = pseudo_count * rng.standard_exponential(_DRAW_BATCH_SIZE)
        draws.append((weights @ true_positives + extra * is_correct) / (weights @ box_counts + extra))
    # A bootstrap is too narrow at a small effective sample size, so the tails follow Student's t.
    degrees_of_freedom = box_counts.sum() / pseudo_count
    tail = ndtr(np.sqrt(1 + 1 / degrees_of_freedom) * stdtrit(degrees_of_freedom, 0.025))
    low, high = np.quantile(draws, [tail, 1 - tail]).tolist()
    return Proportion(float(true_positives.sum() / box_counts.sum()), low, high)
