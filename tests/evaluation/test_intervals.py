import numpy as np
import pytest

from gramsld_ray.evaluation.comparison import MatchCounts
from gramsld_ray.evaluation.intervals import Estimate


def test_from_counts_gives_unknown_precision_without_predictions():
    estimate = Estimate.from_counts([MatchCounts(0, 0, 3)] * 5)
    assert str(estimate.precision) == "unknown"
    assert estimate.recall.value == 0 < estimate.recall.high < 1


@pytest.mark.parametrize("box_count", [1, 50])
def test_from_counts_bounds_an_error_free_sample_by_its_image_count(box_count):
    proportion = Estimate.from_counts([MatchCounts(box_count, 0, 0)] * 30).precision
    # The mid-P bound: half the chance of seeing no error is the tail, which for 30 images is 1.9%.
    assert (proportion.low, proportion.value, proportion.high) == (pytest.approx(0.038 ** (1 / 30), abs=0.006), 1, 1)


def test_from_counts_widens_the_interval_for_clustered_errors():
    spread = Estimate.from_counts([MatchCounts(8, 2, 0)] * 30).precision
    clustered = Estimate.from_counts([MatchCounts(10, 0, 0)] * 24 + [MatchCounts(0, 10, 0)] * 6).precision
    assert spread.value == clustered.value == 0.8
    assert clustered.high - clustered.low > 2 * (spread.high - spread.low)


@pytest.mark.parametrize("failure_rate", [0.05, 0.3])
def test_from_counts_covers_the_true_recall_under_image_level_failures(failure_rate):
    rng = np.random.default_rng(0)
    box_count = rng.geometric(0.1, 2000)
    false_negatives = box_count * (rng.random(2000) < failure_rate)
    pool, ground_truth = (
        np.column_stack([box_count - false_negatives, 0 * box_count, false_negatives]),
        1 - false_negatives.sum() / box_count.sum(),
    )
    proportions = [Estimate.from_counts(rng.choice(pool, 30, replace=False)).recall for _ in range(300)]
    assert np.mean([proportion.low <= ground_truth <= proportion.high for proportion in proportions]) >= 0.93
