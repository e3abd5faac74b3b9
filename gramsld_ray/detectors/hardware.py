"""The device and the precision of this process."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

_PORTABLE = ContextVar("portable", default=False)


@contextmanager
def portable() -> Iterator[None]:
    """Use float32 on the CPU, on any hardware. Load and run a network inside the same context."""
    token = _PORTABLE.set(True)
    try:
        yield
    finally:
        _PORTABLE.reset(token)


def get_device() -> torch.device:
    return torch.device("cpu") if _PORTABLE.get() else _select_device()


def get_compute_dtype() -> torch.dtype:
    return torch.float32 if _PORTABLE.get() else _select_dtype()


def autocast() -> AbstractContextManager[object]:
    return torch.autocast(get_device().type, torch.bfloat16) if get_compute_dtype() == torch.bfloat16 else nullcontext()


def stack_on_device(tensors: Sequence[Tensor]) -> Tensor:
    """Stack `tensors` and copy them to the device in one asynchronous transfer."""
    if get_device().type == "cpu":
        return torch.stack(list(tensors))
    pinned = torch.empty((len(tensors), *tensors[0].shape), dtype=tensors[0].dtype, pin_memory=True)
    return torch.stack(list(tensors), out=pinned).to(get_device(), non_blocking=True)


def copy_to_host(*tensors: Tensor) -> list[Tensor]:
    """Copy `tensors` with one blocking synchronisation: CUDA's default spin-wait would occupy a core."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if any(tensor.is_cuda for tensor in tensors):
        event = torch.cuda.Event(blocking=True)
        event.record()
        event.synchronize()
    return copies


def describe_unsupported_gpu() -> str | None:
    """Return a warning if torch has no kernels for a visible GPU, which `torch.cuda.is_available()` ignores."""
    # A ROCm build has no CUDA version, and names its architectures differently.
    if not torch.cuda.is_available() or torch.version.cuda is None:
        return None
    architectures = torch.cuda.get_arch_list()
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if architectures and not any(_is_compatible(name, major, minor) for name in architectures):
            return (
                f"torch {torch.__version__} has no kernels for GPU {index} ({torch.cuda.get_device_name(index)}, "
                f"sm_{major}{minor}), so the CPU is used; install a torch build for that architecture, "
                "or select other GPUs with CUDA_VISIBLE_DEVICES."
            )
    return None


def _is_compatible(architecture: str, major: int, minor: int) -> bool:
    """Whether code built for `architecture`, such as "sm_80", runs on compute capability `major`.`minor`.

    A binary (sm) runs on later minor versions, and PTX (compute) on every later version. The suffix "a" restricts
    either to its exact version, and "f" to its major version.
    """
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if match is None:
        return True
    built_for = int(match[2]), int(match[3])
    if match[4] == "a":
        return built_for == (major, minor)
    return built_for <= (major, minor) and (built_for[0] == major or (match[1] == "compute" and not match[4]))


@cache
def _select_device() -> torch.device:
    """A Ray worker sees only the GPUs that it was given."""
    if message := describe_unsupported_gpu():
        warnings.warn(message, stacklevel=1)
    return torch.device("cuda" if torch.cuda.is_available() and not message else "cpu")


@cache
def _select_dtype() -> torch.dtype:
    """bfloat16 where the hardware has instructions for it; emulated, it is slower than float32."""
    if get_device().type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # The second test follows ONEDNN_MAX_CPU_ISA.
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32
