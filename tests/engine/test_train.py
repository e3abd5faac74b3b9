from types import SimpleNamespace

import pytest

from gramsld_ray.engine.train import assign_ranks


@pytest.mark.parametrize(
    ("done", "workers", "single_group", "expected"),
    [
        ([False], 4, False, [[0, 1, 2, 3]]),
        ([False] * 3, 1, False, [[0], [0], [0]]),
        ([False] * 3, 4, False, [[0, 1], [2, 3], [0, 1]]),
        ([False] * 2, 2, True, [[0, 1], [0, 1]]),
        # A resumed job gets a group of the size that it would have had.
        ([True, False], 4, False, [[0, 1]]),
        # No worker is left without an example.
        ([False], 6, True, [[0, 1, 2, 3]]),
    ],
)
def test_assign_ranks_alternates_between_two_groups(done, workers, single_group, expected):
    schedule = SimpleNamespace(batch_size=4)
    training_jobs = [SimpleNamespace(step=SimpleNamespace(is_done=is_done), schedule=schedule) for is_done in done]
    assert [list(ranks) for _, ranks in assign_ranks(training_jobs, workers, single_group)] == expected
