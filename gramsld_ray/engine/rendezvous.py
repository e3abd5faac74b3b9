"""The rendezvous of Train workers. Torch's default store would listen on every interface."""

import shutil
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig

from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.engine.compat import set_torch_distributed_variables

_TorchBackend: Any = TorchConfig().backend_cls


@dataclass
class PrivateTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(_TorchBackend):
    """Uses a `FileStore` on a single node, and otherwise a `TCPStore` bound to the address of rank 0."""

    _endpoint: Any = None

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # Ray may count a GPU that torch cannot use.
        backend = "nccl" if set(worker_group.execute(_get_device_type)) == {"cuda"} else "gloo"
        world_size = len(worker_group)
        is_single_node = len(set(worker_group.execute(_get_node_id))) == 1
        self._endpoint = worker_group.execute_single(0, tempfile.mkdtemp if is_single_node else _open_listener)
        worker_group.execute(set_torch_distributed_variables)
        options = self._endpoint, backend, world_size, timedelta(seconds=backend_config.timeout_s)
        execute_async = worker_group.execute_single_async
        ray.get([execute_async(rank, _join_process_group, rank, *options) for rank in range(world_size)])

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config)
        if isinstance(self._endpoint, str):
            with suppress(ray.exceptions.RayError):
                worker_group.execute_single(0, shutil.rmtree, self._endpoint, ignore_errors=True)


def _get_device_type() -> str:
    return get_device().type


def _get_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _open_listener() -> tuple[str, int, int]:
    host = ray.util.get_node_ip_address()
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return host, server.getsockname()[1], server.detach()


def _join_process_group(
    rank: int, endpoint: str | tuple[str, int, int], backend: str, world_size: int, timeout: timedelta
) -> None:
    store: dist.Store
    if isinstance(endpoint, str):
        store = dist.FileStore(f"{endpoint}/store", world_size)
    else:
        host, port, descriptor = endpoint
        store = dist.TCPStore(host, port, world_size, rank == 0, timeout, master_listen_fd=None if rank else descriptor)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
