"""A private Ray on this machine, which listens on loopback only and contacts nothing."""

import logging
import secrets
import site
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import joblib

from gramsld_ray.engine import compat
from gramsld_ray.engine.local.warm_start import start_fork_server

# Ray reads the token once in a process, so every start must use the same one.
_TOKEN = secrets.token_hex(32)


def build_loopback_environment() -> dict[str, str]:
    interface = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return {
        # Otherwise Ray finds its address by way of a public DNS server, and binds every interface.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_AUTH_MODE": "token",
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }


def create_ray_directory() -> tempfile.TemporaryDirectory[str]:
    """Ray's socket paths are limited to 107 bytes, which a long TMPDIR would exceed."""
    return tempfile.TemporaryDirectory(prefix="gsld", dir="/tmp", ignore_cleanup_errors=True)


def create_private_home(directory: Path) -> dict[str, str]:
    """Return variables that make `directory` a HOME with a cluster file, without which Ray queries cloud metadata."""
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(directory), "PYTHONUSERBASE": site.getuserbase()}


def _has_unusable_gpu(warn: Callable[[str], None]) -> bool:
    """Ray also counts a GPU that torch cannot use, as with a CPU build, an old driver or an old architecture."""
    if not Path("/dev/nvidiactl").exists():
        return False
    import torch

    from gramsld_ray.detectors.hardware import describe_unsupported_gpu

    if message := describe_unsupported_gpu():
        warn(message)
    return bool(message) or not torch.cuda.is_available()


@contextmanager
def start_embedded_ray(
    worker_environment: Mapping[str, str], warn: Callable[[str], None] = warnings.warn
) -> Iterator[None]:
    with create_ray_directory() as directory, ExitStack() as stack:
        stack.enter_context(compat.override_environment(build_loopback_environment() | {"RAY_AUTH_TOKEN": _TOKEN}))
        # Workers need the real HOME, for credentials.
        runtime_env: dict[str, Any] = {"env_vars": {**worker_environment, "HOME": str(Path.home())}}
        # macOS's system libraries do not survive a fork.
        if sys.platform == "linux":
            runtime_env["py_executable"] = stack.enter_context(start_fork_server(directory, worker_environment))
        import ray

        stack.enter_context(compat.bind_nodes_to_loopback())
        stack.callback(ray.shutdown)
        with compat.override_environment(create_private_home(Path(directory))):
            ray.init(
                "local",
                # Ray's default count ignores the CPU affinity.
                num_cpus=joblib.cpu_count(),
                num_gpus=0 if _has_unusable_gpu(warn) else None,
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env=runtime_env,
                _temp_dir=directory,
                **compat.build_head_options(),
            )
        yield
