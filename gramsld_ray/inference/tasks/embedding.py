"""The batch inference tasks that need no trained model. Importing them does not load torch."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa

from gramsld_ray.data.images import UnreadableImageError, read_image
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.inference.tasks.base import FeatureTask, Row
from gramsld_ray.method.appearance import compute_grey_entropy, compute_hsv_histogram

if TYPE_CHECKING:
    from gramsld_ray.inference.features import Features

_APPEARANCE_PIXELS = 300_000


class ComputeEmbeddings(FeatureTask):
    """Computes each image's backbone embedding, and fills the feature cache."""

    columns: ClassVar[dict[str, pa.DataType]] = {"descriptor": pa.list_(pa.float32())}

    def compute_rows(self, batch: dict[Sample, "Features"]) -> list[Row]:
        return [{"descriptor": features.embedding.float().numpy()} for features in batch.values()]


@dataclass
class ComputeAppearance:
    """Computes the paper's image descriptors: the HSV histogram and the grey-level entropy."""

    images: Location
    columns: ClassVar[dict[str, pa.DataType]] = {"descriptor": pa.list_(pa.float32()), "entropy": pa.float64()}

    def __call__(self, samples: list[Sample], cached: Container[Sample]) -> list[Row]:
        return [*map(self._compute_row, samples)]

    def _compute_row(self, sample: Sample) -> Row:
        try:
            rgb = read_image(self.images / sample.name, _APPEARANCE_PIXELS).rgb
        except UnreadableImageError as error:
            return {"error": error.reason}
        return {"descriptor": compute_hsv_histogram(rgb), "entropy": compute_grey_entropy(rgb)}
