"""Trials on Ray Tune: Optuna proposes and records them, and ASHA ends the weak ones between rounds."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from gramsld_ray.data.storage import Location
from gramsld_ray.engine.compat import override_environment
from gramsld_ray.errors import GramsldError

# SIGINT must raise KeyboardInterrupt, and the Optuna study replaces Tune's log files.
_ENVIRONMENT = {"TUNE_DISABLE_SIGINT_HANDLER": "1", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
# A trial only waits for Data and Train, and a CPU that it held would starve them. Tune refuses an empty request.
_TRIAL_RESOURCES = {"cpu": 0.0, "memory": 2.0**20}


class TrialReport(NamedTuple):
    """A trial's result after a round. The field names are Tune's result keys."""

    round: int
    """Rounds finished, from 1."""
    loss: float
    error_counts: list[int]
    """Per held-out image."""
    final: bool


SearchSpace = dict[str, BaseDistribution]
Objective = Callable[[Mapping[str, float]], Iterator[TrialReport]]


def get_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return the trials that completed, were pruned or raised an error, but not the interrupted ones."""
    ended = (TrialState.COMPLETE, TrialState.PRUNED)
    return [trial for trial in study.trials if trial.state in ended or "failure" in trial.user_attrs]


def run_search(
    study: optuna.Study,
    space: SearchSpace,
    objective: Objective,
    trials: int,
    rounds: int,
    scratch: Location,
    on_end: Callable[[FrozenTrial], None],
    check_lock: Callable[[], None] = lambda: None,
) -> None:
    """Run trials sequentially until `study` has `trials` finished ones. An error from `check_lock` ends the search."""
    for trial in study.get_trials(states=(TrialState.RUNNING,)):
        study.tell(trial.number, state=TrialState.FAIL)
        study.enqueue_trial(trial.params)
    earlier = get_finished_trials(study)
    if len(earlier) >= trials:
        return
    name = f"tune-{uuid.uuid4().hex}"
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(_run_trial, objective=objective), _TRIAL_RESOURCES),
        tune_config=tune.TuneConfig(
            search_alg=_StudySearcher(study, space, on_end),
            scheduler=_create_scheduler(rounds, earlier),
            num_samples=trials - len(earlier),
            max_concurrent_trials=1,
        ),
        run_config=tune.RunConfig(
            name=name,
            storage_path=scratch.path,
            storage_filesystem=scratch.filesystem,
            # A trial that lost its node restarts, and reuses its finished steps.
            failure_config=tune.FailureConfig(max_failures=2),
            callbacks=[_LockCallback(check_lock)],
            verbose=0,
        ),
    )
    try:
        with override_environment(_ENVIRONMENT):
            tuner.fit()
    finally:
        with suppress(OSError):
            (scratch / name).delete()


def _create_scheduler(rounds: int, earlier: list[FrozenTrial]) -> ASHAScheduler:
    """ASHA does not persist its state, so a resumed search replays the `earlier` trials."""
    scheduler = ASHAScheduler("round", "loss", "min", max_t=rounds + 1, reduction_factor=2)
    for trial in earlier:
        proxy: Any = SimpleNamespace(trial_id=trial.number)
        scheduler.on_trial_add(proxy, proxy)
        for number, loss in sorted(trial.intermediate_values.items()):
            scheduler.on_trial_result(proxy, proxy, {"round": number + 1, "loss": loss})
    return scheduler


def _run_trial(config: dict[str, float], objective: Objective) -> None:
    try:
        for report in objective(config):
            tune.report(report._asdict())
    except GramsldError as error:
        tune.report({"failure": str(error), "round": 0, "loss": float("inf")})


class _LockCallback(tune.Callback):
    def __init__(self, check_lock: Callable[[], None]) -> None:
        self._check_lock = check_lock

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._check_lock()

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _StudySearcher(tune.search.Searcher):
    """Ray's `OptunaSearch` records a stopped trial as complete, and numbers its results by iteration."""

    def __init__(self, study: optuna.Study, space: SearchSpace, on_end: Callable[[FrozenTrial], None]) -> None:
        super().__init__(metric="loss", mode="min")
        self._study, self._space, self._on_end = study, space, on_end
        self._trials: dict[str, optuna.Trial] = {}

    def suggest(self, trial_id: str) -> dict[str, Any]:
        self._trials[trial_id] = self._study.ask(self._space)
        return self._trials[trial_id].params

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        trial = self._trials[trial_id]
        if "failure" not in result and result["round"] - 1 not in self._study.trials[trial.number].intermediate_values:
            trial.report(result["loss"], result["round"] - 1)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        trial = self._trials[trial_id]
        if error or not result or "failure" in result:
            trial.set_user_attr("failure", (result or {}).get("failure", "Its process failed."))
            self._on_end(self._study.tell(trial, state=TrialState.FAIL))
            return
        # Tune does not pass on the result at which it stops a trial.
        self.on_trial_result(trial_id, result)
        value, state = (result["loss"], None) if result["final"] else (None, TrialState.PRUNED)
        self._on_end(self._study.tell(trial, value, state))

    def save(self, checkpoint_path: str) -> None:
        """The study is stored as it changes."""

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for `Tuner.restore`, which is never called."""
        return {}
