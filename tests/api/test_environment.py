"""Commands refuse an unsupported platform, and output paths that a Ray job would lose."""

import platform
import sys

import pytest

import gramsld_ray
from gramsld_ray import GramsldError
from gramsld_ray.cli import main
from gramsld_ray.data.storage import resolve_output_location

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


@pytest.mark.parametrize(("system", "architecture"), [("Windows", "AMD64"), ("Darwin", "x86_64")])
def test_check_platform_refuses_in_python_and_command(monkeypatch, system, architecture):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: architecture)
    monkeypatch.delitem(vars(gramsld_ray), "review", raising=False)  # The check runs on first access.
    monkeypatch.setattr(sys, "argv", ["gramsld", "review", "run"])
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    expected = f"gramsld runs on Linux .* not on {system} {architecture}.$"
    with pytest.raises(GramsldError, match=expected):
        gramsld_ray.review("run")
    with pytest.raises(SystemExit, match=f"^Error: {expected}"):
        main()


COMMANDS = {
    "select": lambda synthetic_dataset, run: gramsld_ray.select(synthetic_dataset.images, "relative"),
    "label": lambda synthetic_dataset, run: gramsld_ray.label(
        synthetic_dataset.images, "relative", synthetic_dataset.labels
    ),
    "tune": lambda synthetic_dataset, run: gramsld_ray.tune(
        synthetic_dataset.images, "relative", synthetic_dataset.labels
    ),
    "review": lambda synthetic_dataset, run: gramsld_ray.review("relative"),
    "benchmark": lambda synthetic_dataset, run: gramsld_ray.benchmark(synthetic_dataset.root, "relative"),
    "demo": lambda synthetic_dataset, run: gramsld_ray.demo("relative"),
    "predict out": lambda synthetic_dataset, run: gramsld_ray.predict(run, synthetic_dataset.images, "relative.json"),
    "predict draw": lambda synthetic_dataset, run: gramsld_ray.predict(
        run, synthetic_dataset.images, f"{run}.json", draw="relative"
    ),
    "convert": lambda synthetic_dataset, run: gramsld_ray.convert(
        synthetic_dataset.labels, synthetic_dataset.images, "yolo", "relative"
    ),
    "export": lambda synthetic_dataset, run: gramsld_ray.export(run, "yolo", "relative"),
    "rescore": lambda synthetic_dataset, run: gramsld_ray.rescore(
        synthetic_dataset.labels, synthetic_dataset.labels, "relative.json"
    ),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_refuses_relative_output_in_ray_job(command, synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(JOB_VARIABLE, "{}")
    with pytest.raises(GramsldError, match=r"In a Ray job, relative(\.json)? is in the job's temporary"):
        COMMANDS[command](synthetic_dataset, tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_resolve_output_location_refuses_only_job_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_output_location("run").path == str(tmp_path / "run")
    monkeypatch.setenv(JOB_VARIABLE, "{}")
    for path in (tmp_path / "run", (tmp_path / "run").as_uri(), "~/run"):
        assert resolve_output_location(path).name == "run"
    with pytest.raises(GramsldError, match="would be lost"):
        resolve_output_location(tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0a1b/run")
