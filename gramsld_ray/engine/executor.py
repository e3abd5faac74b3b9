"""The interface through which the pipeline runs batch inference and training. Importing it loads no Ray."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.inference.tasks.base import InferenceTask, Row
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import Step, write_table

if TYPE_CHECKING:
    from gramsld_ray.training.loop import TrainingJob


@dataclass(frozen=True)
class Requirements:
    """What a job needs from the cluster. A count of None follows the cluster's size."""

    inputs: Sequence[Location] = ()
    """Files that every worker must be able to read."""
    gpus: int | None = None
    pool_workers: int | None = None
    train_workers: int | None = None


@dataclass(frozen=True)
class InferenceJob:
    """`task` applied to `samples`, with one output row per sample in `step`."""

    title: str
    step: Step
    task: InferenceTask
    samples: Sequence[Sample]
    cached: Container[Sample] = ()
    """The samples that have a slot in the feature cache."""


class Executor(Protocol):
    reporter: Reporter

    def run_inference(self, job: InferenceJob, requirements: Requirements) -> None:
        """Write the missing parts of `job.step` and finish it."""

    def run_training(self, jobs: Sequence["TrainingJob"], requirements: Requirements) -> None:
        """Write the weights of `jobs[0]` unless they exist, or raise `DivergenceError`.

        The other jobs are independent of it, and may be trained concurrently or left for a later call.
        """

    def check_training(self, batch_size: int, requirements: Requirements) -> None:
        """Raise `GramsldError` if `requirements` can never be met for a training job of `batch_size`."""


def write_part(step: Step, number: int, task: InferenceTask, samples: Sequence[Sample], rows: list[Row]) -> None:
    """Store the `rows` that `task` returned for `samples` as part `number` of `step`."""
    schema = pa.schema({"name": pa.string(), "error": pa.string(), **task.columns})
    rows = [{"name": sample.name, **row} for sample, row in zip(samples, rows, strict=True)]
    write_table(step.get_part_file(number), pa.Table.from_pylist(rows, schema))
