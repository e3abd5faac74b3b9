"""How likely an image's automatic labels are to be wrong. The score only ranks images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.detections import Detections
from gramsld_ray.method.agreement import Thresholds, select_final_labels

_MIN_REJECTED_SCORE = 0.1


@dataclass(frozen=True)
class InstanceCountPrior:
    """How often the labelled images hold several objects of one class."""

    at_least: NDArray[np.int64]
    """(classes, n): the images with n or count objects of the class. The last two columns are 0."""

    @classmethod
    def from_labels(cls, images: Iterable[Detections], class_count: int) -> "InstanceCountPrior":
        objects = [boxes.objects for boxes in images]
        at_least = np.zeros((class_count, max(map(len, objects)) + 3), dtype=np.int64)
        for boxes in objects:
            at_least[boxes.class_id, _rank_within_class(boxes)] += 1
        return cls(at_least)

    def adjust_scores(self, boxes: Detections, ranks: NDArray[np.integer]) -> NDArray[np.float64]:
        """The scores of `boxes`, given that each is instance number `ranks` (from 1) of its class in its image.

        The odds are multiplied by the fraction of labelled images with n instances, among those with n - 1.
        """
        column = np.minimum(ranks, self.at_least.shape[1] - 1)
        count, previous_count = (self.at_least[boxes.class_id, n] + 1 for n in (column, column - 1))
        weighted = boxes.score * np.where(ranks > 1, count / previous_count, 1)
        return np.asarray(weighted / (weighted + 1 - boxes.score))


def find_rejected_boxes(fused: Detections, thresholds: Thresholds) -> Detections:
    """The boxes of `fused` that fail `thresholds`: likely false negatives, or other classes for a kept box."""
    kept = select_final_labels(fused, thresholds)
    others = fused[~fused.has_overlap(kept, thresholds.same_object_iou, same_class=True)]
    return select_final_labels(others, replace(thresholds, rho=_MIN_REJECTED_SCORE, prior=None))


def compute_image_uncertainty(
    labels: Detections, rejected: Detections, prior: InstanceCountPrior, novelty: float
) -> float:
    """Each low-scoring label, each rejected box and the image's `novelty` add up to 1.

    Fusion has halved the score of a box on which the branches disagree. A label's `1 - score` is squared, so that
    many good labels do not outweigh a bad one.
    """
    labels = labels[np.argsort(-labels.score, kind="stable")]
    class_counts = np.bincount(labels.class_id, minlength=len(prior.at_least))
    label_terms = (1 - prior.adjust_scores(labels, _rank_within_class(labels))) ** 2
    rejected_terms = prior.adjust_scores(rejected, class_counts[rejected.class_id] + 1)
    return float(label_terms.sum() + rejected_terms.sum() + np.clip(novelty - 1, 0, 1))


def _rank_within_class(boxes: Detections) -> NDArray[np.int64]:
    """1 for the first box of each class, 2 for the second, and so on."""
    order = np.argsort(boxes.class_id, kind="stable")
    ranks = np.empty(len(boxes), dtype=np.int64)
    ranks[order] = np.arange(1, len(boxes) + 1) - np.searchsorted(boxes.class_id[order], boxes.class_id[order])
    return ranks
