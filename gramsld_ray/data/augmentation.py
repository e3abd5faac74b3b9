"""Seeded image augmentation. The boxes of an augmented image can be computed without its pixels."""

from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.detections import Detections

GREY = (124, 116, 104)
MAX_ZOOM = 1.4
_MOSAIC_PROBABILITY = 0.5


class Augmentation(NamedTuple):
    """A random zoom, shift and colour jitter of an image, or a 2 × 2 mosaic of four such variants."""

    seed: int
    flip: bool = False
    """Flip horizontally."""
    rotate: bool = False
    """Transpose the result. After `flip`, this is a 90° rotation."""

    def _sample_tiles(self) -> list[tuple[NDArray[np.float64], ...]]:
        """Return each tile's normalised (start_xy, end_xy, zoom_xy, shift_xy): point p moves to zoom × p + shift."""
        rng = np.random.default_rng([self.seed, 0])
        is_mosaic = rng.random() < _MOSAIC_PROBABILITY
        spans = [pairwise([0.0, *rng.uniform(0.3, 0.7, int(is_mosaic)), 1.0]) for _ in "xy"]
        tiles: list[tuple[NDArray[np.float64], ...]] = []
        for start_xy, end_xy in map(np.transpose, product(*spans)):
            zoom_xy = np.exp(rng.uniform(-1, 1) * np.log(MAX_ZOOM) + rng.uniform(-0.08, 0.08, 2))
            shift_xy = start_xy + (end_xy - start_xy - zoom_xy) * rng.random(2) + rng.uniform(-0.05, 0.05, 2)
            if self.flip:
                zoom_xy[0], shift_xy[0] = -zoom_xy[0], start_xy[0] + end_xy[0] - shift_xy[0]
            tiles.append((start_xy, end_xy, zoom_xy, shift_xy))
        return tiles

    def transform_image(self, rgb: NDArray[np.uint8], size_wh: tuple[int, int]) -> NDArray[np.uint8]:
        """Augment `rgb` (H, W, 3). The result has size `size_wh`, or its transpose with `rotate`."""
        output, colour_rng = np.empty((*size_wh[::-1], 3), np.uint8), np.random.default_rng([self.seed, 1])
        for start_xy, end_xy, zoom_xy, shift_xy in self._sample_tiles():
            width, height = np.maximum(np.round(np.abs(zoom_xy) * size_wh), 1).astype(int)
            zoomed = jitter_colour(resize_image(rgb, (width, height)), colour_rng)
            tile = tuple(map(slice, *np.round([start_xy * size_wh, end_xy * size_wh]).astype(int)[:, ::-1]))
            output[tile] = warp_image(zoomed, zoom_xy * size_wh / (width, height), shift_xy * size_wh, size_wh)[tile]
        return np.ascontiguousarray(output.swapaxes(0, 1)) if self.rotate else output

    def transform_boxes(self, boxes: Detections) -> Detections:
        """Map normalised `boxes` to the augmented image. Objects that a tile truncates may become ignore regions."""
        parts = []
        for start_xy, end_xy, zoom_xy, shift_xy in self._sample_tiles():
            size_xy = end_xy - start_xy
            in_tile = boxes.scale(zoom_xy / size_xy, (shift_xy - start_xy) / size_xy)
            in_tile = replace(in_tile, xyxy=np.sort(in_tile.xyxy.reshape(-1, 2, 2), axis=1).reshape(-1, 4))
            parts.append(in_tile.clip_to_unit_square().scale(size_xy, start_xy))
        boxes = Detections.concat(parts)
        return replace(boxes, xyxy=boxes.xyxy[:, [1, 0, 3, 2]]) if self.rotate else boxes


def resize_image(rgb: NDArray[np.uint8], size_wh: tuple[int, int]) -> NDArray[np.uint8]:
    """Resize `rgb` (H, W, 3) to `size_wh`: area interpolation if the width shrinks, otherwise bicubic."""
    interpolation = cv2.INTER_AREA if size_wh[0] < rgb.shape[1] else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(rgb, size_wh, interpolation=interpolation))


def warp_image(
    rgb: NDArray[np.uint8], zoom_xy: NDArray[np.float64], shift_xy: NDArray[np.float64], size_wh: tuple[int, int]
) -> NDArray[np.uint8]:
    """Map pixel p of `rgb` to `zoom_xy` × p + `shift_xy`, in an image of `size_wh` padded with `GREY`."""
    # Box coordinates start at a pixel's corner, and OpenCV's at its centre.
    matrix = np.column_stack([np.diag(zoom_xy), shift_xy + (zoom_xy - 1) / 2])
    return np.asarray(cv2.warpAffine(rgb, matrix, size_wh, borderValue=GREY))


def jitter_colour(rgb: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Randomise brightness, contrast, saturation and white balance. Hue is kept, since it distinguishes classes."""
    gain, contrast, saturation = np.exp(rng.uniform(-0.25, 0.25, 3))
    mixing = saturation * np.eye(3) + (1 - saturation) / 3
    gains = gain * np.exp(rng.uniform(-0.05, 0.05, (3, 1)))
    return np.asarray(cv2.transform(rgb, gains * np.hstack([contrast * mixing, np.full((3, 1), 118 * (1 - contrast))])))
