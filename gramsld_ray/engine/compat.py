"""Every use of Ray's private API. Check this module when upgrading Ray."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

HEAD_RESOURCE = "node:__internal_head__"


def build_head_options(**system_config: object) -> dict[str, Any]:
    """Options for a head node without prestarted workers, which would lack the job's environment and stay unused."""
    return {"_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False} | system_config}


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`. On exit, also revert the variables that Ray has set in the meantime."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def bind_nodes_to_loopback() -> AbstractContextManager[object]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 even if Ray, which reads it on import, is already imported."""
    from ray._private import ray_constants

    return _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def override_dashboard_environment(variables: Mapping[str, str]) -> AbstractContextManager[object]:
    """Set `variables` for the dashboard process only."""
    from ray._private import services

    start_dashboard = override_environment(variables)(services.start_api_server)
    return _override_attribute(services, "start_api_server", start_dashboard)


def is_ray_worker() -> bool:
    import ray

    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def is_startup_timeout(error: Exception) -> bool:
    """Whether a `TrainingFailedError` means that the workers could not be scheduled in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


def set_torch_distributed_variables() -> None:
    from ray.train.torch.config import _set_torch_distributed_env_vars

    _set_torch_distributed_env_vars()


@contextmanager
def make_cancellable(dataset: Any) -> Iterator[Callable[[], None]]:
    """Yield a thread-safe function that ends the iteration of `dataset` and frees its actors, as exiting also does.

    Ray Data's iterators have neither a timeout nor a cancel method.
    """
    create_executor, executors = dataset._create_executor, []

    def record_executor() -> Any:
        executors.append(create_executor())
        return executors[-1]

    def cancel() -> None:
        for executor in executors:
            executor.shutdown(force=True)

    with _override_attribute(dataset, "_create_executor", record_executor):
        try:
            yield cancel
        finally:
            cancel()
