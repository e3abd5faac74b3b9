"""Apple's Create ML JSON: a list of images, whose boxes are a centre and a size in pixels."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from gramsld_ray.datasets.formats.geometry import compute_rectangle_corners, convert_cxcywh
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, Shape, make_sibling_alias
from gramsld_ray.datasets.formats.schema import Flag, Number, Text, validate_model

IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "path")
ANNOTATION_KEYS = ("annotations", "annotation")


class _Coordinates(BaseModel):
    x: Number
    y: Number
    width: Number
    height: Number


class _Annotation(BaseModel):
    label: Text
    coordinates: _Coordinates


class _Entry(BaseModel):
    image: Annotated[Text, Field(validation_alias=AliasChoices(*IMAGE_KEYS))]
    annotations: Annotated[list[_Annotation], Field(validation_alias=AliasChoices(*ANNOTATION_KEYS))]
    verified: Flag = False
    """labelImg's mark for an image that an annotator has checked."""


def is_createml(entries: list[Any]) -> bool:
    """Whether the first annotation in `entries` has `coordinates`, or images are listed without any."""
    images = (entry for entry in entries if isinstance(entry, dict) and entry.keys() & set(IMAGE_KEYS))
    lists = [image[key] for image in images for key in ANNOTATION_KEYS if isinstance(image.get(key), list)]
    first = next((annotations[0] for annotations in lists if annotations), None)
    return bool(lists) and (first is None or (isinstance(first, dict) and "coordinates" in first))


def collect_createml(entries: list[Any], source_name: str, builder: AnnotationBuilder) -> None:
    """Add each image in `entries`, the document of the file `source_name`, to `builder`."""
    for number, document in enumerate(entries, 1):
        entry = validate_model(_Entry, document, f"{source_name}, image {number}")
        shapes = []
        for annotation in entry.annotations:
            box = annotation.coordinates
            xyxy = convert_cxcywh(box.x, box.y, box.width, box.height)
            shapes.append(Shape(annotation.label, compute_rectangle_corners(xyxy)))
        status = "human" if entry.verified else None
        builder.add(entry.image, (0, 0), shapes, status, make_sibling_alias(entry.image, source_name))
