"""OpenCV's INTER_AREA as two matrix products. It is as slow as decoding on a CPU, and negligible on a GPU."""

from functools import lru_cache

import torch
from torch import Tensor


def downscale_images(rgb: Tensor, size_wh: tuple[int, int]) -> Tensor:
    """Area-resample uint8 `rgb` (B, H, W, 3) to `size_wh`, which must not exceed (W, H)."""
    _, height, width, _ = rgb.shape
    if (width, height) == size_wh:
        return rgb
    with torch.autocast(rgb.device.type, enabled=False):
        planes = rgb.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        columns = planes @ _compute_area_weights(width, size_wh[0], rgb.device).T
        planes = _compute_area_weights(height, size_wh[1], rgb.device) @ columns
    return planes.add_(0.5).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


@lru_cache(64)
def _compute_area_weights(in_size: int, out_size: int, device: torch.device) -> Tensor:
    """Return (out_size, in_size): the fraction of each output pixel that each input pixel covers."""
    edges = torch.arange(in_size + 1, device=device) * out_size
    return (edges - torch.arange(out_size, device=device)[:, None] * in_size).clamp(0, in_size).diff() / in_size
