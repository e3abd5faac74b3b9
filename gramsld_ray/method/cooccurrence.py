"""Rescoring of boxes by the other classes in their image (Choi et al., 2018).

A prior is a (C, C) matrix in [0, 1]: row z, column x is the compatibility of class x with the context class z.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaincinv

from gramsld_ray.data.detections import Detections
from gramsld_ray.method.arrays import Floats, Mask

_CONFIDENCE_LEVEL = 0.95


def count_pairs(images: Iterable[Detections], class_count: int) -> NDArray[np.int64]:
    """Count the `images` that contain each pair of classes, (C, C). The diagonal counts each class's images."""
    counts = np.zeros((class_count, class_count), dtype=np.int64)
    for boxes in images:
        present = np.unique(boxes.objects.class_id)
        counts[np.ix_(present, present)] += 1
    return counts


def compute_paper_prior(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Figure 2: zero the diagonal of `counts`, then divide each row by its sum and by its maximum.

    The row of a class that never co-occurs with another is all ones.
    """
    pairs = np.array(counts, dtype=np.float64)
    np.fill_diagonal(pairs, 0)
    # The row's sum cancels in the second division.
    row_maxima = pairs.max(axis=1, keepdims=True, initial=0)
    return np.divide(pairs, row_maxima, out=np.ones_like(pairs), where=row_maxima > 0)


def compute_smoothed_prior(counts: NDArray[np.int64], image_count: int) -> NDArray[np.float64]:
    """Divide the upper Poisson bound of `counts` by the count expected under independence; at most 1.

    A value is below 1 only if the `image_count` labelled images show a significant negative association, so a rare
    class is not penalised.
    """
    pairs = np.asarray(counts, dtype=np.float64)
    expected = np.outer(pairs.diagonal(), pairs.diagonal()) / max(image_count, 1)
    upper_bound = gammaincinv(pairs + 1, _CONFIDENCE_LEVEL)
    return upper_bound / np.maximum(expected, upper_bound)


def compute_context_fit(boxes: Detections, prior: Floats, rho: float) -> Floats:
    """Eq. 3: each box's σ, the best fit with another class detected above ρ. NaN where there is none."""
    context = np.unique(boxes.class_id[boxes.score > rho])[:, None]
    fits = np.where(context != boxes.class_id, prior[context, boxes.class_id], np.nan)
    return np.fmax.reduce(fits, axis=0, initial=np.nan)


def compute_keep_mask(boxes: Detections, prior: Floats | None, rho: float, rho_co: float) -> Mask:
    """Which boxes are kept: q·σ > ρ_co (eq. 4), or q > ρ (eq. 2) without a prior or another class."""
    confident = boxes.score > rho
    if prior is None:
        return confident
    sigma = compute_context_fit(boxes, prior, rho)
    return np.where(np.isnan(sigma), confident, boxes.score * sigma > rho_co)
