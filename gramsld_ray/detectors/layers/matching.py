"""Matching of anchors or proposals to targets, for a batch. Boxes are xyxy in the input's pixels or cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder, Matcher

from gramsld_ray.config.model_config import EndToEndConfig
from gramsld_ray.data.detections import Detections

_NEAR_IOU = 0.35
_IGNORED_IOU = 0.3
_IGNORED_FRACTION = 0.5
_IOU_PER_PIXEL = 1e-4


def decode_deltas(deltas: Tensor, references: Tensor, config: EndToEndConfig) -> Tensor:
    """Apply `deltas` (..., 4) to the anchors or proposals `references`, and return xyxy (..., 4)."""
    coder = BoxCoder(config.delta_weights)
    return coder.decode_single(deltas.reshape(-1, 4), references.expand_as(deltas).reshape(-1, 4)).view_as(deltas)


def compute_centres(xyxy: Tensor) -> Tensor:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def compute_paired_giou(first: Tensor, second: Tensor) -> Tensor:
    """Row-wise GIoU of two (..., 4) tensors. torchvision's GIoU loss would synchronise the device six times."""
    return ops.generalized_box_iou(first[..., None, :], second[..., None, :])[..., 0, 0]


class AnchorMatch(NamedTuple):
    """(B, N, ...) values for each anchor. One that is neither positive nor negative has no classification loss."""

    positive: Tensor
    negative: Tensor
    near: Tensor
    """These regress their object's box, so that a false positive is a duplicate, which NMS removes."""
    xyxy: Tensor
    class_id: Tensor

    @property
    def positive_count(self) -> Tensor:
        return self.positive.sum().clamp(min=1)

    @property
    def label(self) -> Tensor:
        """0 for background, and the classes from 1."""
        return (self.class_id + 1) * self.positive

    def compute_box_loss(self, deltas: Tensor, references: Tensor, config: EndToEndConfig) -> Tensor:
        # Few anchors are near an object, so indexing them is worth one device synchronisation.
        """Return the mean GIoU loss of the `near` anchors, with a weight of 2."""
        rows = self.near.nonzero(as_tuple=True)
        predicted = decode_deltas(deltas[rows], references.expand_as(deltas)[rows], config)
        return 2 * ((1 - compute_paired_giou(predicted, self.xyxy[rows])).sum() / max(len(predicted), 1))


class PaddedTargets(NamedTuple):
    """One branch's boxes, (B, M, ...), padded with rows that are neither an object nor an ignore region."""

    xyxy: Tensor
    class_id: Tensor
    is_object: Tensor
    is_ignored: Tensor

    def match_references(self, references: Tensor, low: float, high: float, match_best: bool = True) -> AnchorMatch:
        """Match `references`, (N, 4) or (B, N, 4) with area: positive from an IoU of `high`, negative below `low`.

        With `match_best`, each object and each ignore region also matches its best reference.
        """
        iou = ops.box_iou(self.xyxy, references)
        area = ops.box_area(references)[..., None, :]
        fraction_inside = iou / (1 + iou) * (ops.box_area(self.xyxy)[..., None] + area) / area
        overlapping = (iou > _IGNORED_IOU) | (fraction_inside > _IGNORED_FRACTION)
        if match_best:
            # A small object has the same IoU with many anchors of one size; distance breaks the tie.
            distance = torch.cdist(compute_centres(self.xyxy), compute_centres(references))
            best = (iou - _IOU_PER_PIXEL * distance).argmax(dim=2, keepdim=True)
            iou, overlapping = iou.scatter(2, best, iou.gather(2, best) + high), overlapping.scatter(2, best, True)
        iou = iou * self.is_object[..., None]
        # The matcher treats columns independently, so the images can be concatenated.
        matched = Matcher(high, low)(iou.transpose(0, 1).flatten(1)).view(len(iou), -1)
        ignored = (overlapping & self.is_ignored[..., None]).any(dim=1)
        overlap, row = iou.max(dim=1)
        positive, negative = matched >= 0, (matched == Matcher.BELOW_LOW_THRESHOLD) & ~ignored
        near, xyxy = positive | ((overlap > _NEAR_IOU) & ~ignored), self.xyxy.take_along_dim(row[..., None], dim=1)
        return AnchorMatch(positive, negative, near, xyxy, self.class_id.gather(1, row))


def pad_targets(unit_boxes: Sequence[Detections], inputs: Tensor, min_rows: int = 1) -> PaddedTargets:
    """Scale each image's `unit_boxes` to the size of `inputs` (B, H, W, C), and pad them to at least `min_rows`."""
    table = np.zeros((len(unit_boxes), max(1, min_rows, *map(len, unit_boxes)), 7), np.float32)
    for rows, boxes in zip(table, unit_boxes, strict=True):
        xyxy = boxes.scale((inputs.shape[2], inputs.shape[1])).xyxy
        rows[: len(boxes)] = np.column_stack([xyxy, boxes.class_id, ~boxes.ignore, boxes.ignore])
    padded = torch.from_numpy(table).to(inputs.device, non_blocking=True)
    return PaddedTargets(padded[..., :4], padded[..., 4].long(), padded[..., 5].bool(), padded[..., 6].bool())
