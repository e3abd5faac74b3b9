"""Conversions from the shapes in label files to points and boxes. Results have the unit of the arguments."""

import math
from collections.abc import Sequence

Points = Sequence[tuple[float, float]]
Xyxy = tuple[float, float, float, float]


def convert_xywh(x: float, y: float, width: float, height: float) -> Xyxy:
    """Return the xyxy of a box given by its top left corner and size."""
    return x, y, x + width, y + height


def convert_cxcywh(cx: float, cy: float, width: float, height: float) -> Xyxy:
    """Return the xyxy of a box given by its centre and size."""
    return cx - width / 2, cy - height / 2, cx + width / 2, cy + height / 2


def compute_enclosing_xyxy(points: Points) -> Xyxy:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def compute_rectangle_corners(xyxy: Sequence[float], degrees: float = 0, pivot: Sequence[float] = ()) -> Points:
    """Return the corners of `xyxy`, rotated clockwise by `degrees` about `pivot` (default: the centre)."""
    left, top, right, bottom = xyxy
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    if not degrees:
        return corners
    cx, cy = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return [(cx + (x - cx) * cos - (y - cy) * sin, cy + (x - cx) * sin + (y - cy) * cos) for x, y in corners]


def compute_ellipse_bounds(cx: float, cy: float, rx: float, ry: float, degrees: float = 0) -> Points:
    """Return two opposite corners of the box that encloses an ellipse with radii `rx`, `ry`, rotated by `degrees`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dx, dy = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return [(cx - dx, cy - dy), (cx + dx, cy + dy)]
