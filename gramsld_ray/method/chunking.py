"""Clustering a pool of any size, with a bounded number of its descriptors in memory."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from gramsld_ray.method.arrays import Floats, Indices

CHUNK_SIZE = 10_000
"""In images, whose descriptors take 30 MB."""


class Vectors(Protocol):
    """One row for each image: an array, or a reader of stored rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Indices, /) -> Floats:
        """`rows` is sorted."""


def sample_rows(rows: Indices, count: int, seed: int) -> Indices:
    """Return at most `count` random `rows`, sorted."""
    return np.sort(np.random.default_rng(seed).permutation(rows)[:count])


def sample_vectors(vectors: Vectors, seed: int) -> Floats:
    """Return at most `CHUNK_SIZE` random rows of `vectors`."""
    return vectors[sample_rows(np.arange(len(vectors)), CHUNK_SIZE, seed)]


def assign_clusters(vectors: Vectors, predict_clusters: Callable[[Floats], Indices]) -> Indices:
    """Apply `predict_clusters` to `vectors`, one chunk at a time."""
    chunks = np.split(np.arange(len(vectors)), range(CHUNK_SIZE, len(vectors), CHUNK_SIZE))
    return np.concatenate([predict_clusters(vectors[rows]) for rows in chunks]).astype(np.intp)
