"""COCO's average precision, and precision, recall and mean IoU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.config.min_score import check_min_score
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.messages import format_names
from gramsld_ray.datasets.classes import remap_class_ids
from gramsld_ray.datasets.name_matching import NameIndex
from gramsld_ray.datasets.orientation import has_same_aspect_ratio
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.matching import match_predictions

# COCO's grids.
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
_RECALL_LEVELS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Metrics:
    """An undefined metric, such as the precision of no boxes, is 0."""

    ap50: float
    """0 to 100, over all boxes whatever their score."""
    ap: float
    """The same, averaged over IoU 0.5 to 0.95."""
    precision: float
    """0 to 1, at IoU 0.5, over the boxes that reach `min_score`, like `recall` and `mean_iou`."""
    recall: float
    mean_iou: float
    """Over the true positives."""
    true_boxes: int


@dataclass(frozen=True)
class Evaluation(Metrics):
    """AP is the mean over the classes that have true boxes; the other metrics pool all boxes."""

    images: int
    per_class: dict[str, Metrics]
    human_images_excluded: int = 0
    """Ground-truth images that were not scored, since they have the status `human` in the predictions."""


class _MatchedPredictions(NamedTuple):
    """One row for each prediction."""

    class_id: NDArray[np.int64]
    score: NDArray[np.float64]
    iou: NDArray[np.float64]
    """With its object, at the first threshold."""
    is_true_positive: NDArray[np.bool_]
    is_false_positive: NDArray[np.bool_]
    """Both have one column for each IoU threshold."""

    def take_rows(self, rows: NDArray[np.intp]) -> "_MatchedPredictions":
        return _MatchedPredictions._make(column[rows] for column in self)


def evaluate_labels(predictions: Labels, ground_truth: Labels, min_score: float = 0.0) -> Evaluation:
    """Score `predictions` on the images of `ground_truth`. An absent image's objects are false negatives.

    If `predictions` has automatic labels, its `human` images are left out: they would measure the annotator.
    """
    check_min_score(min_score)
    classes = list(dict.fromkeys([*ground_truth.classes, *predictions.classes]))
    new_ids = [classes.index(name) for name in predictions.classes]
    pairs = _pair_images(predictions, ground_truth)
    by_image = [_match_image(remap_class_ids(boxes, new_ids), targets) for boxes, targets in pairs]
    matched = _MatchedPredictions(*map(np.concatenate, zip(*by_image, strict=True)))
    true_class_ids = np.concatenate([targets.objects.class_id for _, targets in pairs])
    true_counts = np.bincount(true_class_ids, minlength=len(classes)).tolist()

    order = np.lexsort((-matched.score, matched.class_id))
    bounds = np.searchsorted(matched.class_id[order], np.arange(len(classes) + 1))
    per_class, all_curves = {}, []
    for class_id, (name, true_count) in enumerate(zip(classes, true_counts, strict=True)):
        ranked = matched.take_rows(order[bounds[class_id] : bounds[class_id + 1]])
        curves = [_compute_precision_curves(ranked, true_count)] if true_count else []
        per_class[name] = _compute_metrics(curves, ranked, true_count, min_score)
        all_curves += curves
    overall = _compute_metrics(all_curves, matched, sum(true_counts), min_score)
    excluded_count = len(ground_truth.images) - len(pairs)
    return Evaluation(**vars(overall), images=len(pairs), per_class=per_class, human_images_excluded=excluded_count)


def _pair_images(predictions: Labels, ground_truth: Labels) -> list[tuple[Detections, Detections]]:
    """The predictions and the ground truth of each image to be scored."""
    if not ground_truth.images:
        raise GramsldError("The true labels list no images, so there is nothing to score.")
    matches = NameIndex(predictions.images).match(ground_truth.images, "The true labels")
    if predictions.images and not matches:
        names = [format_names(labels.images, 3) for labels in (predictions, ground_truth)]
        raise GramsldError(f"The found labels ({names[0]}) and the true labels ({names[1]}) have no image in common.")
    has_automatic = any(image.status in ("confident", "doubtful") for image in predictions.images.values())
    pairs = []
    for name, true_image in ground_truth.images.items():
        if name not in matches:
            pairs.append((Detections.of(), true_image.boxes))
        elif (image := predictions.images[matches[name].name]).status != "human" or not has_automatic:
            pairs.append((_rescale_predictions(true_image, image), true_image.boxes))
    if not pairs:
        raise GramsldError(
            f"All {len(ground_truth.images)} images of the true labels have the status `human` in the found labels, "
            "so there is no automatic label to score."
        )
    return pairs


def _rescale_predictions(true_image: LabelledImage, image: LabelledImage) -> Detections:
    """The boxes of `image`, in the pixels of `true_image`."""
    # Sides are swapped where a tool states the size without EXIF rotation.
    if 0 in (*true_image.size_wh, *image.size_wh) or sorted(true_image.size_wh) == sorted(image.size_wh):
        return image.boxes.objects
    if not has_same_aspect_ratio(true_image.size_wh, image.size_wh):
        sizes = "{}×{} in the true labels but {}×{} in the found ones".format(*true_image.size_wh, *image.size_wh)
        raise GramsldError(f"{true_image.name} is {sizes}.")
    return image.boxes.objects.scale(np.divide(true_image.size_wh, image.size_wh))


def _match_image(predictions: Detections, ground_truth: Detections) -> _MatchedPredictions:
    """Matching goes from the highest score down, so the matches hold for every minimum score."""
    matches = match_predictions(predictions, ground_truth, _IOU_THRESHOLDS)
    iou, is_true, is_false = matches.iou[0].copy(), matches.object_index.T >= 0, matches.is_false_positive.T
    return _MatchedPredictions(predictions.class_id, predictions.score, iou, is_true, is_false)


def _compute_precision_curves(ranked: _MatchedPredictions, true_count: int) -> NDArray[np.float64]:
    """COCO's interpolated precision of one class, (IoU thresholds, recall levels). `ranked` has the best first."""
    curves = []
    for is_true, is_false in zip(ranked.is_true_positive.T, ranked.is_false_positive.T, strict=True):
        true_positives = np.cumsum(is_true[is_true | is_false])
        precision = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        curves.append(envelope[np.searchsorted(true_positives / true_count, _RECALL_LEVELS)])
    return np.array(curves)


def _compute_metrics(
    curves: Sequence[NDArray[np.float64]], matched: _MatchedPredictions, true_count: int, min_score: float
) -> Metrics:
    """`curves` has an entry for each class with true boxes."""
    is_counted = matched.score >= min_score
    true_positives = int(matched.is_true_positive[is_counted, 0].sum())
    false_positives = int(matched.is_false_positive[is_counted, 0].sum())
    return Metrics(
        ap50=100 * float(np.mean([curve[0] for curve in curves])) if curves else 0.0,
        ap=100 * float(np.mean(curves)) if curves else 0.0,
        precision=true_positives / max(1, true_positives + false_positives),
        recall=true_positives / max(1, true_count),
        mean_iou=float(matched.iou[is_counted].sum()) / max(1, true_positives),
        true_boxes=true_count,
    )
