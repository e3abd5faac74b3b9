import pytest
import torch

from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.training.optimisers import Muon, build_optimisers, orthogonalise


def test_orthogonalise_keeps_singular_vectors_and_equalises_singular_values():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, 8, 30), full_matrices=False)
    result = orthogonalise(left * torch.logspace(0, -1.5, 8) @ right).float()
    singular_values = left.mT @ result @ right.mT
    assert (singular_values - torch.eye(8)).abs().max() < 0.35


def test_muon_fits_a_kernel_whatever_its_memory_layout():
    torch.manual_seed(0)
    target = 0.1 * torch.randn(8, 4, 3, 3)
    kernel = torch.nn.Parameter(torch.zeros_like(target, memory_format=torch.channels_last))
    optimiser = Muon([kernel], 0.02)
    for _ in range(100):
        kernel.grad = kernel.detach() - target
        optimiser.step()
    assert (kernel - target).norm() < 0.1 * target.norm()


@pytest.mark.parametrize("family", ["dinov2", "retinanet"])
def test_build_optimisers_updates_each_parameter_once_and_a_backbone_more_slowly(weights, family):
    backbone = weights[0] if family == "dinov2" else PretrainedWeights("test_resnet", None)
    detector = DetectorConfig(family, 3, backbone, 64).build()
    optimisers = build_optimisers(detector, 0.01)
    grouped = [
        parameter for optimiser in optimisers for group in optimiser.param_groups for parameter in group["params"]
    ]
    assert sorted(map(id, grouped)) == sorted(map(id, detector.parameters()))

    torch.manual_seed(0)
    for parameter in detector.parameters():
        parameter.data.zero_()
        parameter.grad = torch.randn_like(parameter)
    for optimiser in optimisers:
        optimiser.step()
    step_sizes = {name: parameter.square().mean().sqrt().item() for name, parameter in detector.named_parameters()}
    pretrained = [size for name, size in step_sizes.items() if name.startswith("backbone.")]
    new = [size for name, size in step_sizes.items() if not name.startswith("backbone.")]
    assert bool(pretrained) == (family == "retinanet")
    assert min(step_sizes.values()) > 0 and max(pretrained, default=0) < min(new) / 2
    # Muon's steps are scaled to be comparable with AdamW's.
    assert max(new) < 5 * min(new)
