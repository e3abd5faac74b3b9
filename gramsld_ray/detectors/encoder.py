"""Input scaling and normalisation, and the frozen vision transformer."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gramsld_ray.config.model_config import DEFAULT_CONFIG, IMAGENET, EncoderConfig, Normalisation
from gramsld_ray.detectors.hardware import get_compute_dtype, get_device
from gramsld_ray.detectors.pretrained import PretrainedWeights


def normalised(rgb: NDArray[np.uint8] | Tensor, normalisation: Normalisation = IMAGENET) -> Tensor:
    """Convert uint8 `rgb` (B, H, W, 3) to a network input (B, 3, H, W) on the device, with `normalisation`."""
    pixels = torch.as_tensor(rgb).to(get_device()).permute(0, 3, 1, 2)
    mean, std = _build_statistics(normalisation)
    return (pixels - mean) / std


def convert_normalisation(images: Tensor, normalisation: Normalisation) -> Tensor:
    """Convert (B, 3, H, W) `images` from ImageNet's normalisation to `normalisation`."""
    if normalisation == IMAGENET:
        return images
    (old_mean, old_std), (mean, std) = _build_statistics(IMAGENET), _build_statistics(normalisation)
    return (images * old_std + old_mean - mean) / std


def _build_statistics(normalisation: Normalisation) -> tuple[Tensor, ...]:
    """The mean and the standard deviation in grey levels, each (3, 1, 1) on the device."""
    values = torch.tensor([normalisation.mean, normalisation.std])[:, :, None, None] * 255
    return values.to(get_device(), non_blocking=True).unbind()


def _compute_grid(size_wh: Tensor, side: float) -> Tensor:
    root_aspect = (size_wh[0].double() / size_wh[1].double()).sqrt()
    return torch.stack([side * root_aspect, side / root_aspect]).round().long().clamp(1, int(side**2))


@lru_cache(1024)
def fit_input_wh(size_wh: tuple[int, int], input_size: int, stride: int) -> tuple[int, int]:
    """Scale `size_wh` to about `input_size`² pixels, with sides that are multiples of `stride`."""
    columns, rows = _compute_grid(torch.tensor(size_wh), input_size / stride).tolist()
    return columns * stride, rows * stride


@dataclass
class Encoder:
    weights: PretrainedWeights
    input_size: int
    """Images are scaled to about `input_size`² pixels."""
    config: EncoderConfig = DEFAULT_CONFIG.encoder

    @cached_property
    def network(self) -> Any:
        network: Any = self.weights.load(dynamic_img_size=True, num_classes=0)
        if get_device().type == "cpu" and get_compute_dtype() == torch.bfloat16:
            # On a CPU, two bfloat16 matrix products take half the time of the fused kernel.
            for block in network.blocks:
                block.attn.fused_attn = False
        if get_device().type == "cuda":
            # cuDNN's attention is compiled anew for each shape of batch, in each process.
            torch.backends.cuda.enable_cudnn_sdp(False)
        return network.eval().to(get_device(), get_compute_dtype())

    def compute_grid(self, size_wh: Tensor) -> Tensor:
        """Return the input's (columns, rows), in patches, for an image of `size_wh` pixels. Traceable."""
        return _compute_grid(size_wh, self.input_size / self.weights.width_and_patch[1])

    def compute_input_wh(self, size_wh: tuple[int, int]) -> tuple[int, int]:
        return fit_input_wh(size_wh, self.input_size, self.weights.width_and_patch[1])

    @torch.no_grad()
    def __call__(self, pixels: NDArray[np.uint8] | Tensor) -> tuple[Tensor, Tensor]:
        """Return three blocks' maps (B, rows, columns, 3C) and embeddings (B, 2C) of uint8 `pixels` (B, H, W, 3).

        Both are bfloat16 on any hardware, so that cached and recomputed features are equal.
        """
        blocks = [math.ceil(depth * len(self.network.blocks)) - 1 for depth in self.config.block_depths]
        distinct = sorted(set(blocks))
        images = normalised(pixels, self.weights.normalisation).to(get_compute_dtype())
        tokens, intermediates = self.network.forward_intermediates(images, indices=distinct, norm=True)
        maps = [intermediates[distinct.index(block)] for block in blocks]
        # The class token describes the main object; the spatial maximum also covers small ones.
        embeddings = torch.cat([tokens[:, 0], maps[-1].amax(dim=(2, 3))], dim=1)
        return torch.cat([m.permute(0, 2, 3, 1) for m in maps], dim=3).bfloat16(), embeddings.bfloat16()
