"""The object that `gramsld_ray.load` returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.config.min_score import check_min_score
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.predictor import Predictor


@dataclass(frozen=True, eq=False)
class ImagePredictions:
    """The objects in one image, by descending score. All fields have one row per box."""

    boxes: NDArray[np.float64]
    """Left, top, right and bottom, in pixels."""
    scores: NDArray[np.float64]
    class_ids: NDArray[np.int64]
    """Indices into the detector's `classes`."""
    names: list[str]

    def __len__(self) -> int:
        return len(self.boxes)


class LoadedDetector:
    def __init__(self, model: Model) -> None:
        self.classes, self._predictor = list(model.classes), Predictor(model)
        # Read the encoder's weights now too, since a later `label` may replace the file.
        getattr(self._predictor.encoder, "network", None)

    def __call__(self, image: NDArray[np.uint8], min_score: float | None = None) -> ImagePredictions:
        """Detect objects in upright RGB (H, W, 3). Without `min_score`, keep the boxes that pass `rho` and `rho_co`."""
        check_min_score(min_score)
        (boxes,) = self._predictor([image], min_score)
        boxes = boxes[np.argsort(-boxes.score, kind="stable")]
        names = [self.classes[class_id] for class_id in boxes.class_id]
        return ImagePredictions(boxes.xyxy, boxes.score, boxes.class_id, names)
