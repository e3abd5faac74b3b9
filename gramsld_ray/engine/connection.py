"""The process's connection to Ray."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gramsld_ray.data.storage import is_ray_job
from gramsld_ray.engine.local.embedded import start_embedded_ray

WORKER_ENVIRONMENT = {
    # By default, Train polls for finished workers every 2 s.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.4",
    # The watcher costs one process per training job, and is useful only with mid-round checkpoints.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # A training job whose workers are not scheduled within this timeout is planned again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
    # By default, a worker with num_gpus=0 sees every GPU.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    # By default, glibc unmaps every freed large tensor, and the next allocation page-faults.
    "MALLOC_MMAP_THRESHOLD_": str(128 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # Spin-waiting is many times slower on an oversubscribed machine.
    "OMP_WAIT_POLICY": "PASSIVE",
}

WARM_PYTHON_VARIABLE = "GRAMSLD_WARM_PYTHON"
"""Holds the `py_executable` of a single-machine cluster's fork server."""


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def connect_ray(address: str | None, warn: Callable[[str], None]) -> Iterator[bool]:
    """Yield whether the driver's node is known to share this process's file system.

    In order of precedence: an existing connection, the cluster at `address`, the enclosing Ray job's cluster, an
    embedded Ray. Only a connection made here is closed on exit.
    """
    if is_connected():
        yield True
    # RAY_ADDRESS alone is not sufficient: users also set it to submit jobs.
    elif address := address or (os.environ["RAY_ADDRESS"] if is_ray_job() else None):
        import ray

        ray.init(address, logging_level=logging.WARNING, runtime_env=_build_runtime_env())
        try:
            yield False
        finally:
            ray.shutdown()
    else:
        with start_embedded_ray(WORKER_ENVIRONMENT, warn):
            yield True


def _build_runtime_env() -> dict[str, Any]:
    runtime_env = {"py_executable": command} if (command := os.getenv(WARM_PYTHON_VARIABLE)) else {}
    if is_ray_job():
        # Ray merges this with the job's runtime environment, and rejects a variable that both set.
        return {**runtime_env, "env_vars": {k: v for k, v in WORKER_ENVIRONMENT.items() if k not in os.environ}}
    # Workers run the driver's copy of this package, regardless of the installed version.
    return {**runtime_env, "env_vars": WORKER_ENVIRONMENT, "py_modules": [str(Path(__file__).parents[1])]}
