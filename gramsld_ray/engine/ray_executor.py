"""The `Executor` that runs on Ray. It connects when the first unfinished job needs it."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from gramsld_ray.data.storage import Location, redact_credentials
from gramsld_ray.engine import compat
from gramsld_ray.engine.autoscaling import MAX_WORKERS_LABEL, ClusterState, scale_up_cluster
from gramsld_ray.engine.batch_inference import WorkerError, run_batch_inference
from gramsld_ray.engine.connection import connect_ray, is_connected
from gramsld_ray.engine.executor import InferenceJob, Requirements
from gramsld_ray.engine.redirection import redirect_output
from gramsld_ray.engine.resources import Node, count_gpus, limit_gpus, plan_inference_workers, plan_training_workers
from gramsld_ray.engine.storage_check import check_shared_storage
from gramsld_ray.errors import GramsldError
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.lock import check_run_lock

if TYPE_CHECKING:
    from gramsld_ray.training.loop import TrainingJob

_MAX_TRAINING_RETRIES = 3
# Ray must detect a lost node before the next attempt is planned.
_RETRY_DELAY_S = 3.0


class RayExecutor(ExitStack):
    """A context manager that any thread can use, one call at a time.

    `directory` holds the jobs' steps and ray.log. The caller locks it; losing that lock cancels the running job.
    `address` is as for `connect_ray`. With `redirect`, the process's output goes to ray.log while Ray is connected.
    """

    def __init__(
        self, directory: Location, reporter: Reporter, address: str | None = None, redirect: bool = True
    ) -> None:
        super().__init__()
        self.directory, self.reporter, self._address, self._redirect = directory, reporter, address, redirect
        self._log = directory / "ray.log"
        # Inside a Tune trial, the driver has already connected and checked the storage.
        self._is_connected = self._is_worker = is_connected() and compat.is_ray_worker()
        self._checked_node_ids: set[str] = set()

    def run_inference(self, job: InferenceJob, requirements: Requirements) -> None:
        self.check_lock()
        if job.step.is_done:
            return
        resources = plan_inference_workers(self.plan_nodes(requirements), requirements.pool_workers, len(job.samples))
        from ray.exceptions import RayError

        try:
            run_batch_inference(job, resources, self.reporter, self.check_lock)
        except (RayError, WorkerError) as error:
            raise self._create_error(job.title, error) from None

    def check_training(self, batch_size: int, requirements: Requirements) -> None:
        plan_training_workers(self.plan_nodes(requirements), requirements.train_workers, batch_size)

    def run_training(self, jobs: Sequence["TrainingJob"], requirements: Requirements) -> None:
        self.check_lock()
        title, batch_size, workers = jobs[0].title, jobs[0].schedule.batch_size, requirements.train_workers
        failure_count = 0
        # Train's built-in retries keep the worker count, and would wait indefinitely for a lost node.
        while not all(job.step.is_done for job in jobs):
            self.check_training(batch_size, requirements)
            resource = "GPU" if count_gpus(self.plan_nodes(requirements)) else "CPU"
            live_nodes = list(self._scale_up(workers or 1, resource, requirements).live_nodes.values())
            resources = plan_training_workers(limit_gpus(live_nodes, requirements.gpus), workers, batch_size)
            from ray.train import TrainingFailedError

            from gramsld_ray.engine.train import run_training_attempt

            try:
                return run_training_attempt(jobs, resources, bool(workers), self.reporter, self.check_lock)
            except TrainingFailedError as error:
                if compat.is_startup_timeout(error):
                    self.reporter.log_info(f"{title}: waiting for resources for {resources.workers} workers.")
                    continue
                failure, failure_count = self._create_error(title, error), failure_count + 1
                if failure_count > _MAX_TRAINING_RETRIES:
                    raise failure from None
                self.reporter.log_warning(f"{title} failed and is being retried; see {self._log}.")
                time.sleep(_RETRY_DELAY_S)

    def check_lock(self) -> None:
        check_run_lock(self.directory)

    def plan_nodes(self, requirements: Requirements) -> list[Node]:
        """Return the live nodes and those that the autoscaler may add, with at most `requirements.gpus` GPUs."""
        gpus = requirements.gpus
        nodes = self._scale_up(1, "GPU" if gpus else "CPU", requirements).project_max_nodes()
        if gpus and gpus > count_gpus(nodes):
            raise GramsldError(
                f"gpus={gpus} can never be met: the cluster has {count_gpus(nodes)} GPUs, "
                f"and the head node's label {MAX_WORKERS_LABEL} limits its growth."
            )
        return limit_gpus(nodes, gpus)

    def _scale_up(self, count: int, resource: str, requirements: Requirements) -> ClusterState:
        with self.reporter.time_stage("start Ray"):
            if not self._is_connected:
                self._connect()
            from ray.exceptions import RayError

            state = scale_up_cluster(count, resource, self.reporter, self.check_lock)
            node_ids = {node_id for node_id, node in state.live_nodes.items() if node.get("CPU") or node.get("GPU")}
            if not self._is_worker and (new_node_ids := node_ids - self._checked_node_ids):
                try:
                    check_shared_storage(new_node_ids, self.directory, requirements.inputs)
                except RayError as error:
                    raise self._create_error("Starting a worker", error) from None
                self._checked_node_ids |= new_node_ids
        return state

    def _connect(self) -> None:
        if self._redirect:
            self.enter_context(redirect_output(self._log))
        try:
            is_local = self.enter_context(connect_ray(self._address, self.reporter.log_warning))
        except Exception as error:
            action = f"Connecting to Ray at {redact_credentials(self._address)}" if self._address else "Starting Ray"
            raise self._create_error(action, error) from error
        import ray

        self._is_connected = True
        if is_local:
            self._checked_node_ids.add(ray.get_runtime_context().get_node_id())

    def _create_error(self, action: str, error: Exception) -> GramsldError:
        """Print `error` in full, and summarise it by its last line."""
        # The log's disk may be full.
        with suppress(OSError):
            print(error)
        cause = (str(error).strip().splitlines() or ["no cause given"])[-1].strip().rstrip(".")
        return GramsldError(f"{action} failed: {cause}; see {self._log}.")
