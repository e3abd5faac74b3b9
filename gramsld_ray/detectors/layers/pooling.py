"""Pooling of the encoder's feature maps inside boxes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.layers.chunking import map_chunks

_DESCRIPTOR_BOX_SCALE = 0.7


def expand_boxes(xyxy: Tensor, factor: float) -> Tensor:
    """Scale `xyxy` (..., 4) about its centres by `factor`."""
    margin = (xyxy[..., 2:] - xyxy[..., :2]) * ((factor - 1) / 2)
    return xyxy + torch.cat([-margin, margin], dim=-1)


def pool_strips(maps: Tensor, xyxy: Tensor, strip_count: int) -> Tensor:
    """Average the last block of `maps` (B, rows, columns, 3C) in horizontal strips of `xyxy` (B, N, 4), in cells.

    Returns (B, N, `strip_count` × C). It is RoIAlign with infinitely many samples, as one matrix product.
    """
    rows, columns, channels = *maps.shape[1:3], maps.shape[3] // 3
    features = maps[..., -channels:].flatten(1, 2).float()
    fractions = torch.linspace(0, 1, strip_count + 1, device=xyxy.device)

    def pool_boxes(boxes: Tensor) -> Tensor:
        y_bounds = torch.lerp(boxes[..., 1:2], boxes[..., 3:], fractions)
        y_weights, x_weights = _compute_cell_weights(y_bounds, rows), _compute_cell_weights(boxes[..., ::2], columns)
        weights = (y_weights[..., None] * x_weights[..., None, :]).flatten(3).flatten(1, 2)
        return (weights @ features).reshape(boxes.shape[0], boxes.shape[1], strip_count * channels)

    return map_chunks(pool_boxes, xyxy, row_elements=xyxy.shape[0] * strip_count * rows * columns, dim=1)


def compute_box_descriptors(maps: Tensor, unit_boxes: Detections) -> NDArray[np.float32]:
    """Return (N, C): the mean of `maps` (rows, columns, 3C) over the centre of each of `unit_boxes`."""
    xyxy = torch.tensor(unit_boxes.scale(maps.shape[1::-1]).xyxy, dtype=torch.float32, device=maps.device)
    return np.asarray(pool_strips(maps[None], expand_boxes(xyxy, _DESCRIPTOR_BOX_SCALE)[None], 1)[0].cpu())


def _compute_cell_weights(bounds: Tensor, cells: int) -> Tensor:
    """Each cell's weight in the mean between consecutive `bounds`, under linear interpolation."""
    offset = (bounds[..., None] - 0.5 - torch.arange(cells, device=bounds.device)).clamp(-1, 1)
    integral = offset - offset * offset.abs() / 2
    weights = integral[..., 1:, :] - integral[..., :-1, :]
    return weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-6)
