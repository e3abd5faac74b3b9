"""Per-step augmentation for end-to-end detectors, on the device that holds the pixels."""

from dataclasses import replace

import numpy as np
from torch import Tensor
from torchvision.transforms import v2

from gramsld_ray.data.augmentation import GREY, MAX_ZOOM
from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.base import BranchDetections

_MAX_AXIS_SCALE = 1.08
_MAX_SHIFT = 0.05
# Hue is kept, since it distinguishes classes.
_COLOUR_JITTER = v2.ColorJitter(brightness=0.25, contrast=0.25, saturation=0.25)


def augment_batch(
    batch: list[tuple[Tensor, BranchDetections]], flip: bool, rng: np.random.Generator
) -> list[tuple[Tensor, BranchDetections]]:
    """Jitter, zoom, shift and, with `flip`, randomly flip each (H, W, 3) image and its normalised targets.

    All outputs have the first image's shape. Batches are random, so training sees every shape.
    """
    first = batch[0][0]
    background = first.new_tensor(GREY).expand_as(first)
    return [_augment_example(rgb, targets, background, flip and rng.random() < 0.5, rng) for rgb, targets in batch]


def _augment_example(
    rgb: Tensor, targets: BranchDetections, background: Tensor, flip: bool, rng: np.random.Generator
) -> tuple[Tensor, BranchDetections]:
    output_wh = np.array(background.shape[1::-1])
    zoom_xy = MAX_ZOOM ** rng.uniform(-1, 1) * _MAX_AXIS_SCALE ** rng.uniform(-1, 1, 2)
    size_wh = np.round(zoom_xy * rgb.shape[1::-1]).astype(int)
    shift_xy = _MAX_SHIFT * np.minimum(output_wh, size_wh) * rng.uniform(-1, 1, 2)
    corner_xy = np.round((output_wh - size_wh) * rng.random(2) + shift_xy).astype(int)

    image = v2.functional.resize(_COLOUR_JITTER(rgb.permute(2, 0, 1)), size_wh[::-1].tolist())
    image = (v2.functional.horizontal_flip(image) if flip else image).permute(1, 2, 0)
    # Unlike `RandomAffine`, pasting needs no host-to-device copy, which would synchronise the GPU.
    (left, top), (x, y) = corner_xy.clip(min=0), corner_xy
    right, bottom = np.minimum(corner_xy + size_wh, output_wh)
    output = background.clone()
    output[top:bottom, left:right] = image[top - y : bottom - y, left - x : right - x]

    def transform_boxes(boxes: Detections) -> Detections:
        if flip:
            boxes = replace(boxes, xyxy=boxes.scale((-1, 1), (1, 0)).xyxy[:, [2, 1, 0, 3]])
        return boxes.scale(size_wh / output_wh, corner_xy / output_wh).clip_to_unit_square()

    return output, (transform_boxes(targets[0]), transform_boxes(targets[1]))
