"""The round loop of Gram-SLD."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.errors import DivergenceError
from gramsld_ray.evaluation.comparison import is_significantly_higher
from gramsld_ray.method.pseudo_labels import get_stop_reason, select_pseudo_labels, select_rare_class_images
from gramsld_ray.pipeline.rounds import Round, RoundRunner


@dataclass(frozen=True)
class StopEvent:
    reason: str


def run_cotraining(runner: RoundRunner, clusters: NDArray[np.intp]) -> Iterator[Round | StopEvent]:
    """Yield each finished round, then the stop reason. `clusters` (pool size,) holds each image's cluster index."""
    settings = runner.context.settings
    finished: list[Round] = []
    # Per pool image, the round that produced its pseudo-labels, or -1 if it has none.
    source_rounds = np.full(len(clusters), -1)
    for number in itertools.count():
        remaining = source_rounds < 0

        # 1. Train both branches on the human labels and the pseudo-labels.
        try:
            model = runner.train_model(finished, source_rounds)
        except DivergenceError as error:
            if not finished:
                raise
            runner.executor.reporter.log_warning(str(error))
            yield StopEvent(f"the loss of round {number} was not a number")
            return

        # 2. Run both branches over the pool.
        latest = runner.score_pool(number, model, int(np.sum(~remaining)))
        finished.append(latest)
        yield latest

        # 3. Pseudo-label the images on which they agree.
        new = select_pseudo_labels(latest.scores, clusters, remaining, settings.beta)
        new |= select_rare_class_images(*latest.agreed, ~remaining | new, remaining & ~new, settings.rare_class_quota)
        source_rounds[new | (~remaining & settings.relabel)] = number

        # 4. Repeat until few images remain.
        counts = int(remaining.sum()), int(new.sum()), number
        if reason := get_stop_reason(*counts, settings.min_remaining, settings.max_rounds):
            yield StopEvent(reason)
            return


def select_best_round(finished: list[Round]) -> Round:
    """Return the latest round without significantly more validation errors than any earlier round."""

    def has_regressed(candidate: Round) -> bool:
        earlier = finished[: candidate.number]
        return any(is_significantly_higher(candidate.error_counts, other.error_counts) for other in earlier)

    return next(itertools.filterfalse(has_regressed, reversed(finished)))
