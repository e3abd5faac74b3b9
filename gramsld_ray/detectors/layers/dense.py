"""A class-agnostic dense head: each point predicts a box and its quality.

A cell holds 2 × 2 points, so that small and adjacent objects each get a point. Lengths are in cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops

from gramsld_ray.config.model_config import DenseConfig
from gramsld_ray.detectors.base import apply_nms
from gramsld_ray.detectors.layers.chunking import map_chunks
from gramsld_ray.detectors.layers.matching import PaddedTargets

SPLIT = 2
OUTPUTS = 5 * SPLIT**2
"""Per cell: a logit and four box values for each point."""

_CENTRE_FRACTION, _CENTRE_RADIUS = 0.7, 1.5
_TYPICAL_POINT_COUNT = 3
_OFF_CENTRE, _OUTSIDE = 10.0, 100.0
_MIN_BOX_LOSS_WEIGHT = 0.05


def _compute_positions(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) / SPLIT


def decode_points(outputs: Tensor, config: DenseConfig) -> tuple[Tensor, Tensor]:
    """Decode `outputs` (B, rows, columns, OUTPUTS) to the points' logits (B, Y, X) and xyxy (B, Y, X, 4)."""
    split = outputs.unflatten(3, (SPLIT, SPLIT, 5)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    logits, offset_x, offset_y, *log_sizes = split.unbind(dim=3)
    x = offset_x + _compute_positions(split.shape[2], split.device)
    y = offset_y + _compute_positions(split.shape[1], split.device)[:, None]
    half_width, half_height = (config.half_size * size.clamp(*config.log_size_range).exp() for size in log_sizes)
    return logits, torch.stack([x - half_width, y - half_height, x + half_width, y + half_height], dim=3)


def _compute_axis_cost(low: Tensor, high: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """On one axis, for each box and point: the assignment cost, and whether the point is near the box."""
    half = (high - low)[..., None] / 2
    offset = (_compute_positions(count, low.device) - low[..., None] - half).abs()
    # A box smaller than a point's square still reaches the nearest one.
    radius, centre_radius = half.clamp(min=0.5 / SPLIT), (_CENTRE_FRACTION * half).clamp(0.5 / SPLIT, _CENTRE_RADIUS)
    cost = (offset / radius) ** 2 + _OFF_CENTRE * (offset > centre_radius) + _OUTSIDE * (offset > radius)
    return cost, offset < half + 0.5


@torch.no_grad()
def assign_targets(targets: PaddedTargets, rows: int, columns: int) -> tuple[Tensor, ...]:
    """For each of `rows` × `columns` points: its target box, and the masks inside, positive and ignored."""
    xyxy, _, is_object, is_ignored = targets
    cost_x, near_x = _compute_axis_cost(xyxy[..., 0], xyxy[..., 2], columns)
    cost_y, near_y = _compute_axis_cost(xyxy[..., 1], xyxy[..., 3], rows)
    cost_y = (cost_y + _OUTSIDE * ~is_object[..., None]).mT
    size = cost_x.numel()
    box = map_chunks(lambda y: (y[..., None] + cost_x[:, None]).min(2).indices, cost_y, row_elements=size, dim=1)
    cost = cost_y.gather(2, box) + cost_x.gather(1, box)
    target_xyxy = xyxy[torch.arange(len(xyxy), device=xyxy.device)[:, None, None], box]
    ignored = (near_y & is_ignored[..., None]).float().mT @ near_x.float() > 0
    return target_xyxy, cost < _OUTSIDE, cost < _OFF_CENTRE, ignored


def compute_dense_losses(logits: Tensor, predicted: Tensor, targets: PaddedTargets) -> tuple[Tensor, Tensor]:
    """Return the quality focal loss and the GIoU loss of `logits` (B, Y, X) and `predicted` boxes (B, Y, X, 4).

    Only central points are positive, but all points in a box regress it. A false positive is then a duplicate, which
    NMS removes, and not a box around a part.
    """
    target_xyxy, inside, positive, ignored = assign_targets(targets, *logits.shape[1:])
    giou_loss = ops.generalized_box_iou_loss(predicted, target_xyxy)
    quality, score = (1 - giou_loss.detach()).clamp(min=0) * positive, logits.sigmoid()
    focal = F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (score - quality) ** 2
    # A large object has more positive points than a small one, and would dominate the loss.
    target_wh = target_xyxy[..., 2:] - target_xyxy[..., :2]
    point_counts = (_CENTRE_FRACTION * SPLIT * target_wh).clamp(1, 2 * SPLIT * _CENTRE_RADIUS)
    scale = _TYPICAL_POINT_COUNT * (point_counts[..., 0] * point_counts[..., 1]).rsqrt()
    weight = torch.maximum(score.detach().clamp(min=_MIN_BOX_LOSS_WEIGHT), positive) * inside * scale
    count = (positive * scale).sum().clamp(min=1)
    return (focal * torch.where(positive, scale, ~ignored)).sum() / count, 2 * (weight * giou_loss).sum() / count


def decode_boxes(logits: Tensor, predicted: Tensor, config: DenseConfig) -> tuple[Tensor, Tensor]:
    """Return one image's xyxy (N, 4) and quality (N,), by NMS and box voting on `predicted` (Y, X, 4)."""
    quality = logits.flatten().sigmoid()
    is_candidate = quality > config.min_quality
    quality, xyxy = quality[is_candidate], predicted.flatten(0, 1)[is_candidate]
    kept = apply_nms(xyxy, quality, config.nms_iou)

    def average_votes(kept_xyxy: Tensor) -> Tensor:
        votes: Tensor = (ops.box_iou(kept_xyxy, xyxy) > config.vote_iou) * quality**2
        return votes @ xyxy / votes.sum(dim=1, keepdim=True)

    return map_chunks(average_votes, xyxy[kept], row_elements=xyxy.shape[0]), quality[kept]
