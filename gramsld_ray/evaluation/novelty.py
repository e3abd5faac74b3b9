"""Novelty: the distance of an object's descriptor from those of the human-labelled objects."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import normalize

OUTLIER_THRESHOLD = 1.15
"""An object with at least this novelty is assumed to be of an unlabelled class."""

_REFERENCE_QUANTILE = 0.95
_MIN_CALIBRATION_ROWS, _MAX_CALIBRATION_ROWS = 10, 500
# Duplicate images are at distance 0, which would make every other object an outlier.
_MIN_DISTANCE = 0.1


@dataclass(frozen=True)
class NoveltyIndex:
    centre: NDArray[np.float32]
    directions: NDArray[np.float32]
    reference_distance: float
    """The 95th percentile of the distance to the nearest object in another image; infinite with too few objects."""

    @classmethod
    def fit(
        cls, descriptors: NDArray[np.float32], class_ids: NDArray[np.integer], images: NDArray[np.integer]
    ) -> "NoveltyIndex":
        """`descriptors` is (objects, channels); `class_ids` and `images`, each object's image index, are (objects,)."""
        centre = descriptors.mean(axis=0)
        directions = normalize(descriptors - centre)
        # An object whose class occurs in only one image has no valid neighbour.
        image_counts = np.bincount(np.unique(np.column_stack([class_ids, images]), axis=0)[:, 0])
        rows = np.flatnonzero(image_counts[class_ids] > 1)
        if len(rows) < _MIN_CALIBRATION_ROWS:
            return cls(centre, directions, np.inf)
        rows = rows[:: -(-len(rows) // _MAX_CALIBRATION_ROWS)]
        nearest = np.where(images[rows, None] == images, -1, directions[rows] @ directions.T).max(axis=1)
        return cls(centre, directions, max(float(np.quantile(1 - nearest, _REFERENCE_QUANTILE)), _MIN_DISTANCE))

    def compute_novelty(self, descriptors: NDArray[np.float32]) -> NDArray[np.float64]:
        """Each row's cosine distance to the nearest labelled object, in units of `reference_distance`."""
        nearest = (normalize(descriptors - self.centre) @ self.directions.T).max(axis=1)
        return np.asarray((1 - nearest) / self.reference_distance, dtype=np.float64)
