"""Worker counts and sizes. Ray waits indefinitely for infeasible resources, so every request is planned here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gramsld_ray.errors import GramsldError

Node = Mapping[str, float]
"""A node's Ray resources."""

_WORKER_BYTES = 1.5 * 2**30
_MAX_TRAIN_THREADS = 4
_GPU_THREADS = 8
_MIN_IMAGES_PER_GPU_WORKER = 256
# Ray knows a GPU's name, but not its memory. These have 40 GB or more.
_LARGE_GPUS = tuple(f"accelerator_type:{name}" for name in ("A100", "A40", "B200", "H100", "H20", "L40"))


@dataclass(frozen=True)
class WorkerResources:
    workers: int
    cpus: float
    """Reserved by each worker."""
    gpus: float
    threads: int


def count_gpus(nodes: Sequence[Node]) -> int:
    return sum(int(node.get("GPU", 0)) for node in nodes)


def limit_gpus(nodes: Sequence[Node], max_count: int | None) -> list[Node]:
    """Return `nodes` with at most `max_count` GPUs in total."""
    remaining, limited = count_gpus(nodes) if max_count is None else max_count, list[Node]()
    for node in nodes:
        limited.append({**node, "GPU": min(node.get("GPU", 0), remaining)})
        remaining -= int(limited[-1]["GPU"])
    return limited


def plan_inference_workers(nodes: Sequence[Node], requested_workers: int | None, image_count: int) -> WorkerResources:
    """Plan several workers per GPU or, without GPUs, one per core: processes scale better than threads."""
    if count_gpus(nodes):
        return _plan_fractional_gpu_workers([node for node in nodes if node.get("GPU")], requested_workers, image_count)
    cores = _list_core_counts(nodes)
    workers = requested_workers or min(sum(cores), _count_workers_by_memory(nodes))
    return _plan_cpu_workers(cores, workers, "pool_workers")


def plan_training_workers(nodes: Sequence[Node], requested_workers: int | None, batch_size: int) -> WorkerResources:
    """Plan one worker per GPU or, without GPUs, per core, with at least two images of a batch per worker."""
    if requested_workers and requested_workers > batch_size:
        raise GramsldError(f"train_workers={requested_workers} is more than the batch_size of {batch_size}.")
    max_count = batch_size // 2
    if gpus := count_gpus(nodes):
        if requested_workers and requested_workers > gpus:
            raise GramsldError(f"train_workers={requested_workers} can never be met: the cluster has {gpus} GPUs.")
        workers, cpus = requested_workers or min(gpus, max_count), _count_cores_per_gpu(nodes)
        return WorkerResources(workers, min(cpus, 1), 1, max(1, min(cpus, _GPU_THREADS)))
    cores = [min(count, _MAX_TRAIN_THREADS * (requested_workers or max_count)) for count in _list_core_counts(nodes)]
    workers = requested_workers or min(sum(cores), _count_workers_by_memory(nodes), max_count)
    return _plan_cpu_workers(cores, workers, "train_workers")


def _count_workers_by_memory(nodes: Sequence[Node]) -> int:
    return sum(max(1, int(node.get("memory", 0) // _WORKER_BYTES)) for node in nodes if node.get("CPU"))


def _list_core_counts(nodes: Sequence[Node]) -> list[int]:
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not cores:
        raise GramsldError("The Ray cluster has no CPUs.")
    return cores


def _plan_cpu_workers(cores: list[int], workers: int, setting: str) -> WorkerResources:
    """Maximise the threads per worker such that `workers` fit on nodes with `cores`, at most two per core."""
    for threads in range(max(cores), 0, -1):
        if sum(count // threads for count in cores) >= workers:
            return WorkerResources(workers, threads, 0, threads)
    if workers > 2 * sum(cores):
        raise GramsldError(f"{setting}={workers} can never be met: the cluster has {sum(cores)} CPUs.")
    return WorkerResources(workers, 0.5, 0, 1)


def _plan_fractional_gpu_workers(nodes: Sequence[Node], requested: int | None, image_count: int) -> WorkerResources:
    """Plan fractional GPUs: one process cannot decode images fast enough to saturate a GPU."""
    gpus = count_gpus(nodes)
    cores = _count_cores_per_gpu(nodes)
    if requested and requested > gpus * max(cores, 1):
        raise GramsldError(
            f"pool_workers={requested} can never be met: the cluster has {gpus} GPUs of {cores} CPUs each."
        )
    capacity = 8 if all(any(name.startswith(_LARGE_GPUS) for name in node) for node in nodes) else 4
    memory_limit = min(int(node.get("memory", 0) / node["GPU"] // (2 * _WORKER_BYTES)) for node in nodes)
    workload_limit = image_count // (gpus * _MIN_IMAGES_PER_GPU_WORKER)
    default_count = max(1, min(capacity, memory_limit, cores // 2, workload_limit))
    workers_per_gpu = math.ceil(requested / gpus) if requested else default_count
    # Ray's resource precision is 1e-4, and fractions that were rounded up would exceed one GPU.
    gpu_fraction = 10_000 // workers_per_gpu / 10_000
    threads = cores if workers_per_gpu == 1 else cores // workers_per_gpu + 1
    workers = requested or gpus * workers_per_gpu
    return WorkerResources(workers, min(cores, 1), gpu_fraction, max(1, min(threads, _GPU_THREADS)))


def _count_cores_per_gpu(nodes: Sequence[Node]) -> int:
    return min(int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU"))
