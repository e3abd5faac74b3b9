"""Training on Ray Train: data-parallel within a job, and concurrent across independent jobs."""

import signal
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gramsld_ray.engine.resources import WorkerResources
from gramsld_ray.engine.train_worker import run_worker
from gramsld_ray.errors import DivergenceError
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.watchdog import run_watchdog
from gramsld_ray.training.loop import PROGRESS_INTERVAL_S, RankAssignment, TrainingJob


def assign_ranks(jobs: Sequence[TrainingJob], workers: int, single_group: bool) -> list[tuple[TrainingJob, range]]:
    """Assign the unfinished `jobs` round-robin to two groups of ranks, or to one with `single_group`.

    For a small network, gradient exchange costs more than a second worker saves. The group size does not depend on
    which jobs are finished, so a resumed run reproduces the weights of an uninterrupted one.
    """
    group_count = 1 if single_group else min(2, len(jobs), workers)
    size, unfinished = workers // group_count, (job for job in jobs if not job.step.is_done)
    return [
        (job, range(index % group_count * size, workers)[: min(size, job.schedule.batch_size)])
        for index, job in enumerate(unfinished)
    ]


def run_training_attempt(
    jobs: Sequence[TrainingJob],
    resources: WorkerResources,
    single_group: bool,
    reporter: Reporter,
    check_lock: Callable[[], None],
) -> None:
    """Train the unfinished `jobs` once. Only the divergence of `jobs[0]` raises; an error from `check_lock` cancels."""
    import ray.train
    from ray.train.torch import TorchTrainer

    from gramsld_ray.engine.rendezvous import PrivateTorchConfig

    # Train resumes a run whose name it has seen before.
    scratch = jobs[0].step.directory / f"fit-{uuid.uuid4().hex}"
    cancel_file = scratch / "cancelled"
    assignments = [
        RankAssignment(job, ranks, scratch / f"progress-{index}", scratch / f"failure-{index}")
        for index, (job, ranks) in enumerate(assign_ranks(jobs, resources.workers, single_group))
    ]
    no_retries: dict[str, Any] = {"controller_failure_limit": 0, "max_preemption_failures": 0}
    trainer = TorchTrainer(
        run_worker,
        train_loop_config={"assignments": assignments, "threads": resources.threads, "cancel_file": cancel_file},
        torch_config=PrivateTorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=max(assignment.ranks.stop for assignment in assignments),
            use_gpu=bool(resources.gpus),
            resources_per_worker={"CPU": resources.cpus},
        ),
        run_config=ray.train.RunConfig(
            name=scratch.name,
            storage_path=scratch.parent.path,
            storage_filesystem=scratch.filesystem,
            failure_config=ray.train.FailureConfig(**no_retries),
        ),
    )

    def poll_progress() -> None:
        """`fit()` blocks and reports to another process, so progress is read from files."""
        check_lock()
        update(sum(int(assignment.progress.read()) for assignment in assignments if assignment.progress.is_file()))

    step_count = sum(assignment.training_job.schedule.steps for assignment in assignments)
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        with (
            reporter.show_progress(jobs[0].title, step_count) as update,
            run_watchdog(poll_progress, PROGRESS_INTERVAL_S, lambda: cancel_file.write(b"")),
        ):
            trainer.fit()
        if not jobs[0].step.is_done:
            raise DivergenceError(f"{jobs[0].title} stopped: {assignments[0].failure.read().decode()}")
    except SystemExit:
        # Train's SIGINT handler exits with status 0, and stays installed after `fit()`.
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, sigint_handler)
        with suppress(OSError):
            scratch.delete()
