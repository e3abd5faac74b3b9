"""Which pool images join the training set, and when co-training stops (Wang et al., section 3.3).

`scores`, `clusters`, `included` (pseudo-labelled) and `remaining` have one entry per image. `rows`, `class_ids` and
`confidences` have one per agreed box, and `rows` is the index of its image.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from gramsld_ray.method.arrays import Floats, Indices, Mask

# A tie must survive rounding: 1.1 × 50 is a little more than 55.
_TIE_TOLERANCE = 1e-9


def compute_cluster_thresholds(scores: ArrayLike, clusters: ArrayLike, beta: float) -> Floats:
    """Eq. 8: σ_k = β × the mean score in cluster k, indexed by k. Pass the remaining images only."""
    members = np.asarray(clusters, dtype=np.intp)
    totals = np.bincount(members, weights=np.asarray(scores, dtype=np.float64))
    return beta * totals / np.maximum(np.bincount(members), 1)


def select_pseudo_labels(scores: ArrayLike, clusters: ArrayLike, remaining: Mask, beta: float) -> Mask:
    """The remaining images whose score is above zero and reaches their cluster's σ_k.

    σ_k is capped at the cluster's best score, or equal scores would still stall at any β > 1.
    """
    score = np.asarray(scores, dtype=np.float64)[remaining]
    cluster = np.asarray(clusters, dtype=np.intp)[remaining]
    sigma = compute_cluster_thresholds(score, cluster, beta)
    best = np.zeros(len(sigma))
    np.maximum.at(best, cluster, score)
    selected = np.zeros(len(remaining), dtype=np.bool_)
    selected[remaining] = (score > 0) & (score >= np.minimum(sigma, best)[cluster] - _TIE_TOLERANCE)
    return selected


def select_rare_class_images(
    rows: Indices, class_ids: Indices, confidences: Floats, included: Mask, remaining: Mask, quota: int
) -> Mask:
    """Return a mask of the most confident `remaining` images that bring each class up to `quota` included images."""
    selected = np.zeros(len(included), dtype=np.bool_)
    # The rarest class goes first: its images may also fill a more common class's quota.
    for images in sorted(_group_images_by_class(rows, class_ids, -confidences), key=len):
        is_included = included[images] | selected[images]
        missing = max(quota - int(is_included.sum()), 0)
        selected[images[remaining[images] & ~is_included][:missing]] = True
    return selected


def sample_class_balanced(rows: Indices, class_ids: Indices, included: Mask, limit: int, rng: Generator) -> Indices:
    """Return at most `limit` sorted indices of `included` images, drawn round-robin by class."""
    candidates = np.flatnonzero(included)
    if len(candidates) <= limit:
        return candidates
    priority = rng.random(len(included))
    rank = np.full(len(included), np.inf)
    eligible = included[rows]
    for images in _group_images_by_class(rows[eligible], class_ids[eligible], priority[rows[eligible]]):
        rank[images] = np.minimum(rank[images], np.arange(len(images)))
    return np.sort(candidates[np.lexsort((priority[candidates], rank[candidates]))[:limit]])


def get_stop_reason(remaining: int, added: int, rounds_done: int, min_remaining: int, max_rounds: int) -> str | None:
    """Return why co-training stops after `rounds_done` rounds, or None to continue."""
    if remaining == 0:
        return "no images remain"
    if remaining < min_remaining:
        return f"fewer than {min_remaining} images remain"
    if rounds_done >= max_rounds:
        return f"the round limit of {max_rounds} was reached"
    if added == 0:
        return "no new image was admitted"
    return None


def _group_images_by_class(rows: Indices, class_ids: Indices, key: Floats) -> list[Indices]:
    """For each class present, its images, each once, in the order of their boxes' lowest key."""
    if not len(rows):
        return []
    order = np.lexsort((key, class_ids))
    groups = np.split(rows[order], np.flatnonzero(np.diff(class_ids[order])) + 1)
    return [images[np.sort(np.unique(images, return_index=True)[1])] for images in groups]
