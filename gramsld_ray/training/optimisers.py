"""Assigns each parameter an optimiser and a peak learning rate."""

from typing import Any

import torch
from torch import Tensor, nn

from gramsld_ray.detectors.base import Detector
from gramsld_ray.detectors.hardware import get_compute_dtype
from gramsld_ray.inference.features import group_by

_WEIGHT_DECAY = 0.05
# The learning rate of new layers would destroy a backbone's pretrained features.
_BACKBONE_LR_FACTOR = 0.2
_MUON_LR_FACTOR = 2.0
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315


def build_optimisers(objective: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Return AdamW at peak `rate`, and Muon for convolutions on frozen features, which then need half the steps."""
    detectors = [module for module in objective.modules() if isinstance(module, Detector)]
    pretrained = {p for module in detectors for name, p in module.named_parameters() if name.startswith("backbone.")}
    kernels = {p for detector in detectors if not detector.reads_pixels for p in detector.parameters() if p.ndim == 4}
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in objective.parameters():
        if parameter not in kernels:
            groups.setdefault(rate * _BACKBONE_LR_FACTOR if parameter in pretrained else rate, []).append(parameter)
    adam_groups = [{"params": group, "lr": lr} for lr, group in groups.items()]
    adam = torch.optim.AdamW(adam_groups, weight_decay=_WEIGHT_DECAY, fused=True)
    muon_parameters = [parameter for parameter in objective.parameters() if parameter in kernels]
    return [adam, Muon(muon_parameters, _MUON_LR_FACTOR * rate)] if kernels else [adam]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` (N, rows, columns) near 1 with five Newton-Schulz iterations."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(get_compute_dtype())
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Jordan et al., 2024. torch's Muon rejects 4-D kernels, and both it and timm's always compute in bfloat16."""

    def __init__(self, kernels: list[nn.Parameter], rate: float) -> None:
        groups = [{"params": group} for group in group_by(kernels, lambda kernel: kernel.shape)]
        super().__init__(groups, {"lr": rate, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            kernels, rate, momentum = group["params"], group["lr"], group["momentum"]
            gradients = torch.stack([kernel.grad for kernel in kernels]).flatten(2)
            average = group["average"] = torch.lerp(gradients, group.get("average", 0 * gradients), momentum)
            updates = orthogonalise(torch.lerp(gradients, average, momentum))
            # Match the RMS of an AdamW update.
            scale = 0.2 * max(updates.shape[1:]) ** 0.5
            for kernel, update in zip(kernels, updates, strict=True):
                kernel.mul_(1 - rate * _WEIGHT_DECAY).sub_(update.view(kernel.shape), alpha=rate * scale)
