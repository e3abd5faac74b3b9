"""Selection in a pool that is larger than what is read at once."""

import numpy as np
import pyarrow as pa
import pytest

from gramsld_ray.data.storage import Location
from gramsld_ray.method import chunking, coverage
from gramsld_ray.method.key_samples import cluster_histograms
from gramsld_ray.pipeline import active_selection
from gramsld_ray.runs.directory import Step, write_table
from gramsld_ray.runs.step_rows import ReadableRows, StoredVectors

CHUNK_ROWS = 200
KINDS = np.random.default_rng(0).integers(4, size=900)
ONE_LABELLED = np.arange(900) == np.argmax(KINDS == 1)
POINTS = np.float32(np.tile(np.eye(4)[KINDS], 2) + np.random.default_rng(0).normal(0, 0.002, (900, 8)))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """POINTS in parts that each begin with an unreadable image. Reading too many at once fails."""
    step, take = Step(Location.parse(tmp_path)), ReadableRows.take
    for number, part in enumerate(np.array_split(POINTS, 13)):
        rows = [{"name": f"bad{number}", "error": "damaged", "descriptors": None, "doubts": None}]
        rows += [{"name": "good", "descriptors": point, "doubts": [1.0]} for point in part]
        write_table(step.get_part_file(number), pa.Table.from_pylist(rows))

    def take_bounded(self, rows, *columns):
        assert len(rows) <= 2 * CHUNK_ROWS
        return take(self, rows, *columns)

    monkeypatch.setattr(ReadableRows, "take", take_bounded)
    for module in (chunking, coverage):
        monkeypatch.setattr(module, "CHUNK_SIZE", CHUNK_ROWS)
    return StoredVectors(ReadableRows.from_step(step), "descriptors")


def test_stored_vectors_skips_unreadable_rows(stored):
    rows = np.array([0, 69, 70, 500, 899])
    assert (len(stored), len(stored.rows.unreadable)) == (900, 13)
    assert np.array_equal(stored[rows], POINTS[rows])


@pytest.mark.parametrize(("cluster", "count"), [(cluster_histograms, 4), (coverage.cluster_embeddings, 2)])
def test_cluster_assigns_images_outside_the_sample(stored, cluster, count):
    clusters = cluster(stored, seed=0)
    assert len(set(clusters)) == count and len(set(zip(KINDS, clusters, strict=True))) == 4


def test_select_by_coverage_in_chunks_covers_unlabelled_clusters(stored):
    assert sorted(KINDS[coverage.select_by_coverage_in_chunks(stored, 3, ONE_LABELLED, seed=0)]) == [0, 2, 3]


@pytest.mark.parametrize("budget", [21, 600])
def test_select_by_coverage_in_chunks_meets_budget_exactly(stored, monkeypatch, budget):
    monkeypatch.setattr(coverage, "_BUDGET_PER_CHUNK", 10)
    is_labelled = np.arange(900) < 300
    selected = coverage.select_by_coverage_in_chunks(stored, budget, is_labelled, seed=0)
    assert len(set(selected)) == len(selected) == budget and not is_labelled[selected].any()


def test_select_most_informative_accounts_for_earlier_chunks(stored, monkeypatch):
    monkeypatch.setattr(active_selection, "_MIN_CANDIDATES", 300)
    assert sorted(KINDS[active_selection.select_most_informative(stored.rows, ONE_LABELLED, 3, seed=0)]) == [0, 2, 3]
