"""A search on held-out labels, and the decision whether its winner replaces the starting values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.samples import Sample
from gramsld_ray.engine.executor import Executor
from gramsld_ray.engine.ray_executor import RayExecutor
from gramsld_ray.engine.search import SearchSpace, TrialReport, get_finished_trials, run_search
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.comparison import is_significantly_higher
from gramsld_ray.evaluation.results import TuneResult
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.pipeline.cotraining import StopEvent, run_cotraining
from gramsld_ray.pipeline.rounds import RoundRunner
from gramsld_ray.pipeline.selection import sample_pool
from gramsld_ray.pipeline.tuning.journal import get_journal_file, open_journal
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.training.dataset import TrainingSet

_FOLDS = 3
_MIN_HELD_OUT = 2
_MAX_POOL = 2000
# None of these can change a trial's score.
_IRRELEVANT = {"keep_best", "folds", "cache_gb", "pool_workers", "gpus"}


@dataclass(frozen=True)
class _HeldOutRun:
    """The round loop with one fold of the labelled images held out for scoring. It is sent to each trial."""

    context: RunContext
    training_set: TrainingSet
    pool: list[Sample]
    clusters: NDArray[np.intp]

    def iter_reports(self, values: Mapping[str, float], executor: Executor) -> Iterator[TrialReport]:
        settings = self.context.settings.model_copy(update=values)
        objects = max(sum(len(boxes.objects) for boxes in self.training_set.validation_views.values()), 1)
        context = replace(self.context, settings=settings)
        for event in run_cotraining(RoundRunner(context, executor, self.training_set, self.pool), self.clusters):
            if not isinstance(event, StopEvent):
                loss, last = 100 * float(event.error_counts.sum()) / objects, event.number == settings.max_rounds
                report = TrialReport(event.number + 1, loss, event.error_counts.tolist(), last)
                yield report
            elif not report.final:
                yield report._replace(final=True)

    def run_trial(self, values: Mapping[str, float]) -> Iterator[TrialReport]:
        with RayExecutor(self.context.run.root, Reporter(quiet=True)) as executor:
            yield from self.iter_reports(values, executor)


def tune_thresholds(
    context: RunContext, executor: RayExecutor, labels: Labels, space: SearchSpace, starts: list[Settings], trials: int
) -> TuneResult:
    """`starts` are tried first; the first of them is what a winner must beat."""
    search_run, validation_run = _create_held_out_runs(context, executor, labels)
    study = _open_study(search_run, space)
    for start in starts:
        study.enqueue_trial(start.get_values(*space), skip_if_exists=True)

    rounds = context.settings.max_rounds + 1
    executor.plan_nodes(context.requirements)
    with executor.reporter.show_progress("Trials", trials) as update:

        def on_end(trial: FrozenTrial) -> None:
            executor.reporter.log_info(_format_trial(trial))
            update(len(get_finished_trials(study)))

        scratch = get_journal_file(context.run).parent
        run_search(study, space, search_run.run_trial, trials, rounds, scratch, on_end, executor.check_lock)

    ended = get_finished_trials(study)
    states = [trial.state for trial in ended]
    if TrialState.COMPLETE not in states:
        # A failure of every trial indicates a configuration error, so the next search must not resume this study.
        optuna.delete_study(study_name=study.study_name, storage=open_journal(context.run, writable=True))
        raise GramsldError(f"No trial finished. {ended[-1].user_attrs.get('failure', '')}")
    first = starts[0].get_values(*space)
    replaced, reason = _validate_winner(study.best_trial, first, validation_run, executor)
    values = study.best_trial.params if replaced else first
    best_file = context.run.root / "best.yaml"
    best_file.write(context.settings.model_copy(update=values).to_yaml().encode())
    counts = (states.count(state) for state in (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL))
    return TuneResult(str(best_file), values, replaced, reason, *counts)


def _create_held_out_runs(context: RunContext, executor: Executor, labels: Labels) -> tuple[_HeldOutRun, _HeldOutRun]:
    """Return one run for the search and one, with another fold held out, to validate the best trial."""
    settings = context.settings

    def split_labels(samples: list[Sample]) -> tuple[TrainingSet, list[set[str]]]:
        training_set = TrainingSet.from_labels(labels, samples, settings)
        training_set.build_thresholds(settings)
        folds = training_set.split_folds(_FOLDS, settings.seed)
        if len(folds) < _FOLDS or len(folds[-1]) < _MIN_HELD_OUT:
            needed = _FOLDS * _MIN_HELD_OUT
            raise GramsldError(f"A search needs {needed} labelled images that are not the only one of a class.")
        if len(labels.images) >= len(samples):
            raise GramsldError("Every image is labelled, so there is no pool for these thresholds to act on.")
        return training_set, folds

    context.reserve_cache(list(split_labels(context.samples)[0].examples))
    pool_embeddings = context.embed_pool(executor)
    training_set, folds = split_labels(pool_embeddings.samples)
    pool, clusters = sample_pool(pool_embeddings, labels, _MAX_POOL, settings)
    context.reserve_cache([*training_set.examples, *pool])
    first, second = (_HeldOutRun(context, training_set.hold_out(fold), pool, clusters) for fold in folds[:2])
    return first, second


def _open_study(run: _HeldOutRun, space: SearchSpace) -> optuna.Study:
    """The study's name is a digest of all that affects its scores, so only an identical search resumes it."""
    context, training_set = run.context, run.training_set
    examples = training_set.examples | training_set.validation_views
    boxes = [(sample, targets.to_lists()) for sample, targets in examples.items()]
    searched = {name: distribution_to_json(distribution) for name, distribution in space.items()}
    detector_key = context.build_detector_config(len(training_set.classes)).key
    key = compute_digest(boxes, run.pool, detector_key, context.settings.model_dump(exclude=_IRRELEVANT), searched)
    storage = open_journal(context.run, writable=True)
    study = optuna.create_study(storage=storage, study_name=f"search-{key[:8]}", load_if_exists=True)
    # With the same seed, a resumed search would draw its first trials again.
    seed = (context.settings.seed + len(study.trials)) % 2**32
    study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=6)
    study.set_user_attr("objective", "false negatives and false positives per 100 held-out objects")
    return study


def _validate_winner(
    winner: FrozenTrial, start: dict[str, float], validation_run: _HeldOutRun, executor: Executor
) -> tuple[bool, str]:
    """The best of many noisy scores is biased, so `winner` must also beat `start` on an independent fold."""
    if winner.params == start:
        return False, "No trial beat the starting values."
    executor.reporter.log_info(f"Checking trial {winner.number} against the starting values, on other held-out images.")
    *_, challenger = validation_run.iter_reports(winner.params, executor)
    *_, baseline = validation_run.iter_reports(start, executor)
    comparison = f"{challenger.loss:.1f} against {baseline.loss:.1f} errors per 100 objects"
    if is_significantly_higher(baseline.error_counts, challenger.error_counts):
        return True, f"Trial {winner.number} is better than the starting values beyond the noise: {comparison}."
    return False, f"Trial {winner.number} led, but on other images it is not better beyond the noise: {comparison}."


def _format_trial(trial: FrozenTrial) -> str:
    values = ", ".join(f"{name} {value:.3g}" for name, value in trial.params.items())
    if trial.state == TrialState.FAIL:
        return f"Trial {trial.number} ({values}) failed: {trial.user_attrs['failure']}"
    end = "pruned after" if trial.state == TrialState.PRUNED else "ended with"
    return f"Trial {trial.number} ({values}): {trial.value:.1f} errors per 100 objects, {end} round {trial.last_step}"
