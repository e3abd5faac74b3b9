"""Key samples and clusters from learned embeddings: the most typical image of each cluster."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from gramsld_ray.method.arrays import Floats, Indices, Mask
from gramsld_ray.method.chunking import CHUNK_SIZE, Vectors, assign_clusters, sample_rows, sample_vectors
from gramsld_ray.method.key_samples import allocate_quotas

# k-means costs images × clusters, so larger jobs are split first.
_MAX_CLUSTERS = 256
_MAX_GROUPS = 16
_N_INIT = 4
_BUDGET_PER_CHUNK = 500
_IMAGES_PER_GROUP = 100


def normalise_embeddings(embeddings: Floats, pool: Floats | None = None) -> Floats:
    """Centre each half of `embeddings` (N, 2C) on `pool`, by default themselves, and scale it to unit length.

    The second half, the spatial maxima, has a weight of 0.5.
    """
    halves = np.hsplit(np.asarray(embeddings, np.float32), 2)
    pool_halves = halves if pool is None else np.hsplit(np.asarray(pool, np.float32), 2)
    main, maxima = (normalize(half - other.mean(axis=0)) for half, other in zip(halves, pool_halves, strict=True))
    return np.hstack([main, 0.5 * maxima])


def cluster_embeddings(embeddings: Vectors, seed: int) -> Indices:
    """Return a k-means cluster for each row of `embeddings`. Pseudo-label selection compares scores within one."""
    sample = sample_vectors(embeddings, seed)
    count = int(np.clip(len(sample) // _IMAGES_PER_GROUP, 1, _MAX_GROUPS))
    model = _fit_k_means(normalise_embeddings(sample), count, seed)
    return assign_clusters(embeddings, lambda chunk: model.predict(normalise_embeddings(chunk, sample)))


def select_by_coverage_in_chunks(embeddings: Vectors, budget: int, is_labelled: Mask, seed: int) -> Indices:
    """`select_by_coverage` for a pool of any size.

    A large pool is split into chunks of consecutive rows, each with a quota of `budget`. A small budget uses a sample
    of few chunks, since small quotas would all go to the largest cluster.
    """
    unlabelled, labelled = np.flatnonzero(~is_labelled), np.flatnonzero(is_labelled)
    chunks = np.array_split(unlabelled, min(-(-len(unlabelled) // CHUNK_SIZE), -(-budget // _BUDGET_PER_CHUNK)))
    labelled_chunks = np.split(labelled, np.searchsorted(labelled, [chunk[0] for chunk in chunks[1:]]))
    # Over many chunks, the variance of a single k-means initialisation averages out.
    selected, n_init = [], _N_INIT if len(chunks) == 1 else 1
    for *parts, quota in zip(chunks, labelled_chunks, allocate_quotas(list(map(len, chunks)), budget), strict=True):
        rows = np.union1d(*(sample_rows(part, CHUNK_SIZE, seed) for part in parts))
        points = normalise_embeddings(embeddings[rows])
        selected.append(rows[select_by_coverage(points, quota, is_labelled[rows], seed, n_init)])
    return np.concatenate(selected)


def select_by_coverage(points: Floats, budget: int, is_labelled: Mask, seed: int, n_init: int = _N_INIT) -> Indices:
    """Return `budget` unlabelled rows of `points` (N, D): the most central of each large cluster without a label."""
    if budget == 0:
        return np.empty(0, dtype=np.intp)
    count = budget + int(is_labelled.sum())
    if count > _MAX_CLUSTERS:
        groups = _fit_k_means(points, _MAX_GROUPS, seed, n_init).predict(points)
        if np.bincount(groups).max() > 0.9 * len(groups):
            # k-means cannot split duplicates.
            groups = np.arange(len(points)) % _MAX_GROUPS
        members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        quotas = allocate_quotas([np.sum(~is_labelled[rows]) for rows in members], budget)
        selected: list[np.intp] = []
        for rows, quota in zip(members, quotas, strict=True):
            selected.extend(rows[select_by_coverage(points[rows], quota, is_labelled[rows], seed, n_init)])
        return np.sort(selected)
    clusters = _fit_k_means(points, count, seed, n_init).predict(points)
    # The sort keys, by priority: unlabelled, rank in the cluster, cluster without a label, cluster size.
    rank, labelled, size = np.zeros((3, len(points)), dtype=np.intp)
    for cluster in np.unique(clusters):
        rows = np.flatnonzero(clusters == cluster)
        distance = np.linalg.norm(points[rows] - points[rows].mean(axis=0), axis=1)
        rank[rows[np.argsort(distance, kind="stable")]] = np.arange(len(rows))
        labelled[rows], size[rows] = is_labelled[rows].any(), len(rows)
    return np.sort(np.lexsort((-size, labelled, rank, is_labelled))[:budget])


def _fit_k_means(points: Floats, count: int, seed: int, n_init: int = _N_INIT) -> KMeans:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(count, n_init=n_init if len(points) < 5000 else 1, random_state=seed).fit(points)
