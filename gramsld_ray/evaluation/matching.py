"""Matches predictions to ground truth as COCO does. Audits, round checks and `evaluate` use it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from gramsld_ray.data.detections import Detections


class Matches(NamedTuple):
    """Each field has the shape (IoU thresholds, predictions)."""

    object_index: NDArray[np.intp]
    """The matched row of `ground_truth.objects`, or -1."""
    iou: NDArray[np.float64]
    """0 without a match."""
    is_false_positive: NDArray[np.bool_]


def match_predictions(
    predictions: Detections, ground_truth: Detections, iou_thresholds: Sequence[float] = (0.5,)
) -> Matches:
    """From the highest score down, each prediction takes the unmatched object of its class with the highest IoU.

    An unmatched prediction is no false positive if an ignore region of its class covers at least the threshold's
    fraction of its area.
    """
    objects = ground_truth.objects
    rows, columns, ious = predictions.find_overlaps(objects, np.nextafter(min(iou_thresholds), 0), same_class=True)
    # Like COCO, equal scores keep their order, and of equal IoUs the later object wins.
    order = np.lexsort((-columns, -ious, rows, -predictions.score[rows]))
    pairs = list(zip(rows[order].tolist(), columns[order].tolist(), ious[order].tolist(), strict=True))
    shape = len(iou_thresholds), len(predictions)
    object_index, matched_iou = np.full(shape, -1, dtype=np.intp), np.zeros(shape)
    for level, threshold in enumerate(iou_thresholds):
        matched_rows, matched_columns = set(), set()
        for row, column, iou in pairs:
            if iou >= threshold and row not in matched_rows and column not in matched_columns:
                matched_rows.add(row)
                matched_columns.add(column)
                object_index[level, row], matched_iou[level, row] = column, iou
    coverage = _compute_coverage(predictions, ground_truth[ground_truth.ignore])
    return Matches(object_index, matched_iou, (object_index < 0) & (coverage < np.array(iou_thresholds)[:, None]))


def _compute_coverage(predictions: Detections, regions: Detections) -> NDArray[np.float64]:
    """The largest fraction of each prediction's area that one of the `regions` of its class covers."""
    if not len(predictions) or not len(regions):
        return np.zeros(len(predictions))
    covered = mask.iou(np.ascontiguousarray(predictions.xywh), np.ascontiguousarray(regions.xywh), [1] * len(regions))
    return np.asarray((covered * (predictions.class_id[:, None] == regions.class_id)).max(axis=1))
