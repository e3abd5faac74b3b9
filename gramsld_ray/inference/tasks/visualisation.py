"""The batch inference task that predicts boxes and draws them on the worker."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import UnreadableImageError
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.visualisation import DrawingWriter
from gramsld_ray.inference.tasks.base import Row
from gramsld_ray.inference.tasks.detection import Predict


@dataclass
class PredictAndDraw:
    predict: Predict
    drawings: DrawingWriter
    columns: ClassVar[dict[str, pa.DataType]] = Predict.columns

    def __call__(self, samples: list[Sample], cached: Container[Sample]) -> list[Row]:
        return [*map(self._draw_row, samples, self.predict(samples, cached))]

    def _draw_row(self, sample: Sample, row: Row) -> Row:
        try:
            if "error" not in row:
                self.drawings.write(sample.name, Detections.of(**row["boxes"]), self.predict.model.classes)
        except UnreadableImageError as error:
            return {"error": error.reason}
        return row
