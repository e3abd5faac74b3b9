import torch
from torchvision import ops

from gramsld_ray.detectors.layers.pooling import pool_strips


def test_pool_strips_equals_roi_align_with_many_samples():
    torch.manual_seed(0)
    maps, corners = torch.randn(2, 9, 11, 12), 0.5 + 4 * torch.rand(2, 5, 2)
    xyxy = torch.cat([corners, corners + 0.2 + 3.5 * torch.rand(2, 5, 2)], dim=2)
    expected = ops.roi_align(maps[..., 8:].permute(0, 3, 1, 2), list(xyxy), (3, 1), sampling_ratio=50, aligned=True)
    torch.testing.assert_close(pool_strips(maps, xyxy, 3), expected[..., 0].mT.reshape(2, 5, 12), atol=2e-3, rtol=0)
