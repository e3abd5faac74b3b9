"""Thumbnails and heat maps, as data URIs."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gramsld_ray.data.images import UnreadableImageError, read_image
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location

_SIDE, _CROP_SIDE = 400, 176
_CROP_CONTEXT = 1.4
_CROP_PIXELS = 1_000_000
_MAX_BOXES = 100
_HEAT_SIDE = 256


@dataclass(frozen=True)
class Thumbnail:
    name: str
    uri: str
    size_wh: tuple[int, int]
    boxes: list[tuple[int, list[float]]]
    """Each box's class, and its x, y, width and height in the thumbnail's pixels."""


def render_thumbnail(directory: Location, image: LabelledImage, class_id: int | None = None) -> Thumbnail | None:
    """The image, or a crop around a box of `class_id`. None if the image can no longer be read."""
    try:
        rgb = Image.fromarray(read_image(directory / image.name, _SIDE**2 if class_id is None else _CROP_PIXELS).rgb)
    except UnreadableImageError:
        return None
    boxes, side = image.boxes.scale(np.divide(rgb.size, image.size_wh)), _SIDE
    boxes = boxes[:_MAX_BOXES] if class_id is None else boxes[boxes.class_id == class_id][:1]
    window = np.array([0.0, 0.0, *rgb.size])
    if class_id is not None:
        centre, radius = boxes.xyxy.reshape(2, 2).mean(axis=0), boxes.xywh[0, 2:].max() * _CROP_CONTEXT / 2
        window, side = np.concatenate([centre - radius, centre + radius]).clip(0, window[[2, 3, 2, 3]]), _CROP_SIDE
    extent = window[2:] - window[:2]
    width, height = np.ceil(extent * side / extent.max() - 1e-6).astype(int).tolist()
    left, top, right, bottom = window.tolist()
    resized = rgb.resize((width, height), box=(left, top, right, bottom), reducing_gap=2)
    scale = np.divide(resized.size, extent)
    boxes = boxes.scale(scale, -window[:2] * scale)
    rows = list(zip(boxes.class_id.tolist(), boxes.xywh.round(1).tolist(), strict=True))
    return Thumbnail(image.name, _encode_data_uri(resized, "jpeg"), resized.size, rows)


def render_heat_maps(grams: Sequence[Sequence[float]]) -> list[tuple[str, float]]:
    """The (URI, mean) before and after training, on one colour scale. A row of `grams` holds both matrices."""
    if not grams:
        return []
    channels = math.isqrt(len(grams[0]) // 2)
    matrices = np.mean(grams, axis=0).reshape(2, channels, channels)
    levels = (255 * matrices / max(np.quantile(matrices, 0.99), 1e-9)).clip(0, 255).astype(np.uint8)
    return [(_encode_heat_map(image), float(values.mean())) for image, values in zip(levels, matrices, strict=True)]


def _encode_heat_map(levels: NDArray[np.uint8]) -> str:
    bgr = cv2.applyColorMap(levels[:_HEAT_SIDE, :_HEAT_SIDE], cv2.COLORMAP_INFERNO)
    return _encode_data_uri(Image.fromarray(bgr[..., ::-1]), "png")


def _encode_data_uri(image: Image.Image, image_format: str) -> str:
    content = io.BytesIO()
    image.save(content, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"
