"""The batch inference tasks that run a `Predictor`."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gramsld_ray.data.images import read_image
from gramsld_ray.data.samples import Sample
from gramsld_ray.detectors.base import BranchDetections
from gramsld_ray.inference.features import Features
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.predictor import EncodedImage, Prediction, Predictor
from gramsld_ray.inference.tasks.base import DETECTIONS_ARROW_TYPE, FeatureTask, Row
from gramsld_ray.method.agreement import Thresholds, fuse_branches, is_confident, score_agreement, select_final_labels


@dataclass
class DetectionTask(FeatureTask):
    """Holds the predictor of `model`, which is built on the worker."""

    model: Model

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.model)

    def build_inputs(self, batch: dict[Sample, Features]) -> list[EncodedImage]:
        return [EncodedImage(f.maps, f.size_wh, partial(self._read_rgb, sample)) for sample, f in batch.items()]

    def _read_rgb(self, sample: Sample, min_pixels: int) -> NDArray[np.uint8]:
        rgb = read_image(self.store.images / sample.name, min_pixels).rgb
        return sample.augmentation.transform_image(rgb, (rgb.shape[1], rgb.shape[0])) if sample.augmentation else rgb


class ScoreAgreement(DetectionTask):
    """Scores the agreement of the two branches, and computes each one's normalised pseudo-labels."""

    columns: ClassVar[dict[str, pa.DataType]] = {
        "score": pa.int64(),
        "disputed": pa.int64(),
        **dict.fromkeys(["agreed", "for_first", "for_second", "best_guess"], DETECTIONS_ARROW_TYPE),
    }

    def compute_rows(self, batch: dict[Sample, Features]) -> list[Row]:
        return [*map(self._build_row, self.predictor.predict_branches(self.build_inputs(batch)))]

    def _build_row(self, branches: BranchDetections) -> Row:
        thresholds = self.model.thresholds
        agreement, fused = score_agreement(*branches, thresholds), fuse_branches(*branches, thresholds.same_object_iou)
        return {
            "score": agreement.score,
            "disputed": agreement.disputed_count,
            "agreed": agreement.agreed.to_lists(),
            "for_first": agreement.labels[0].to_lists(),
            "for_second": agreement.labels[1].to_lists(),
            "best_guess": select_final_labels(fused, thresholds).to_lists(),
        }


class PredictBranches(DetectionTask):
    """Computes each branch's normalised boxes."""

    columns: ClassVar[dict[str, pa.DataType]] = dict.fromkeys(["first", "second"], DETECTIONS_ARROW_TYPE)

    def compute_rows(self, batch: dict[Sample, Features]) -> list[Row]:
        branches = self.predictor.predict_branches(self.build_inputs(batch))
        return [{"first": first.to_lists(), "second": second.to_lists()} for first, second in branches]


@dataclass
class Predict(DetectionTask):
    """Computes the final boxes in pixels, and the image's status."""

    min_score: float | None = None
    columns: ClassVar[dict[str, pa.DataType]] = {
        "size_wh": pa.list_(pa.int64()),
        "status": pa.string(),
        "boxes": DETECTIONS_ARROW_TYPE,
    }

    def compute_rows(self, batch: dict[Sample, Features]) -> list[Row]:
        predictions = self.predictor.predict(self.build_inputs(batch), self.min_score)
        return [
            build_prediction_row(prediction, features.size_wh, self.model.thresholds)
            for prediction, features in zip(predictions, batch.values(), strict=True)
        ]


def build_prediction_row(prediction: Prediction, size_wh: tuple[int, int], thresholds: Thresholds) -> Row:
    """Return the values of `Predict.columns` for an image of `size_wh`."""
    labels = select_final_labels(prediction.candidates, thresholds)
    status = "confident" if is_confident(*prediction.branches, labels, thresholds) else "doubtful"
    return {"size_wh": size_wh, "status": status, "boxes": prediction.boxes.to_lists()}
