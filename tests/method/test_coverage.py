import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.method.coverage import normalise_embeddings, select_by_coverage
from gramsld_ray.method.input_size import DEFAULT_INPUT_SIZE, choose_input_size

CLUSTERS = np.repeat([0, 1, 2, 3], [90, 5, 3, 2])
POINTS = normalise_embeddings(np.tile(np.eye(4)[CLUSTERS], 2) + np.random.default_rng(0).normal(0, 0.002, (100, 8)))


def test_select_by_coverage_covers_small_clusters():
    assert sorted(CLUSTERS[select_by_coverage(POINTS, 4, np.zeros(100, bool), seed=0)]) == [0, 1, 2, 3]


def test_select_by_coverage_prefers_clusters_without_labels():
    assert sorted(CLUSTERS[select_by_coverage(POINTS, 2, np.isin(np.arange(100), [0, 90]), seed=0)]) == [2, 3]


@given(st.integers(1, 600), st.integers(1, 5), st.floats(0, 1), st.floats(0, 1))
def test_select_by_coverage_meets_the_budget_with_duplicates(count, distinct, labelled_fraction, budget_fraction):
    rng = np.random.default_rng(count)
    points = normalise_embeddings(rng.normal(size=(distinct, 4))[rng.integers(distinct, size=count)])
    is_labelled = rng.random(count) < labelled_fraction
    budget = int(budget_fraction * np.sum(~is_labelled))
    selected = select_by_coverage(points, budget, is_labelled, seed=0)
    assert len(set(selected)) == budget and not is_labelled[selected].any()


@pytest.mark.parametrize(
    ("side", "expected"), [(None, DEFAULT_INPUT_SIZE), (200, DEFAULT_INPUT_SIZE), (76, 500), (5, 550)]
)
def test_choose_input_size_grows_for_small_boxes(side, expected):
    images = [LabelledImage("a", (1000, 1000), Detections.of([0, 0, side, side]))] if side else []
    assert choose_input_size(images) == expected
