from types import SimpleNamespace

import numpy as np
import pytest

from gramsld_ray.config.settings import Settings
from gramsld_ray.errors import DivergenceError
from gramsld_ray.pipeline.cotraining import run_cotraining, select_best_round
from gramsld_ray.pipeline.rounds import AgreedBoxes
from gramsld_ray.progress.reporter import Reporter


class ScriptedRounds:
    """Returns the same scores in every round, and records each round's `source_rounds`."""

    def __init__(self, scores, **settings):
        self.context = SimpleNamespace(
            settings=Settings(**{"min_remaining": 0, "rare_class_quota": 0, "max_rounds": 3} | settings)
        )
        self.scores, self.trained_on = np.array(scores), []

    def train_model(self, finished, source_rounds):
        self.trained_on.append(source_rounds.tolist())

    def score_pool(self, number, model, pseudo_labelled_count):
        empty = np.empty(0, dtype=int)
        return SimpleNamespace(number=number, scores=self.scores, agreed=AgreedBoxes(empty, empty, empty))

    def run(self):
        return list(run_cotraining(self, np.zeros(len(self.scores), dtype=int)))[-1].reason


@pytest.mark.parametrize(("relabel", "last"), [(True, [1, 1, -1]), (False, [0, 1, -1])])
def test_run_cotraining_updates_pseudo_labels_only_with_relabel(relabel, last):
    rounds = ScriptedRounds([9, 1, 0], relabel=relabel)
    assert rounds.run() == "no new image was admitted"
    assert rounds.trained_on == [[-1, -1, -1], [0, -1, -1], last]


def test_run_cotraining_trains_after_pool_is_exhausted():
    rounds = ScriptedRounds([1, 1])
    assert rounds.run() == "no images remain"
    assert rounds.trained_on == [[-1, -1], [0, 0]]


def test_run_cotraining_stops_with_warning_on_later_divergence(capsys):
    class Diverging(ScriptedRounds):
        def train_model(self, finished, source_rounds):
            if finished:
                raise DivergenceError("Round 1: training stopped.")
            return super().train_model(finished, source_rounds)

    rounds = Diverging([9, 1, 0])
    rounds.executor = SimpleNamespace(reporter=Reporter())
    assert rounds.run() == "the loss of round 1 was not a number"
    assert "Warning: Round 1: training stopped." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error_counts", "expected"),
    [
        ([[0] * 8], 0),
        ([[0] * 8, [1] + [0] * 7], 1),
        ([[0] * 8, [1] * 6 + [0] * 2], 0),
        ([[2] * 8, [0] * 8, [1] * 8], 1),
    ],
)
def test_select_best_round_skips_significantly_worse_rounds(error_counts, expected):
    rounds = [SimpleNamespace(number=number, error_counts=counts) for number, counts in enumerate(error_counts)]
    assert select_best_round(rounds).number == expected
