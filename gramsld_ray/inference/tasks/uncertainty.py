"""The batch inference task for active selection: the uncertainty and descriptor of each detected object."""

from typing import ClassVar

import numpy as np
import pyarrow as pa

from gramsld_ray.data.samples import Sample
from gramsld_ray.detectors.base import BranchDetections
from gramsld_ray.detectors.layers.pooling import compute_box_descriptors
from gramsld_ray.inference.features import Features
from gramsld_ray.inference.tasks.base import Row
from gramsld_ray.inference.tasks.detection import DetectionTask
from gramsld_ray.method.agreement import apply_class_agnostic_nms, fuse_branches
from gramsld_ray.method.informativeness import compute_object_uncertainties

_MIN_PRESENCE = 0.15
_MAX_OBJECTS = 16


class ScoreUncertainty(DetectionTask):
    """Finds each image's most uncertain objects: `doubts` holds their uncertainties, and `descriptors` is flattened."""

    columns: ClassVar[dict[str, pa.DataType]] = dict.fromkeys(["doubts", "descriptors"], pa.list_(pa.float32()))

    def compute_rows(self, batch: dict[Sample, Features]) -> list[Row]:
        return [*map(self._build_row, self.predictor.predict_branches(self.build_inputs(batch)), batch.values())]

    def _build_row(self, branches: BranchDetections, features: Features) -> Row:
        thresholds = self.model.thresholds
        candidates = fuse_branches(*branches, thresholds.same_object_iou)
        objects = apply_class_agnostic_nms(candidates, thresholds.duplicate_iou)
        overlaps = objects.find_overlaps(candidates, thresholds.duplicate_iou)
        presence = np.bincount(overlaps.rows, candidates.score[overlaps.columns], len(objects)).astype(np.float64)
        uncertainty = compute_object_uncertainties(presence, objects.score) * (presence > _MIN_PRESENCE)
        rows = np.argsort(-uncertainty, kind="stable")[: min(np.count_nonzero(uncertainty), _MAX_OBJECTS)]
        descriptors = compute_box_descriptors(features.maps, objects[rows])
        return {"doubts": uncertainty[rows].tolist(), "descriptors": descriptors.ravel()}
