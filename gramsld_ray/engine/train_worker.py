"""The entry point of a Ray Train worker: it runs the training jobs assigned to its rank, in order."""

import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.engine.threads import set_thread_count
from gramsld_ray.errors import DivergenceError
from gramsld_ray.inference.model import save_weights
from gramsld_ray.runs.watchdog import run_watchdog
from gramsld_ray.training.loop import LossModule, RankAssignment, run_training_loop

_CANCEL_POLL_INTERVAL_S = 2.0
_DDP_OPTIONS = {"broadcast_buffers": False, "gradient_as_bucket_view": True}


def run_worker(config: dict[str, Any]) -> None:
    def exit_if_cancelled() -> None:
        """Train has no public way to cancel `fit()`, but it stops all workers when one exits."""
        if config["cancel_file"].is_file():
            os._exit(1)

    set_thread_count(config["threads"])
    assignments: list[RankAssignment] = config["assignments"]
    # `new_group` is a collective call: every rank must make it for every group.
    groups = [dist.new_group(list(assignment.ranks)) for assignment in assignments]
    for assignment, group in zip(assignments, groups, strict=True):
        if dist.get_rank() in assignment.ranks:
            try:
                with run_watchdog(exit_if_cancelled, _CANCEL_POLL_INTERVAL_S):
                    _run_training_job(assignment, group)
            except DivergenceError as error:
                # All ranks of the group raise it in the same step.
                assignment.failure.write(str(error).encode())


def _run_training_job(assignment: RankAssignment, group: Any) -> None:
    import ray.train.torch

    job, size = assignment.training_job, len(assignment.ranks)
    torch.manual_seed(job.schedule.seed)
    loss_module = LossModule(job.task)
    # With True, Ray selects the worker's GPU even if torch cannot use it.
    move_to_device = get_device().type == "cuda" or get_device()
    strategy, options = "ddp" if size > 1 else None, _DDP_OPTIONS | {"process_group": group}
    prepared = ray.train.torch.prepare_model(loss_module, move_to_device, strategy, options)
    metadata: dict[str, Any] = {"last_loss": run_training_loop(prepared, assignment, dist.get_rank(group))}
    parameters = torch.cat([parameter.detach().flatten() for parameter in loss_module.parameters()])
    metadata["parameters"] = hashlib.sha256(parameters.cpu().numpy().tobytes()).hexdigest()
    metadata["node"] = ray.get_runtime_context().get_node_id()
    worker_metadata = [metadata] * size
    if size > 1:
        # Running statistics, such as which classes were seen, must reflect every worker's examples.
        for buffer in filter(Tensor.is_floating_point, loss_module.buffers()):
            dist.all_reduce(buffer.div_(size), group=group)
        dist.all_gather_object(worker_metadata, metadata, group)
    if dist.get_rank(group) == 0:
        save_weights(loss_module.network, job.weights)
        job.step.finish(workers=worker_metadata)
