"""The shape elements of Pascal VOC and its dialects: roLabelImg, Roboflow, DIOR, FAIR1M and the web LabelMe."""

import math
import re
from xml.etree.ElementTree import Element

from gramsld_ray.datasets.formats.geometry import Points, compute_rectangle_corners, convert_cxcywh
from gramsld_ray.datasets.formats.schema import parse_numbers
from gramsld_ray.datasets.formats.syntax import get_child_texts
from gramsld_ray.errors import GramsldError

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")

_SHAPE_PATHS = ("bndbox", "robndbox", "rotated_bndbox", "polygon", "segm/box", "points", "bbox", "box")
"""In order of precedence: Roboflow writes both a polygon and its box."""
_VERTEX_X_TAG = re.compile(r"x(\d+|_[a-z]+_[a-z]+)")


def parse_outlines(element: Element, rotation_degrees: float, position: str) -> list[Points]:
    """The outlines in an `<object>`: usually one, but some tools put all boxes of a class in one element."""
    for path in _SHAPE_PATHS:
        if shapes := [shape for shape in element.findall(path) if "".join(shape.itertext()).strip()]:
            outlines = [_parse_outline(shape, rotation_degrees, position) for shape in shapes]
            # Several polygons are the visible parts of one object.
            return [[point for outline in outlines for point in outline]] if path == "polygon" else outlines
    raise GramsldError(f"{position} has no <bndbox>, <robndbox> or <polygon>; other shape elements are unsupported.")


def _parse_outline(shape: Element, rotation_degrees: float, position: str) -> Points:
    values = get_child_texts(shape)
    if "cx" in values:
        # `angle` is clockwise.
        *cxcywh, angle = parse_numbers(values, ("cx", "cy", "w", "h"), position, "angle")
        if abs(angle) > 2 * math.pi + 1e-3:
            raise GramsldError(f"{position}: `angle` should be in radians, at most 2π, but is {angle:g}.")
        return compute_rectangle_corners(convert_cxcywh(*cxcywh), math.degrees(angle))
    if not values.keys() & set(CORNER_TAGS) and (vertices := _parse_vertices(shape, position)):
        return vertices
    return compute_rectangle_corners(parse_numbers(values, CORNER_TAGS, position), rotation_degrees)


def _parse_vertices(shape: Element, position: str) -> Points:
    """Parse `<pt><x/><y/></pt>`, `<point>x,y</point>`, or pairs such as `<x1/><y1/>`."""
    pairs = []
    for child in shape:
        if child.tag in ("pt", "point"):
            fields = get_child_texts(child) or dict(zip("xy", (child.text or "").split(","), strict=False))
            pairs.append(parse_numbers(fields, ("x", "y"), position))
    values = get_child_texts(shape)
    x_tags = filter(_VERTEX_X_TAG.fullmatch, values)
    return [(x, y) for x, y in pairs or (parse_numbers(values, (tag, f"y{tag[1:]}"), position) for tag in x_tags)]
