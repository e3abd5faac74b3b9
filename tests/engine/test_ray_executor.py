"""Cancellation on a real Ray, from a thread other than the main one."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gramsld_ray import GramsldError
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.engine.executor import InferenceJob, Requirements
from gramsld_ray.engine.ray_executor import RayExecutor
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import Step
from gramsld_ray.training.loop import Schedule, TrainingJob


@pytest.mark.parametrize("kind", ["inference", "training"])
def test_ray_executor_cancels_blocked_job_when_lock_is_lost(ray_started, tmp_path, kind):
    import ray

    started_file = str(tmp_path / "started")

    class BlockingTask:
        columns = {}  # noqa: RUF012

        def __call__(self, *_):
            Path(started_file).touch()
            time.sleep(600)

        sample_batch = __call__

        def build_network(self):
            return torch.nn.Linear(1, 1)

    class LockLosingExecutor(RayExecutor):
        def check_lock(self):
            if Path(started_file).exists():
                raise GramsldError("The lease was lost.")

    directory = Location.parse(tmp_path)
    step, threads = Step(directory / "step"), ThreadPoolExecutor(1)
    with LockLosingExecutor(directory, Reporter(quiet=True), redirect=False) as executor:
        if kind == "inference":
            run, job = executor.run_inference, InferenceJob("Job", step, BlockingTask(), [Sample("a.jpg", "")])
        else:
            run, job = executor.run_training, [TrainingJob("Job", step, BlockingTask(), Schedule(5, 2, 0.1, 0))]
        with pytest.raises(GramsldError, match="lease was lost"):
            threads.submit(run, job, Requirements(train_workers=1)).result(timeout=180)
    assert not step.is_done
    # A task that needs every CPU is scheduled only if the job's workers were released.
    assert ray.get(ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: True).remote(), timeout=60)
