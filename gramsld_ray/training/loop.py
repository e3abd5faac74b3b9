"""The optimisation loop of one training job, on one worker."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR

from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.errors import DivergenceError
from gramsld_ray.runs.directory import Step
from gramsld_ray.training.optimisers import build_optimisers

PROGRESS_INTERVAL_S = 1.0


class TrainingTask(Protocol):
    """A network, its data and its loss. It is sent to each worker, and loads its data there."""

    def build_network(self) -> nn.Module: ...

    def sample_batch(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        """Return `count` example indices: one step's global batch."""

    def compute_loss(self, network: Any, indices: list[int], rng: np.random.Generator) -> Tensor:
        """Return the mean loss over `indices`, one worker's shard of the batch."""


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    learning_rate: float
    seed: int


@dataclass(frozen=True, repr=False)
class TrainingJob:
    """A task and its schedule, and the step that stores the trained weights."""

    title: str
    step: Step
    task: TrainingTask
    schedule: Schedule

    @property
    def weights(self) -> Location:
        return self.step.directory / "weights.safetensors"


class RankAssignment(NamedTuple):
    training_job: TrainingJob
    ranks: range
    progress: Location
    failure: Location


class LossModule(nn.Module):
    """Wraps a task's loss in `forward`, which DistributedDataParallel requires to average gradients."""

    def __init__(self, task: TrainingTask) -> None:
        super().__init__()
        self.task, self.network = task, task.build_network()

    def forward(self, indices: list[int], rng: np.random.Generator) -> Tensor:
        return self.task.compute_loss(self.network, indices, rng)


def run_training_loop(objective: nn.Module, assignment: RankAssignment, rank: int) -> float:
    """Train `objective` and return the last loss. `rank` is this worker's index within `assignment.ranks`."""
    task, schedule = assignment.training_job.task, assignment.training_job.schedule
    optimisers, parameters = build_optimisers(objective, schedule.learning_rate), list(objective.parameters())
    # OneCycleLR divides by zero if its warm-up is exactly one step long.
    warm_up = max(0.1, 2 / (schedule.steps + 2))
    schedulers = [
        OneCycleLR(optimiser, [group["lr"] for group in optimiser.param_groups], schedule.steps + 2, pct_start=warm_up)
        for optimiser in optimisers
    ]
    # All workers draw the same global batch; each augments its shard with a separate stream.
    batch_rng, worker_rng = np.random.default_rng(schedule.seed), np.random.default_rng([schedule.seed, rank + 1])
    torch.manual_seed(schedule.seed + rank + 1)
    loss, reported_at = torch.zeros((), device=get_device()), 0.0
    for step in range(1, schedule.steps + 1):
        indices = task.sample_batch(batch_rng, schedule.batch_size)[rank :: len(assignment.ranks)]
        loss = objective(indices.tolist(), worker_rng)
        objective.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(parameters, 5.0).isfinite():
            raise DivergenceError(f"the loss was not a number in step {step}; lower learning_rate or alpha.")
        for optimiser, scheduler in zip(optimisers, schedulers, strict=True):
            optimiser.step()
            scheduler.step()
        if rank == 0 and (time.monotonic() - reported_at > PROGRESS_INTERVAL_S or step == schedule.steps):
            with suppress(OSError):
                assignment.progress.write(str(step).encode())
            reported_at = time.monotonic()
    return loss.item()
