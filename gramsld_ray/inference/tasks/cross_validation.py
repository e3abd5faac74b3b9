"""The task that predicts each labelled image with the detector of the fold that held it out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa
from torch import nn

from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.inference.features import Features
from gramsld_ray.inference.model import load_weights
from gramsld_ray.inference.tasks.base import DETECTIONS_ARROW_TYPE, FeatureTask, Row
from gramsld_ray.method.agreement import fuse_branches


@dataclass
class PredictHeldOut(FeatureTask):
    """Computes fused normalised boxes, without refinement or thresholds. `folds` lists the held-out image names."""

    detector_config: DetectorConfig
    weights: Location
    folds: list[set[str]]
    columns: ClassVar[dict[str, pa.DataType]] = {"boxes": DETECTIONS_ARROW_TYPE}

    @cached_property
    def _detector_by_image(self) -> dict[str, Any]:
        untrained = nn.ModuleList(self.detector_config.build() for _ in self.folds)
        detectors = load_weights(untrained, self.weights).eval().to(get_device())
        return {name: detector for detector, names in zip(detectors, self.folds, strict=True) for name in names}

    def compute_rows(self, batch: dict[Sample, Features]) -> list[Row]:
        return [
            {"boxes": fuse_branches(*self._detector_by_image[sample.name].detect(features.maps[None])[0]).to_lists()}
            for sample, features in batch.items()
        ]
