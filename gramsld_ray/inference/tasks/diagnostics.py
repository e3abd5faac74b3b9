"""The final pass over the pool: predictions, with the uncertainty and novelty that the report shows."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import UnreadableImageError
from gramsld_ray.data.samples import Sample
from gramsld_ray.detectors.base import Detector
from gramsld_ray.detectors.gram import compute_gram_matrix
from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.detectors.layers.pooling import compute_box_descriptors
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.novelty import NoveltyIndex
from gramsld_ray.evaluation.uncertainty import InstanceCountPrior, compute_image_uncertainty, find_rejected_boxes
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.features import FeatureReader, Features
from gramsld_ray.inference.model import load_weights
from gramsld_ray.inference.predictor import Prediction
from gramsld_ray.inference.tasks.base import DETECTIONS_ARROW_TYPE, Row
from gramsld_ray.inference.tasks.detection import DetectionTask, Predict, build_prediction_row

_MIN_OBJECT_SCORE = 0.4
_GRAM_CHANNELS = 128


@dataclass
class PredictWithDiagnostics(DetectionTask):
    """Column `doubt` is the image's uncertainty. `strangest` is its most novel object in pixels, scored by novelty."""

    min_score: float | None = None
    _: KW_ONLY
    embedding_store: FeatureStore | None
    """The features for novelty detection. None disables it."""
    labelled: dict[Sample, Detections]
    """The normalised human labels that novelty is measured against."""
    count_prior: InstanceCountPrior
    gram_samples: list[Sample]
    """The samples that get column `gram`: |G1 − G2| of an untrained and of the trained detector, flattened."""
    columns: ClassVar[dict[str, pa.DataType]] = Predict.columns | {
        "doubt": pa.float64(),
        "strangest": DETECTIONS_ARROW_TYPE,
        "gram": pa.list_(pa.float32()),
    }

    def compute_rows(self, batch: dict[Sample, Features]) -> list[Row]:
        predictions = self.predictor.predict(self.build_inputs(batch), self.min_score)
        return [*map(self._build_row, batch, batch.values(), predictions)]

    def _build_row(self, sample: Sample, features: Features, prediction: Prediction) -> Row:
        labels = prediction.boxes.to_normalised(features.size_wh)
        rejected = find_rejected_boxes(prediction.candidates, self.model.thresholds)
        objects = Detections.concat([labels, rejected[rejected.score >= _MIN_OBJECT_SCORE]])
        objects, novelty = objects if self.embedding_store else Detections.of(), np.zeros(0)
        if len(objects):
            maps = (features if self.embedding_store == self.store else self._embedding_reader.read_one(sample)).maps
            novelty = self._novelty_index.compute_novelty(compute_box_descriptors(maps, objects))
        outlier = replace(objects, score=novelty)[np.argsort(-novelty)[:1]]
        return build_prediction_row(prediction, features.size_wh, self.model.thresholds) | {
            "doubt": compute_image_uncertainty(labels, rejected, self.count_prior, novelty.max(initial=0)),
            "strangest": outlier.to_pixels(features.size_wh).to_lists(),
            "gram": self._compute_gram_differences(features) if sample in self.gram_samples else None,
        }

    @cached_property
    def _embedding_reader(self) -> FeatureReader:
        assert self.embedding_store
        return self.reader if self.embedding_store == self.store else FeatureReader(self.embedding_store)

    @cached_property
    def _novelty_index(self) -> NoveltyIndex:
        read_one = self._embedding_reader.read_one
        try:
            descriptors = [compute_box_descriptors(read_one(s).maps, boxes) for s, boxes in self.labelled.items()]
        except UnreadableImageError as error:
            # An unreadable labelled image must not become the `error` of the current sample.
            raise GramsldError(str(error)) from None
        image_ids = np.repeat(np.arange(len(descriptors)), [len(rows) for rows in descriptors])
        class_ids = Detections.concat([*self.labelled.values()]).class_id
        return NoveltyIndex.fit(np.vstack(descriptors), class_ids, image_ids)

    @cached_property
    def _gram_detectors(self) -> list[Detector]:
        """An untrained detector and a copy of the trained one, since `losses` may update running statistics."""
        torch.manual_seed(0)
        build = self.model.detector_config.build
        return [detector.eval().to(get_device()) for detector in (build(), load_weights(build(), self.model.weights))]

    @torch.no_grad()
    def _compute_gram_differences(self, features: Features) -> list[float]:
        differences = []
        for detector in self._gram_detectors:
            _, branch_features = detector.losses(features.maps[None], [(Detections.of(), Detections.of())])
            first, second = (compute_gram_matrix(maps[:, :_GRAM_CHANNELS], normalise=True) for maps in branch_features)
            # A two-stage detector has a matrix for each region.
            differences.append((first - second).abs().mean(dim=0).nan_to_num())
        return torch.cat(differences).flatten().tolist()
