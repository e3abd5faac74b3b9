"""LabelMe: a JSON file for each image."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, Field

from gramsld_ray.datasets.formats.geometry import Points, compute_ellipse_bounds
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, Shape
from gramsld_ray.datasets.formats.schema import Flag, Number, Point, Side, Text, is_placeholder, validate_model
from gramsld_ray.errors import GramsldError

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _Shape(BaseModel):
    label: Text
    points: list[Point]
    shape_type: str | None = None
    flags: dict[str, Any] | None = None
    difficult: Flag = False
    group_id: Any = None
    score: Number | None = None


class _File(BaseModel):
    shapes: list[_Shape]
    path: Annotated[str | None, Field(alias="imagePath")] = None
    width: Annotated[Side, Field(alias="imageWidth")] = 0
    height: Annotated[Side, Field(alias="imageHeight")] = 0


def collect_labelme(document: dict[str, Any], source_name: str, builder: AnnotationBuilder) -> None:
    """Add the image of `document`, the content of the file `source_name`, to `builder`."""
    file = validate_model(_File, document, source_name)
    shapes = []
    for index, shape in enumerate(file.shapes):
        # `__ignore__` is the class that LabelMe's examples give ignore regions; it names no class of object.
        label = "" if shape.label == "__ignore__" else shape.label
        ignore = bool(shape.difficult or (shape.flags or {}).get("difficult"))
        score = 1 if shape.score is None else shape.score
        # Unlike in CVAT, 0 is a group.
        group_id = None if is_placeholder(shape.group_id) else str(shape.group_id)
        shapes.append(Shape(label, _parse_outline(shape, f"{source_name}: `shapes[{index}]`"), ignore, score, group_id))
    builder.add(source_name, (file.width, file.height), shapes, alias=file.path or "")


def _parse_outline(shape: _Shape, position: str) -> Points:
    kind = (shape.shape_type or "polygon").strip().lower()
    if kind in _WITHOUT_AREA:
        return []
    if len(shape.points) < 2:
        raise GramsldError(f"{position} needs at least two points.")
    if kind == "circle":
        radius = math.dist(*shape.points[:2])
        return compute_ellipse_bounds(*shape.points[0], radius, radius)
    return shape.points
