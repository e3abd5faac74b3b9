"""torch's CUDA queries are patched: the tests run without a GPU."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from gramsld_ray.detectors import hardware
from gramsld_ray.engine.local import embedded

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def patch_gpu(monkeypatch, architectures, capability):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Test GPU")
    # Bypasses the cache, which other tests share.
    monkeypatch.setattr(hardware, "_select_device", hardware._select_device.__wrapped__)


@pytest.mark.parametrize(
    ("architectures", "capability", "expected"),
    [
        pytest.param(CUDA_13, (6, 1), "cpu", id="GTX 1080"),
        pytest.param(CUDA_13, (7, 0), "cpu", id="V100"),
        pytest.param(CUDA_13, (7, 5), "cuda", id="T4"),
        pytest.param(CUDA_13, (8, 9), "cuda", id="L4, by sm_86"),
        pytest.param(CUDA_13, (13, 0), "cuda", id="later major version, by PTX"),
        (["sm_120"], (13, 0), "cpu"),
        (["sm_90a"], (9, 0), "cuda"),
        (["sm_100a"], (10, 3), "cpu"),
    ],
)
def test_get_device_is_cuda_only_with_compatible_kernels(monkeypatch, architectures, capability, expected):
    patch_gpu(monkeypatch, architectures, capability)
    with pytest.warns(UserWarning, match="no kernels for GPU 0") if expected == "cpu" else nullcontext():
        assert hardware.get_device().type == expected


def test_has_unusable_gpu_warns_of_missing_kernels(monkeypatch):
    patch_gpu(monkeypatch, CUDA_13, (7, 0))
    messages = []
    with monkeypatch.context() as patch:
        patch.setattr(Path, "exists", lambda path: True)
        assert embedded._has_unusable_gpu(messages.append)
    assert len(messages) == 1 and "Test GPU, sm_70" in messages[0]
