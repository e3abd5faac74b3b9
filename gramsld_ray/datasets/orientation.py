"""Conversion from a label file's coordinate frame to the upright pixels of the image."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import ImageHeader
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.datasets.formats.raw import RawImage


def is_in_stored_orientation(images: Iterable[tuple[RawImage, ImageHeader]], always_upright: bool) -> bool:
    """Whether a file's boxes were drawn without regard to EXIF rotation.

    Some tools declare the stored size but draw upright, so boxes that fit only one of the two frames decide.
    """
    sideways = ((raw.boxes, header) for raw, header in images if raw.size_wh == header.stored_wh != header.size_wh)
    votes = [_is_within(boxes, header.stored_wh) - _is_within(boxes, header.size_wh) for boxes, header in sideways]
    return bool(votes) and not always_upright and sum(votes) >= 0


def transform_to_upright(
    image: RawImage, header: ImageHeader, name: str, is_stored_frame: bool, warnings: WarningCollector
) -> Detections | None:
    """Return the boxes of `image` in upright pixels of `header`, or None if the declared size contradicts it.

    `is_stored_frame` is the result of `is_in_stored_orientation` for the label file.
    """
    boxes = image.boxes.to_pixels(header.size_wh) if image.in_fractions else image.boxes
    declared_wh = image.size_wh or header.size_wh
    if is_stored_frame and header.orientation != 1 and declared_wh == header.stored_wh:
        warnings.add("Boxes that seem drawn without the image's EXIF rotation were rotated with it", name)
        boxes = _apply_exif_orientation(boxes, header)
    elif declared_wh == header.stored_wh != header.size_wh:
        warnings.add("The stated size ignores the image's EXIF rotation; the boxes were taken as upright", name)
    elif declared_wh != header.size_wh:
        sizes = "{} (stated {}×{}, actual {}×{})".format(name, *declared_wh, *header.size_wh)
        if not has_same_aspect_ratio(declared_wh, header.size_wh):
            warnings.add("Labels were left out because their size contradicts the image", sizes)
            return None
        warnings.add("Boxes drawn on a resized copy were scaled to the image", sizes)
        boxes = boxes.scale(np.divide(header.size_wh, declared_wh))
    return boxes


def clip_to_images(images: Sequence[LabelledImage], warnings: WarningCollector) -> tuple[Detections, list[int]]:
    """Return the concatenated boxes of `images`, clipped and without empty ones, and the count for each image."""
    boxes, box_counts = Detections.concat([image.boxes for image in images]), [len(image.boxes) for image in images]
    rows = np.repeat(np.arange(len(images)), box_counts)
    limits = np.array([image.size_wh * 2 for image in images]).reshape(-1, 4)
    boxes = replace(boxes, xyxy=boxes.xyxy.clip(0, limits[rows]))
    usable = boxes.xywh[:, 2:].min(axis=1) > 0
    affected_names = (images[row].name for row in np.unique(rows[~usable]).tolist())
    warnings.add("Boxes of zero size, or wholly outside the image, were left out of", *affected_names)
    return boxes[usable], np.bincount(rows[usable], minlength=len(images)).tolist()


def has_same_aspect_ratio(a_wh: tuple[int, int], b_wh: tuple[int, int]) -> bool:
    """Whether `a_wh` is a resized `b_wh`, within one pixel of rounding."""
    return abs(a_wh[0] * b_wh[1] - a_wh[1] * b_wh[0]) <= max(*a_wh, *b_wh)


def _is_within(boxes: Detections, size_wh: tuple[int, int]) -> int:
    # A box can also overshoot slightly in the correct frame.
    return int((boxes.xyxy[:, 2:] <= np.multiply(size_wh, 1.02)).all())


def _apply_exif_orientation(boxes: Detections, header: ImageHeader) -> Detections:
    corners = boxes.xyxy.reshape(-1, 2, 2)
    if header.orientation >= 5:
        corners = corners[..., ::-1]
    mirrored_xy = [header.orientation in (2, 3, 6, 7), header.orientation in (3, 4, 7, 8)]
    corners = np.where(mirrored_xy, np.subtract(header.size_wh, corners), corners)
    return replace(boxes, xyxy=np.sort(corners, axis=1).reshape(-1, 4))
