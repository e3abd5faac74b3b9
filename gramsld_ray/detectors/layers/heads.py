"""Convolution blocks and prediction heads of the end-to-end detectors."""

from typing import NamedTuple

import torch
from timm.layers import StdConv2d
from torch import Tensor, nn

WIDTH = 96
PRIOR_LOGIT = -4.6
"""An initial score of 0.01, so that the background does not dominate the first steps."""
_WEIGHT_STD = 0.03


def build_conv_block(channels: int = WIDTH, width: int = WIDTH, kernel: int = 3, stride: int = 1) -> nn.Module:
    """Convolution, group norm and ReLU. Weight standardisation makes it train about as fast as batch norm."""
    layer = StdConv2d(channels, width, kernel, stride)
    nn.init.normal_(layer.weight, std=_WEIGHT_STD)
    return nn.Sequential(layer, nn.GroupNorm(8, width), nn.ReLU(inplace=True))


def flatten_levels(maps: list[Tensor]) -> Tensor:
    """Concatenate `maps`, each (B, C, H, W), to (B, C, cells)."""
    return torch.cat([level.flatten(2).mT for level in maps], dim=1).mT


def compute_cell_centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return (`rows` × `columns`, 2) centres as x, y in cells."""
    return torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device)).flip(1) + 0.5


class PredictionHead(nn.Module):
    """The last layer, in float32: from (B, cells, C) to logits (B, anchors, K) and box deltas (B, anchors, 4)."""

    def __init__(self, channels: int, anchor_count: int, initial_logits: list[float]) -> None:
        super().__init__()
        self.outputs = len(initial_logits) + 4
        self.linear = nn.Linear(channels, anchor_count * self.outputs)
        nn.init.normal_(self.linear.weight, std=0.01)
        self.linear.bias.data = torch.tensor([*initial_logits, 0, 0, 0, 0.0]).repeat(anchor_count)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.linear(features.float()).reshape(len(features), -1, self.outputs)
        return outputs[..., :-4], outputs[..., -4:]


class BranchOutput(NamedTuple):
    """One branch's output for N `references`: anchors or proposals, (N, 4) or (B, N, 4) xyxy in pixels."""

    features: Tensor
    logits: Tensor
    deltas: Tensor
    references: Tensor
