import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from gramsld_ray.method.key_samples import (
    allocate_quotas,
    compute_ward_clusters,
    compute_weighted_ward_linkage,
    select_by_entropy,
)


@pytest.mark.parametrize(
    ("points", "count"),
    [
        ([], 0),
        ([[0]], 1),
        ([[0], [1]], 1),
        ([[0], [0.1], [1]], 2),
        ([[0.3]] * 9, 1),
        ([[0.3]] * 5000, 1),
        ([[0], [0.5], [1]] * 4, 3),
        ([[0], [0.3], [1]] * 1500, 3),
    ],
)
def test_compute_ward_clusters_handles_tiny_pools_and_duplicates(points, count):
    clusters = compute_ward_clusters(np.array(points), seed=0)
    assert len(clusters) == len(points)
    assert set(clusters) == set(range(count))


@pytest.mark.parametrize("sizes", [(40, 30, 20, 10), (3000, 1000, 500, 100)])
def test_compute_ward_clusters_finds_the_cluster_count(sizes):
    group = np.repeat(np.arange(4), sizes)
    points = np.eye(16)[group] + np.random.default_rng(0).normal(0, 0.02, (len(group), 16))
    clusters = compute_ward_clusters(points, seed=0)
    assert len(set(clusters)) == len(set(zip(group, clusters, strict=True))) == 4


@given(st.lists(st.integers(1, 6), min_size=2, max_size=9).map(np.array))
def test_compute_weighted_ward_linkage_equals_ward_on_copies(sizes):
    centres = np.random.default_rng(sizes).random((len(sizes), 3))
    tree = compute_weighted_ward_linkage(centres, sizes)
    of_copies = hierarchy.ward(np.repeat(centres, sizes, axis=0))
    first_copy = sizes.cumsum() - sizes
    expected = hierarchy.cophenet(of_copies)
    assert hierarchy.is_valid_linkage(tree)
    assert squareform(hierarchy.cophenet(tree)) == pytest.approx(squareform(expected)[np.ix_(first_copy, first_copy)])


def test_allocate_quotas_is_proportional():
    assert allocate_quotas([200, 100, 60, 40], 20).tolist() == [10, 5, 3, 2]


def test_allocate_quotas_rejects_an_excessive_budget():
    with pytest.raises(ValueError, match="4 of 3"):
        allocate_quotas([1, 2], 4)


def test_select_by_entropy_selects_the_top_unlabelled_per_cluster():
    clusters, entropies = np.array([0, 1, 0, 0, 0, 1, 0]), np.array([7.0, 1, 6, 3, 5, 2, 4])
    assert select_by_entropy(clusters, entropies, 3, np.arange(7) == 0).tolist() == [2, 4, 5]


@given(st.lists(st.integers(0, 99), max_size=9).map(np.array), st.floats(0, 1))
def test_allocate_quotas_sums_to_the_budget(sizes, fraction):
    budget = int(fraction * sizes.sum())
    quotas = allocate_quotas(sizes, budget)
    assert quotas.sum() == budget
    assert (np.abs(quotas - sizes * budget / max(sizes.sum(), 1)) < 1).all()


@given(st.lists(st.booleans(), min_size=1, max_size=30).map(np.array), st.floats(0, 1))
def test_select_by_entropy_meets_the_budget(is_labelled, fraction):
    budget = int(fraction * (~is_labelled).sum())
    selected = select_by_entropy(np.arange(len(is_labelled)) % 4, np.ones(len(is_labelled)), budget, is_labelled)
    assert len(set(selected)) == len(selected) == budget
    assert not is_labelled[selected].any()
