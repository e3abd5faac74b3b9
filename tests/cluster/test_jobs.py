"""Ray jobs on a multi-node cluster, with injected faults.

They are in one module so that one test process runs them all, and starts one cluster.
"""

import ipaddress
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gramsld_ray import GramsldError
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.lock import acquire_run_lock

# With these thresholds an untrained detector produces pseudo-labels, so round 1 runs.
LOW_THRESHOLDS = {"delta_acc": 0.0, "delta_iou": 0.1, "rho": 0.001, "rho_co": 0.001}


def format_settings(synthetic_dataset, **overrides):
    return [argument for argument in synthetic_dataset.build_arguments("", **overrides) if argument.startswith("--set")]


def read_step_metadata(run, kind):
    steps = (entry.base_name for entry in (run / "steps").list_entries() if entry.base_name.startswith(kind))
    return [json.loads((run / f"steps/{step}/done.json").read()) for step in steps]


def assert_labels_complete(synthetic_dataset, labels, excluded_names=()):
    names = [image["file_name"] for image in json.loads(labels.read())["images"]]
    assert names == sorted(path.name for path in synthetic_dataset.images.iterdir() if path.name not in excluded_names)
    written_images = read_dataset(labels).images
    for name, human_image in read_dataset(synthetic_dataset.labels).images.items():
        assert (written_images[name].status, written_images[name].boxes.to_lists()) == (
            "human",
            human_image.boxes.to_lists(),
        )


def schedule_faults(directory, *faults):
    for fault in faults:
        (directory / fault).touch()


def get_fault_node(directory, fault):
    """The id of the node on which `fault` triggered, or False."""
    file = directory / f"{fault}.triggered"
    return file.exists() and file.read_text()


def query_processes(ray_cluster, query):
    results = []
    for process in ray_cluster.list_processes():
        with suppress(psutil.NoSuchProcess):
            results += query(process)
    return results


def test_label_job_scales_up_cluster_and_resumes_on_s3_after_driver_kill(
    ray_cluster, store, synthetic_dataset, minimal_settings, tmp_path
):
    for file in (*synthetic_dataset.images.iterdir(), synthetic_dataset.labels):
        Location.parse(store.format_uri(file.relative_to(synthetic_dataset.root))).write(file.read_bytes())
    run = Location.parse(store.format_uri("runs/dataset"))
    arguments = ["s3://bucket/train", "--run", "s3://bucket/runs/dataset", "--labels", "s3://bucket/human.json"]
    arguments += format_settings(synthetic_dataset, **minimal_settings | {"views": 0}, max_rounds=0, train_workers=2)
    schedule_faults(tmp_path, "scoring.hold")
    first = ray_cluster.submit("label", *arguments, faults=tmp_path)
    first.wait_until(lambda: get_fault_node(tmp_path, "scoring.hold"))
    assert "Waiting for the cluster to grow" in first.log

    listen_addresses = query_processes(
        ray_cluster, lambda process: [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
    )
    assert listen_addresses and all(
        ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listen_addresses
    )
    with pytest.raises(GramsldError, match="Another command"), acquire_run_lock(run, Reporter(quiet=True)):
        pass
    (driver,) = query_processes(
        ray_cluster, lambda process: [process] if "jobs/run_label.py" in process.cmdline() else []
    )
    assert os.path.samestat(Path(f"/proc/{driver.pid}/cwd").stat(), Path(driver.cwd()).stat())
    driver.kill()
    assert not first.wait_for_success()
    (trained_weights,) = (
        entry for entry in (run / "steps").list_entries(True) if entry.base_name == "weights.safetensors"
    )

    second = ray_cluster.submit("label", *arguments)
    assert second.wait_for_success(), second.log
    assert_labels_complete(synthetic_dataset, run / "labels.json")
    assert run.filesystem.get_file_info(trained_weights.path).mtime == trained_weights.mtime
    assert [len({worker["node"] for worker in step["workers"]}) for step in read_step_metadata(run, "training")] == [2]
    assert re.search(r"^Round 0: 0 of 32 images admitted[\w, %]+$", second.log, re.MULTILINE)


def test_select_with_address_uploads_code_and_logs_no_password(ray_cluster, store, synthetic_dataset, minimal_settings):
    for file in sorted(synthetic_dataset.images.iterdir())[:20]:
        Location.parse(store.format_uri(f"few/{file.name}")).write(file.read_bytes())
    run = store.format_uri("runs/few")
    command = ["select", store.format_uri("few"), "--run", run, "--budget=3", f"--address={ray_cluster.address}"]
    command += ["--set=selection=paper", "--set=gpus=0", f"--set=backbone={minimal_settings['backbone']}"]
    process = subprocess.run(
        [sys.executable, "-m", "gramsld_ray", *command], env=ray_cluster.environment, capture_output=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    directory = Location.parse(run)
    assert len((directory / "to_label.txt").read().splitlines()) == 3
    files = [entry.path for entry in directory.list_entries(True) if entry.is_file and entry.extension != "safetensors"]
    written = [Location(directory.filesystem, path).read() for path in files]
    logs = [file.read_bytes() for file in Path(ray_cluster.logs).rglob("*") if file.is_file()]
    assert not any(store.secret.encode() in text for text in (process.stdout, process.stderr, *written, *logs))


def test_job_fails_at_start_on_impossible_request(ray_cluster, synthetic_dataset, minimal_settings):
    arguments = ["select", synthetic_dataset.images, f"--set=backbone={minimal_settings['backbone']}"]
    # Submitted together, since each mostly waits for Ray.
    jobs = {
        "cannot see the directory": ray_cluster.submit(*arguments, "--run=fsspec+memory://drivers-own", "--set=gpus=1"),
        "gpus=3 can never": ray_cluster.submit(*arguments, "--run=s3://bucket/runs/none", "--set=gpus=3"),
        "In a Ray job, relative-run is in": ray_cluster.submit(*arguments, "--run=relative-run"),
    }
    for expected_message, job in jobs.items():
        assert not job.wait_for_success()
        assert expected_message in job.log and "Traceback" not in job.log, job.log


def test_label_job_survives_worker_kills_node_loss_crashing_image_and_full_disk(
    ray_cluster, synthetic_dataset, minimal_settings, tmp_path_factory
):
    faults, run = tmp_path_factory.mktemp("faults"), tmp_path_factory.mktemp("run")
    crashing_name = max(synthetic_dataset.images.iterdir()).name
    arguments = [synthetic_dataset.images, "--run", run, "--labels", synthetic_dataset.labels]
    arguments += format_settings(
        synthetic_dataset, **minimal_settings | {"views": 0}, **LOW_THRESHOLDS, train_workers="null"
    )
    schedule_faults(
        faults, f"crash-{crashing_name}", "training.kill", "scoring.kill", "retraining.hold", "predicting.fill"
    )
    first = ray_cluster.submit("label", *arguments, faults=faults)
    first.wait_until(lambda: get_fault_node(faults, "retraining.hold"))
    ray_cluster.send_command("allow 1")
    ray_cluster.send_command(f"kill {get_fault_node(faults, 'retraining.hold')}")
    assert not first.wait_for_success()
    assert all(get_fault_node(faults, fault) for fault in ("training.kill", "scoring.kill", "predicting.fill")), (
        first.log
    )
    assert "File too large" in first.log and "Traceback" not in first.log
    assert not (run / "labels.json").exists()
    assert sorted(len(step["workers"]) for step in read_step_metadata(Location.parse(run), "training")) == [1, 2]

    # A second node is added, and one node is killed without replacement during the final inference pass.
    ray_cluster.send_command("add")
    schedule_faults(faults, "predicting.hold")
    second = ray_cluster.submit("label", *arguments, faults=faults)
    second.wait_until(lambda: get_fault_node(faults, "predicting.hold"))
    ray_cluster.send_command(f"kill {get_fault_node(faults, 'predicting.hold')}")
    assert second.wait_for_success(), second.log
    assert_labels_complete(synthetic_dataset, Location.parse(run / "labels.json"), [crashing_name])
    (prediction_step,) = read_step_metadata(Location.parse(run), "predictions")
    assert prediction_step["parts_by_node"].keys() - {get_fault_node(faults, "predicting.hold")}
    assert (run / "unreadable.txt").read_text() == f"{crashing_name}\tit crashed its worker 3 times\n"
