"""The encoder of an end-to-end detector: it only scales the image."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gramsld_ray.config.families import SIDE_MULTIPLE
from gramsld_ray.config.model_config import EncoderConfig
from gramsld_ray.detectors.encoder import Encoder
from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.detectors.pretrained import PretrainedWeights


@dataclass
class Resizer:
    input_size: int

    def compute_input_wh(self, size_wh: tuple[int, int]) -> tuple[int, int]:
        # Stored models depend on how this rounds halfway cases, which differs from `Encoder`.
        side, factor = self.input_size / SIDE_MULTIPLE, (size_wh[0] / size_wh[1]) ** 0.5
        width, height = (SIDE_MULTIPLE * min(max(round(side * f), 1), int(side**2)) for f in (factor, 1 / factor))
        return width, height

    def __call__(self, pixels: NDArray[np.uint8] | Tensor) -> tuple[Tensor, Tensor]:
        """Return `pixels` (B, H, W, 3) on the device, and empty embeddings (B, 0)."""
        return torch.as_tensor(pixels).to(get_device()), torch.empty(len(pixels), 0)


def build_encoder(backbone: PretrainedWeights | None, input_size: int, config: EncoderConfig) -> Encoder | Resizer:
    return Encoder(backbone, input_size, config) if backbone else Resizer(input_size)
