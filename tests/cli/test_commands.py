"""The `gramsld` command, in a subprocess that starts an embedded Ray."""

import ipaddress
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from typer.testing import CliRunner

from gramsld_ray import cli
from gramsld_ray.cli.output import format_command_line
from gramsld_ray.config.families import FAMILIES

GRAMSLD = [sys.executable, "-m", "gramsld_ray"]


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def list_listen_addresses(processes):
    addresses = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            addresses += [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    return addresses


def assert_all_exit(processes):
    deadline = time.monotonic() + 90
    for process in processes:
        # In a container, an orphan may never be reaped.
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process
                time.sleep(0.1)


def test_label_resumes_to_identical_labels_after_sigint_and_sigkill(synthetic_dataset, finished_run, tmp_path):
    def find_first_step(kind):
        return min(finished_run.glob(f"steps/{kind}-*/done.json"), key=lambda file: file.stat().st_mtime_ns).parent.name

    # Round 0 and the predictions run again. Round 1 is reused only if round 0 gives the same pseudo-labels.
    training_step, scoring_step = find_first_step("training"), find_first_step("verdicts")
    ignored = shutil.ignore_patterns(training_step, scoring_step, "predictions-*", "labels.json", "model")
    shutil.copytree(finished_run, tmp_path, ignore=ignored, dirs_exist_ok=True)
    command = [*GRAMSLD, *synthetic_dataset.build_arguments(tmp_path)]
    first = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: list(tmp_path.glob("steps/training-*/fit-*/progress-0")), first)
    children = first.children(recursive=True)
    addresses = list_listen_addresses([first, *children])
    first.send_signal(signal.SIGINT)
    assert "same command resumes" in first.communicate(timeout=60)[1]
    assert first.returncode == 130
    assert addresses and all(map(is_loopback, addresses))
    assert_all_exit(children)

    second = psutil.Popen(command)
    wait_until(lambda: list(tmp_path.glob(f"steps/{scoring_step}/part-*")), second)
    # Ray's two idle agents take a minute to exit after the driver is killed.
    children = [child for child in second.children(recursive=True) if "Agent" not in "".join(child.cmdline())]
    second.kill()
    assert_all_exit(children)
    assert not (tmp_path / "labels.json").exists()

    training_marker = tmp_path / "steps" / training_step / "done.json"
    trained_mtime = training_marker.stat().st_mtime_ns
    last = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (tmp_path / "labels.json").read_bytes() == (finished_run / "labels.json").read_bytes()
    assert training_marker.stat().st_mtime_ns == trained_mtime
    assert len(list(tmp_path.glob("steps/training-*"))) == 2
    assert all(line.startswith(("Round ", "Drawing")) or ": running for " in line for line in last.stderr.splitlines())
    assert re.search(r"Round 1: \d+ of 32 images admitted, \d+ boxes agreed, agreement \d+%", last.stderr)
    assert "gramsld predict" in last.stdout


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_label_completes_on_one_core_and_connects_only_to_loopback(synthetic_dataset, run, tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    one_core = ["taskset", "-c", str(psutil.Process().cpu_affinity()[0])]
    subprocess.run(
        [*one_core, *strace, *GRAMSLD, *synthetic_dataset.build_arguments(run, steps=3, max_rounds=0, refine=False)],
        check=True,
        timeout=300,
    )
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text(errors="replace"))
    assert addresses and all(map(is_loopback, addresses))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("select missing --run run", " of images at"),
        ("select train --run run --budget many", "budget must be"),
        ("select train --run run --budget 49", "more than the 48"),
        ("select train --run train.json", "is a file"),
        ("select train --run run --set bta=1", "did you mean beta"),
        ("select train --run run --set beta", "key=value"),
        ("select train --run run --preset best", "no preset 'best'"),
        ("select train --run run --set backbone=./missing", "has no model.safetensors"),
        ("select train --run run --set backbone=resnet18.a1_in1k", "not a plain vision transformer"),
        ("label train --run run --labels human.json missing.json", "missing.json"),
        ("label train --run run --labels run/labels.json", "cannot hold your labels"),
        ("label train --run run --labels human.json --set rho=2", "setting rho is"),
        ("label train --run run --labels human.json --detector yolo", "no detector 'yolo'"),
        ("label train --run run --labels human.json --set cooccurrence_matrix={cat:{}}", "'cat'"),
        ("predict run test --out predictions.json", "no model"),
        ("predict run test --out run/labels.json", "would replace"),
        ("predict run test --out human.json", "not written by `predict`"),
        (
            "label train --run run --labels human.json --set refiner_backbone=vit_small_patch14_dinov2.lvd142m",
            "convol",
        ),
        ("benchmark . --budget 100%", "leaves no image"),
        ("evaluate human.json missing.json", "missing.json"),
        ("benchmark test", " of images at"),
    ],
)
def test_main_reports_invalid_input_in_one_line_before_starting_ray(
    synthetic_dataset, weights, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(synthetic_dataset.copy(tmp_path / "dataset").root)
    monkeypatch.setattr(sys, "argv", ["gramsld", *arguments.split()])
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    assert (
        exit_info.value.code.startswith("Error: ")
        and message in exit_info.value.code
        and "\n" not in exit_info.value.code
    )
    assert not (tmp_path / "dataset/run/ray.log").exists()


def test_label_refuses_run_directory_with_foreign_files(synthetic_dataset, tmp_path):
    (tmp_path / "labels.json").write_text("mine")
    result = CliRunner().invoke(cli.app, synthetic_dataset.build_arguments(tmp_path))
    assert "would replace its labels.json" in str(result.exception)
    assert [path.name for path in tmp_path.iterdir()] == ["labels.json"]


def test_help_lists_detectors_without_importing_torch_ray_or_numpy():
    process = subprocess.run([sys.executable, "-X", "importtime", *GRAMSLD[1:], "label", "--help"], capture_output=True)
    assert all(name.encode() in process.stdout for name in FAMILIES)
    assert not re.search(rb"\| +(torch|ray|numpy)\n", process.stderr)


def test_evaluate_prints_class_names_verbatim(synthetic_dataset, tmp_path):
    file = tmp_path / "odd.json"
    name = re.search(r'"name": "([^"]+)"', synthetic_dataset.labels.read_text())[1]
    file.write_text(synthetic_dataset.labels.read_text().replace(name, "[/red] :smile:"))
    assert re.search(
        r"\[/red\] :smile: +\d+ +100.0", CliRunner().invoke(cli.app, ["evaluate", *[str(file)] * 2]).stdout
    )


def test_format_command_line_redacts_passwords():
    arguments = ["gramsld", "s3://me:secret@bucket/a b", "--config=s3://me:secret@bucket/best.yaml?region=eu-west-1"]
    assert (
        format_command_line(arguments) == "gramsld 's3://bucket/a b' '--config=s3://bucket/best.yaml?region=eu-west-1'"
    )
