"""Agreement between the two branches' boxes in one image (Wang et al., section 3.3)."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.detections import Detections
from gramsld_ray.method.assignment import Pairs, solve_assignment
from gramsld_ray.method.cooccurrence import compute_keep_mask

SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class Thresholds:
    """The thresholds of rescoring, agreement and fusion."""

    delta_acc: float
    delta_iou: float
    rho: float
    rho_co: float
    prior: NDArray[np.float64] | None
    """The (C, C) co-occurrence prior; None disables it."""
    ignore_doubtful: bool
    """Turn uncertain boxes into ignore regions."""
    min_object_score: float = 0.2
    """A box with a lower score is background."""
    same_object_iou: float = SAME_OBJECT_IOU
    """Above this IoU, the two branches' boxes of one class are fused."""
    duplicate_iou: float = 0.7
    """Above this IoU, a kept box suppresses another. An occluded object can have an IoU of 0.5 with its occluder."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"prior": None if self.prior is None else self.prior.tolist()}


@dataclass(frozen=True)
class AgreementResult:
    """The outcome for one image."""

    score: int
    """Eq. 6, over the boxes that rescoring kept."""
    labels: tuple[Detections, Detections]
    """Each branch's training targets: the other branch's boxes, then any ignore regions."""
    agreed: Detections
    """One box for each pair in `score`, with the lower of the two confidences."""
    disputed_count: int
    """Objects that only one branch kept, or that the two kept with different classes or coordinates."""


def match_detections(first: Detections, second: Detections, delta_iou: float) -> Pairs:
    """Return the rows in `first` and `second` of a maximum matching within classes, at IoU > `delta_iou`."""
    rows1, rows2, iou = first.find_overlaps(second, delta_iou, same_class=True)
    # One more pair outweighs any gain in overlap.
    return solve_assignment(rows1, rows2, len(first) + iou)


def score_agreement(first: Detections, second: Detections, thresholds: Thresholds) -> AgreementResult:
    """Rescore the branches' boxes `first` and `second`, count their agreement, and exchange them as targets."""
    kept1, kept2 = _rescore(first, thresholds), _rescore(second, thresholds)
    agreed = _find_agreed(kept1, kept2, thresholds.delta_acc, thresholds.delta_iou)
    best1, best2 = (apply_class_agnostic_nms(boxes, thresholds.duplicate_iou) for boxes in (kept1, kept2))
    labels = (kept2, kept1)
    if thresholds.ignore_doubtful:
        candidates1, candidates2 = (boxes[boxes.score >= thresholds.min_object_score] for boxes in (first, second))
        candidates = Detections.concat([candidates1, candidates2, best1, best2])
        labels1 = best2[best2.has_overlap(candidates1, thresholds.delta_iou, same_class=True)]
        labels2 = best1[best1.has_overlap(candidates2, thresholds.delta_iou, same_class=True)]
        labels = _add_ignored(labels1, candidates, thresholds), _add_ignored(labels2, candidates, thresholds)
    return AgreementResult(len(agreed), labels, agreed, _count_disputed(best1, best2, thresholds))


def fuse_branches(first: Detections, second: Detections, same_object_iou: float = SAME_OBJECT_IOU) -> Detections:
    """Fuse `first` and `second`, by descending score. Pairs are averaged; an unmatched box's score is halved."""
    rows1, rows2, iou = first.find_overlaps(second, same_object_iou, same_class=True)
    # Weighting by score keeps a low-score duplicate from taking a high-score box's match.
    rows1, rows2 = solve_assignment(rows1, rows2, iou * (first.score[rows1] + second.score[rows2]))
    unmatched = Detections.concat([_delete_rows(first, rows1), _delete_rows(second, rows2)])
    paired = _average_pairs(first[rows1], second[rows2])
    fused = Detections.concat([paired, replace(unmatched, score=unmatched.score / 2)])
    return fused[np.argsort(-fused.score, kind="stable")]


def select_final_labels(fused: Detections, thresholds: Thresholds) -> Detections:
    """Return the `fused` boxes that pass `rho` and `rho_co`, without duplicates."""
    return apply_class_agnostic_nms(_rescore(fused, thresholds), thresholds.duplicate_iou)


def is_confident(first: Detections, second: Detections, labels: Detections, thresholds: Thresholds) -> bool:
    """Whether both branches agree on each of the final `labels`, and have no other candidate.

    `first` and `second` are the branches' boxes before fusion, which would make them dependent.
    """
    result = score_agreement(first, second, replace(thresholds, ignore_doubtful=True))
    agreed_labels, _ = match_detections(labels, result.agreed, thresholds.same_object_iou)
    has_ignored = any(boxes.ignore.any() for boxes in result.labels)
    return result.score == len(labels) == len(agreed_labels) and not result.disputed_count and not has_ignored


def _rescore(boxes: Detections, thresholds: Thresholds) -> Detections:
    return boxes[compute_keep_mask(boxes, thresholds.prior, thresholds.rho, thresholds.rho_co)]


def _find_agreed(first: Detections, second: Detections, delta_acc: float, delta_iou: float) -> Detections:
    """The objects that eq. 6 counts: both branches find them with confidence > δ_acc, at IoU > δ_iou."""
    # Filter before matching, or a box below `delta_acc` could take the match of one above it.
    first, second = first[first.score > delta_acc], second[second.score > delta_acc]
    rows1, rows2 = match_detections(first, second, delta_iou)
    first, second = first[rows1], second[rows2]
    return replace(_average_pairs(first, second), score=np.minimum(first.score, second.score))


def _add_ignored(labels: Detections, candidates: Detections, thresholds: Thresholds) -> Detections:
    unmatched = candidates[~candidates.has_overlap(labels, thresholds.same_object_iou)]
    return Detections.concat([labels, apply_class_agnostic_nms(unmatched, thresholds.duplicate_iou).as_ignored()])


def _count_disputed(first: Detections, second: Detections, thresholds: Thresholds) -> int:
    rows1, rows2 = match_detections(first, second, thresholds.delta_iou)
    first, second = _delete_rows(first, rows1), _delete_rows(second, rows2)
    rows1, rows2, _ = first.find_overlaps(second, min(thresholds.delta_iou, thresholds.same_object_iou))
    counted_twice, _ = solve_assignment(rows1, rows2, np.ones(len(rows1)))
    return len(first) + len(second) - len(counted_twice)


def apply_class_agnostic_nms(boxes: Detections, iou: float) -> Detections:
    """Suppress `boxes` whose IoU with a higher-scoring box exceeds `iou`. Preserve the input order."""
    rows = cv2.dnn.NMSBoxes(boxes.xywh.tolist(), boxes.score.tolist(), 0.0, iou)
    return boxes[np.sort(np.asarray(rows, dtype=np.intp).ravel())]


def _average_pairs(first: Detections, second: Detections) -> Detections:
    total = first.score + second.score
    xyxy = first.xyxy + (second.xyxy - first.xyxy) * (second.score / total)[:, None]
    return replace(first, xyxy=xyxy, score=total / 2)


def _delete_rows(boxes: Detections, rows: NDArray[np.intp]) -> Detections:
    return boxes[np.delete(np.arange(len(boxes)), rows)]
