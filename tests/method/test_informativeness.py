import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.method import informativeness
from gramsld_ray.method.informativeness import compute_object_uncertainties, select_by_informativeness


def make_pool(clusters):
    """One object an image; the first image is labelled."""
    noise = np.random.default_rng(0).normal(0, 0.02, (len(clusters), 8))
    return (np.eye(8)[clusters] + noise).astype(np.float32), np.arange(len(clusters)), np.arange(len(clusters)) == 0


def test_select_by_informativeness_prefers_unlabelled_clusters():
    clusters = np.repeat([0, 1, 2], [16, 8, 6])
    descriptors, images, is_labelled = make_pool(clusters)
    assert clusters[
        select_by_informativeness(descriptors, np.ones(len(clusters)), images, is_labelled, 2)
    ].tolist() == [1, 2]


def test_select_by_informativeness_selects_a_cluster_once_across_groups(monkeypatch):
    monkeypatch.setattr(informativeness, "_GROUP_IMAGES", 20)
    clusters = np.repeat([0, 1, 2, 3], [10, 30, 12, 9])
    descriptors, images, is_labelled = make_pool(clusters)
    selected = select_by_informativeness(descriptors, np.ones(len(clusters)), images, is_labelled, 3)
    assert clusters[selected].tolist() == [1, 2, 3]


def test_select_by_informativeness_prefers_uncertain_objects():
    clusters = np.repeat([0, 1, 2], [10, 20, 5])
    descriptors, images, is_labelled = make_pool(clusters)
    weights = compute_object_uncertainties(np.full(len(clusters), 0.9), np.where(clusters == 2, 0.4, 0.9))
    assert clusters[select_by_informativeness(descriptors, weights, images, is_labelled, 1)].tolist() == [2]


@given(st.lists(st.integers(0, 29), min_size=1, max_size=40), st.integers(1, 29))
def test_select_by_informativeness_meets_the_budget_with_empty_images(images, budget):
    descriptors = np.random.default_rng(0).normal(size=(len(images), 4)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(informativeness, "_GROUP_IMAGES", 8)
        selected = select_by_informativeness(
            descriptors, np.ones(len(images)), np.array(images), np.arange(30) == 0, budget
        )
    assert len(set(selected.tolist()) - {0}) == len(selected) == budget
