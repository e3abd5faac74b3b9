"""The paper's selection of images to annotate (Wang et al., section 3.1)."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist
from sklearn.cluster import MiniBatchKMeans
from sklearn.metrics import calinski_harabasz_score, pairwise_distances_argmin

from gramsld_ray.method.arrays import Floats, Indices, Mask
from gramsld_ray.method.chunking import Vectors, assign_clusters, sample_vectors

_MAX_CLUSTERS = 30
# Ward keeps a distance for every pair: 64 MB at this size.
_MAX_EXACT_IMAGES = 4000
_MICRO_CLUSTERS = 256
# Histograms sum to 1, so a smaller distance is rounding.
_MIN_DISTANCE = 1e-9


def cluster_histograms(histograms: Vectors, seed: int) -> Indices:
    """Return Ward's cluster for each of `histograms`. A large pool is sampled, then assigned by nearest mean."""
    sample = sample_vectors(histograms, seed)
    clusters = compute_ward_clusters(sample, seed)
    if len(sample) == len(histograms):
        return clusters
    means = _compute_means(sample, clusters)
    return assign_clusters(histograms, lambda chunk: pairwise_distances_argmin(chunk, means))


def compute_ward_clusters(histograms: Floats, seed: int) -> Indices:
    """Each image's cluster, from 0: Ward's tree, cut at the K in 2..30 with the best Calinski-Harabasz index.

    Fewer than three images, or identical ones, make a single cluster.
    """
    points = np.asarray(histograms, dtype=np.float64)
    if len(points) < 3 or (points == points[0]).all():
        return np.zeros(len(points), dtype=np.intp)
    if len(points) <= _MAX_EXACT_IMAGES:
        leaf, tree = np.arange(len(points)), hierarchy.ward(points)
    else:
        nearest = MiniBatchKMeans(_MICRO_CLUSTERS, n_init=1, random_state=seed).fit_predict(points)
        _, leaf, sizes = np.unique(nearest, return_inverse=True, return_counts=True)
        centres = _compute_means(points, leaf)
        if len(centres) == 1:
            return leaf
        tree = compute_weighted_ward_linkage(centres, sizes)

    def flatten_tree(count: int) -> Indices:
        return hierarchy.fcluster(tree, count, "maxclust").astype(np.intp)[leaf] - 1

    distinct_count = 1 + int((tree[:, 2] > _MIN_DISTANCE).sum())
    max_count = min(_MAX_CLUSTERS, len(points) - 1)
    if distinct_count <= max_count:
        # Clusters of exact copies have an infinite index, which scikit-learn reports as 1.
        return flatten_tree(distinct_count)
    # Where merges tie, a cut can have fewer clusters than requested; the index needs two.
    partitions = (clusters for clusters in map(flatten_tree, range(2, max_count + 1)) if clusters.any())
    return max(partitions, key=lambda clusters: calinski_harabasz_score(points, clusters), default=flatten_tree(1))


def compute_weighted_ward_linkage(centres: Floats, sizes: Indices) -> Floats:
    """Return Ward's tree, as a SciPy linkage, of `centres` (N, D) that represent `sizes` (N,) images each.

    SciPy and scikit-learn have no sample weights here. The time is cubic in N: keep it to a few hundred.
    """
    count = len(centres)
    centre, weight = np.array(centres, dtype=np.float64), np.array(sizes, dtype=np.float64)
    node, leaves, active = np.arange(count), np.ones(count), np.ones(count, dtype=np.bool_)

    def compute_merge_costs(row: int) -> Floats:
        squared = cdist(centre[[row]], centre, "sqeuclidean")[0]
        growth = squared * weight[row] * weight / (weight[row] + weight)
        return np.where(active & (np.arange(count) != row), growth, np.inf)

    cost = np.array([compute_merge_costs(row) for row in range(count)])
    tree = np.empty((count - 1, 4))
    for step in range(count - 1):
        a, b = divmod(int(cost.argmin()), count)
        tree[step] = node[a], node[b], np.sqrt(2 * cost[a, b]), leaves[a] + leaves[b]
        centre[a] = np.average(centre[[a, b]], axis=0, weights=weight[[a, b]])
        weight[a] += weight[b]
        leaves[a] += leaves[b]
        node[a], active[b] = count + step, False
        cost[b] = cost[:, b] = np.inf
        cost[a] = cost[:, a] = compute_merge_costs(a)
    return tree


def _compute_means(points: Floats, clusters: Indices) -> Floats:
    return np.array([points[clusters == cluster].mean(axis=0) for cluster in np.unique(clusters)])


def allocate_quotas(sizes: ArrayLike, budget: int) -> NDArray[np.int64]:
    """Split `budget` in proportion to `sizes`, by the largest remainder method."""
    counts = np.asarray(sizes, dtype=np.int64)
    total = int(counts.sum())
    if not 0 <= budget <= total:
        raise ValueError(f"Cannot select {budget} of {total} images.")
    quotas, remainders = np.divmod(counts * budget, max(total, 1))
    quotas[np.argsort(-remainders, kind="stable")[: budget - quotas.sum()]] += 1
    return quotas


def select_by_entropy(clusters: Indices, entropies: Floats, budget: int, is_labelled: Mask) -> Indices:
    """Return `budget` sorted indices that are not `is_labelled`: each cluster's quota, by highest entropy."""
    unlabelled = np.flatnonzero(~is_labelled)
    sizes = np.bincount(clusters[unlabelled])
    ranked = unlabelled[np.lexsort((-entropies[unlabelled], clusters[unlabelled]))]
    rank = np.arange(len(unlabelled)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.sort(ranked[rank < np.repeat(allocate_quotas(sizes, budget), sizes)])
