"""The fields of a COCO file that are read."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from gramsld_ray.datasets.formats.schema import Number, Side, Text


class Category(BaseModel):
    id: Text
    name: Text
    supercategory: Any = None


class Image(BaseModel):
    id: Text
    file_name: Text
    width: Side = 0
    height: Side = 0
    status: Any = None


class Attributes(BaseModel):
    rotation: Number | None = None
    """CVAT's, in degrees about the centre of the box."""
    difficult: Any = None
    iscrowd: Any = None
    is_crowd: Any = None
    occluded: Any = None
    """CVAT writes it on every shape."""


class Annotation(BaseModel):
    id: Text | None = None
    image_id: Text
    category_id: Text
    bbox: list[Number] | None = None
    segmentation: Any = None
    """Validated only where it is needed: masks are most of a large file."""
    area: Any = None
    """Only evidence for the convention of `bbox`."""
    score: Number | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None
    difficult: bool | None = None
    attributes: Annotated[Attributes | None, BeforeValidator(lambda v: v if isinstance(v, dict) else None)] = None
