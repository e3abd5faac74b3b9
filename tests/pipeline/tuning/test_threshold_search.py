"""The search on a real Ray Tune, and its dashboard on a real port."""

import json
import threading
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import optuna
import pytest
from optuna.trial import TrialState

import gramsld_ray
from gramsld_ray import GramsldError
from gramsld_ray.config.settings import PRESETS, Settings, load_settings
from gramsld_ray.data.storage import Location
from gramsld_ray.engine.search import TrialReport, run_search
from gramsld_ray.pipeline.tuning.dashboard import create_dashboard_server
from gramsld_ray.pipeline.tuning.journal import open_journal
from gramsld_ray.pipeline.tuning.search_space import build_distributions
from gramsld_ray.runs.directory import RunDirectory


def test_tune_replaces_bad_thresholds_and_reuses_training_steps(synthetic_dataset, run, monkeypatch):
    bad = load_settings(config=run / "settings.yaml").model_dump() | {
        "rho": 0.99,
        "rho_co": 0.99,
        "max_rounds": 0,
        "steps": 50,
        "refine": False,
    }
    space = {"rho": [0.3], "rho_co": [0.25]}
    # The second trial has the preset's values, and these suit so short a training.
    monkeypatch.setitem(PRESETS, "default", {"rho": 0.3, "rho_co": 0.25})
    before = len(list(run.glob("steps/training-*")))
    result = gramsld_ray.tune(
        synthetic_dataset.images, run, synthetic_dataset.labels, 2, space, settings=bad, quiet=True
    )
    assert result.replaced and result.values == {"rho": 0.3, "rho_co": 0.25}, result.reason
    assert load_settings(config=run / "best.yaml") == load_settings(overrides=bad | result.values)
    # One training for both trials, and one for the check on other images.
    assert len(list(run.glob("steps/training-*"))) == before + 2


def test_run_search_prunes_and_resumes_with_history(ray_started, tmp_path):
    def objective(values):
        if values["beta"] == 9:
            raise GramsldError("diverged")
        for number in (1, 2):
            yield TrialReport(number, values["beta"], [], final=number == 2)

    def resume_search(*betas, trials):
        study = optuna.create_study(
            storage=open_journal(RunDirectory.check(tmp_path), writable=True), study_name="s", load_if_exists=True
        )
        for beta in betas:
            study.enqueue_trial({"beta": beta})
        run_search(study, space, objective, trials, 2, Location.parse(tmp_path / "search"), lambda trial: None)
        return study

    RunDirectory.check(tmp_path).create()
    space = build_distributions({"beta": {"low": 0, "high": 9}}, [])
    # The third trial is left running, as after a kill.
    resume_search(2, 9, 3, trials=2).ask(space)
    study = resume_search(trials=3)
    assert [(trial.params["beta"], trial.state, trial.intermediate_values) for trial in study.trials] == [
        (2, TrialState.COMPLETE, {0: 2, 1: 2}),
        (9, TrialState.FAIL, {}),
        (3, TrialState.FAIL, {}),
        (3, TrialState.PRUNED, {0: 3}),
    ]


def test_create_dashboard_server_serves_live_study_to_loopback_hosts_only(tmp_path):
    run = RunDirectory.check(tmp_path)
    study = optuna.create_study(storage=open_journal(run, writable=True))
    with create_dashboard_server(run, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, browser = f"http://127.0.0.1:{server.server_port}/api/studies/0", build_opener(ProxyHandler({}))
        study.tell(study.ask(), 4.5)
        assert [trial["values"] for trial in json.load(browser.open(address))["trials"]] == [[4.5]]
        with pytest.raises(HTTPError, match="403"):
            browser.open(Request(address, headers={"Host": "elsewhere.invalid"}))
        server.shutdown()


def test_build_distributions_includes_starting_values():
    space = build_distributions({"alpha": [1], "rho": {"low": 0.1, "high": 0.2}}, [Settings(alpha=0.5, rho=0.9)])
    assert (space["alpha"].choices, space["rho"].low, space["rho"].high) == ((0.5, 1), 0.1, 0.9)


@pytest.mark.parametrize(
    "space",
    [{}, {"steps": [1]}, {"rho": 0.5}, {"rho": []}, {"rho": [2]}, {"rho": {"low": 0.5, "high": 0.1}}],
)
def test_tune_rejects_invalid_space_before_creating_run(synthetic_dataset, tmp_path, space):
    with pytest.raises(GramsldError, match=r"space|rho"):
        gramsld_ray.tune(synthetic_dataset.images, tmp_path / "run", synthetic_dataset.labels, space=space)
    assert not (tmp_path / "run").exists()
