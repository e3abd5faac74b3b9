"""An `Executor` that computes in this process, on one thread.

For accuracy measurements only: it avoids Ray's fixed costs, and lets many small runs share one GPU.
"""

from collections.abc import Sequence

import torch

from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.engine.executor import InferenceJob, Requirements, write_part
from gramsld_ray.engine.threads import set_thread_count
from gramsld_ray.inference.model import save_weights
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.training.loop import LossModule, RankAssignment, TrainingJob, run_training_loop

_BATCH_SIZE = 64


class InProcessExecutor:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        set_thread_count(1)

    def run_inference(self, job: InferenceJob, requirements: Requirements) -> None:
        if not job.step.is_done:
            batches = (job.samples[start : start + _BATCH_SIZE] for start in range(0, len(job.samples), _BATCH_SIZE))
            rows = [row for batch in batches for row in job.task(list(batch), job.cached)]
            write_part(job.step, 0, job.task, job.samples, rows)
            job.step.finish(rows=len(rows))

    def run_training(self, jobs: Sequence[TrainingJob], requirements: Requirements) -> None:
        job, directory = jobs[0], jobs[0].step.directory
        if not job.step.is_done:
            torch.manual_seed(job.schedule.seed)
            loss_module = LossModule(job.task).to(get_device())
            run_training_loop(
                loss_module, RankAssignment(job, range(1), directory / "progress", directory / "failure"), 0
            )
            save_weights(loss_module.network, job.weights)
            job.step.finish()

    def check_training(self, batch_size: int, requirements: Requirements) -> None:
        """Accept any `requirements`: one process computes the whole batch."""
