"""Batch inference on Ray Data: an actor pool processes the samples in parts, and writes one Parquet file per part.

Only sample names pass through the driver. A part's file name is fixed, so repeating a part is idempotent.
"""

import json
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

from gramsld_ray.data.samples import Sample
from gramsld_ray.engine.autoscaling import create_liveness_check
from gramsld_ray.engine.compat import make_cancellable
from gramsld_ray.engine.executor import InferenceJob, write_part
from gramsld_ray.engine.resources import WorkerResources
from gramsld_ray.errors import GramsldError
from gramsld_ray.inference.tasks.base import InferenceTask, Row
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import Step, write_json
from gramsld_ray.runs.watchdog import run_watchdog

_CPU_BATCH_SIZE = 32
_GPU_BATCH_SIZE = 64
_CHECK_INTERVAL_S = 1.5
_MAX_CRASHES_PER_IMAGE = 3
_MAX_CRASHING_IMAGES = 4


class WorkerError(Exception):
    """An actor reported an error that a retry would not fix."""


def run_batch_inference(
    job: InferenceJob, resources: WorkerResources, reporter: Reporter, check_lock: Callable[[], None]
) -> None:
    """Write the missing parts of `job.step`. An error from `check_lock`, or the loss of all nodes, cancels the job."""
    import ray.data

    step, samples, check_liveness = job.step, job.samples, create_liveness_check(resources)
    written_parts = set(step.list_part_numbers())
    size = get_part_size(step, len(samples), resources)
    items: list[dict[str, Any]] = [
        {"part": number, "samples": json.dumps([(*s, s in job.cached) for s in samples[start : start + size]])}
        for number, start in enumerate(range(0, max(len(samples), 1), size))
        if number not in written_parts
    ]

    def check_health() -> None:
        check_lock()
        check_liveness()

    parts_by_node: Counter[str] = Counter()
    if items:
        ray.data.DataContext.get_current().enable_progress_bars = False
        # Attempts that an earlier command left unfinished do not count as crashes.
        (step.directory / "attempts").delete()
        actor_count = min(resources.workers, len(items))
        # Pending actors signal demand to the autoscaler, and start once their node is up.
        results = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
            _InferenceActor,
            fn_constructor_args=(job.task, step, resources),
            compute=ray.data.ActorPoolStrategy(size=actor_count, max_tasks_in_flight_per_actor=2),
            batch_size=1,
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
        )
        with (
            reporter.show_progress(job.title, len(samples)) as update,
            make_cancellable(results) as cancel,
            run_watchdog(check_health, _CHECK_INTERVAL_S, cancel),
        ):
            for count, result in enumerate(results.iter_batches(batch_size=None, prefetch_batches=0), 1):
                if failure := result["failure"][0]:
                    raise WorkerError(failure)
                parts_by_node[str(result["node"][0])] += 1
                update(min((len(written_parts) + count) * size, len(samples)))
    if not {item["part"] for item in items} <= set(step.list_part_numbers()):
        raise GramsldError(f"The workers do not share the directory {step.directory}; use shared storage.")
    (step.directory / "attempts").delete()
    step.finish(rows=len(samples), parts_by_node=parts_by_node)


def get_part_size(step: Step, image_count: int, resources: WorkerResources) -> int:
    """Return the images per part. The first call stores it, since `step` may be resumed on other hardware."""
    file = step.directory / "parts.json"
    if file.is_file():
        return int(json.loads(file.read())["images"])
    size = min(max(image_count // 2000, _CPU_BATCH_SIZE // 2), 1024)
    batches_per_worker = image_count // (_GPU_BATCH_SIZE * resources.workers)
    if resources.gpus and batches_per_worker >= 2 and not step.list_part_numbers():
        # A GPU finishes a small part faster than Ray can schedule it.
        size = _GPU_BATCH_SIZE * max(size // _GPU_BATCH_SIZE, min(batches_per_worker // 8, 4), 1)
    write_json(file, {"images": size})
    return size


class _InferenceActor:
    def __init__(self, task: InferenceTask, step: Step, resources: WorkerResources) -> None:
        from gramsld_ray.engine.threads import set_thread_count

        set_thread_count(resources.threads)
        self.batch_size = _GPU_BATCH_SIZE if resources.gpus else _CPU_BATCH_SIZE
        self.task, self.step = task, step

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        import ray

        failure = ""
        try:
            self._process_part(int(batch["part"][0]), json.loads(batch["samples"][0]))
        except (GramsldError, OSError) as error:
            failure = str(error) or type(error).__name__
        return {"failure": [failure], "node": [ray.get_runtime_context().get_node_id()]}

    def _process_part(self, number: int, entries: list[list[Any]]) -> None:
        """Process the part in batches or, after a crash, image by image to isolate the cause."""
        samples = [Sample.from_json(entry[:-1]) for entry in entries]
        cached = {sample for sample, entry in zip(samples, entries, strict=True) if entry[-1]}
        # Ray retries a dead actor's tasks without limit, so attempts are counted in storage.
        attempts = self.step.directory / f"attempts/{number}"
        crash_counts = Counter(entry.base_name.partition("-")[0] for entry in attempts.list_entries())
        (attempts / f"all-{uuid.uuid4().hex}").write(b"")
        rows: list[Row] = []
        if not crash_counts:
            for start in range(0, len(samples), self.batch_size):
                rows += self.task(samples[start : start + self.batch_size], cached)
        elif crash_counts["all"] > _MAX_CRASHES_PER_IMAGE * (_MAX_CRASHING_IMAGES + 1):
            raise GramsldError("workers crash repeatedly on different images; they may be out of memory")
        else:
            for index, sample in enumerate(samples):
                if crash_counts[str(index)] >= _MAX_CRASHES_PER_IMAGE:
                    rows.append({"error": f"it crashed its worker {_MAX_CRASHES_PER_IMAGE} times"})
                    continue
                marker = attempts / f"{index}-{uuid.uuid4().hex}"
                marker.write(b"")
                rows += self.task([sample], cached)
                marker.delete()
        write_part(self.step, number, self.task, samples, rows)
