"""The interface of a batch inference task, and the types of its rows. Importing it does not load torch."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import pyarrow as pa

from gramsld_ray.data.images import UnreadableImageError
from gramsld_ray.data.samples import Sample
from gramsld_ray.inference.feature_store import FeatureStore

if TYPE_CHECKING:
    from gramsld_ray.inference.features import FeatureReader, Features

DETECTIONS_ARROW_TYPE = pa.struct(
    {
        "xyxy": pa.list_(pa.list_(pa.float64())),
        "class_id": pa.list_(pa.int64()),
        "score": pa.list_(pa.float64()),
        "ignore": pa.list_(pa.bool_()),
    }
)
"""The Parquet type of `Detections.to_lists()`."""

Row = dict[str, Any]


class InferenceTask(Protocol):
    """Maps samples to table rows. It is sent to each actor once, and loads its networks there."""

    columns: ClassVar[dict[str, pa.DataType]]

    def __call__(self, samples: list[Sample], cached: Container[Sample]) -> list[Row]:
        """Return a row per sample, with `columns` or an `error`. The features of samples in `cached` may be stored."""


@dataclass
class FeatureTask(ABC):
    """An `InferenceTask` that computes its rows from features. An unreadable image gets an `error` row."""

    store: FeatureStore

    @cached_property
    def reader(self) -> "FeatureReader":
        from gramsld_ray.inference.features import FeatureReader

        return FeatureReader(self.store)

    def __call__(self, samples: list[Sample], cached: Container[Sample]) -> list[Row]:
        results = dict(zip(samples, self.reader(samples, cached), strict=True))
        rows = {sample: {"error": r.reason} for sample, r in results.items() if isinstance(r, UnreadableImageError)}
        readable = {sample: r for sample, r in results.items() if not isinstance(r, UnreadableImageError)}
        rows |= zip(readable, self._compute_rows_or_errors(readable), strict=True)
        return [rows[sample] for sample in samples]

    def _compute_rows_or_errors(self, batch: dict[Sample, "Features"]) -> list[Row]:
        try:
            return self.compute_rows(batch)
        except UnreadableImageError as error:
            # A file became unreadable after its features were cached. Retry each image to identify it.
            if len(batch) == 1:
                return [{"error": error.reason}]
            return [self._compute_rows_or_errors({sample: features})[0] for sample, features in batch.items()]

    @abstractmethod
    def compute_rows(self, batch: dict[Sample, "Features"]) -> list[Row]:
        """Return a row for each sample of `batch`, in order."""
