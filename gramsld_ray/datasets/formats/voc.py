"""Pascal VOC: an XML file for each image. Its dialects differ mostly in their shape elements."""

import posixpath
from collections.abc import Iterable, Sequence
from typing import Annotated
from xml.etree.ElementTree import Element, SubElement

from pydantic import AliasChoices, BaseModel, Field

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, Shape
from gramsld_ray.datasets.formats.schema import Flag, Number, Side, Text, validate_field, validate_model
from gramsld_ray.datasets.formats.syntax import add_children, format_decimal, get_child_texts, serialise_xml
from gramsld_ray.datasets.formats.voc_shapes import CORNER_TAGS, parse_outlines
from gramsld_ray.errors import GramsldError

LABEL_MAP = "labelmap.txt"

_COORDINATE_TAGS = ("bndbox", "robndbox", "polygon", "box", "bbox", "xmin", "x1", "pt")


class _Size(BaseModel):
    width: Annotated[Side, Field(validation_alias=AliasChoices("width", "ncols"))] = 0
    height: Annotated[Side, Field(validation_alias=AliasChoices("height", "nrows"))] = 0


class _Object(BaseModel):
    name: Text
    difficult: Flag = False
    rotation: Number = 0
    """CVAT's, in degrees about the centre."""


def parse_label_map(text: str) -> list[str]:
    """Lines are `name:colour:parts:actions`. The background is listed for masks, and is no class."""
    names = (line.rsplit(":", 3)[0] for line in text.splitlines() if not line.startswith("#"))
    return [name for name in names if name.strip() != "background"]


def collect_voc(root: Element, source_name: str, builder: AnnotationBuilder) -> None:
    """Add the image of `root`, the `<annotation>` element of the file `source_name`, to `builder`."""
    fields = get_child_texts(root)
    size_fields = get_child_texts(root.find("size")) or get_child_texts(root.find("imagesize"))
    size = validate_model(_Size, size_fields, f"{source_name}, <size>")
    elements = [*root.findall("object"), *root.findall("objects/object")]
    if not elements and any(element.tag in _COORDINATE_TAGS for element in root.iter()):
        raise GramsldError(f"{source_name} is in an unsupported XML dialect: coordinates outside <object> elements.")
    shapes = []
    for number, element in enumerate(elements, 1):
        position = f"{source_name}, <object> {number}"
        extras = {pair.get("name"): pair.get("value", 0) for pair in map(get_child_texts, element.iter("attribute"))}
        values = get_child_texts(element.find("possibleresult")) | get_child_texts(element)
        if "deleted" in values and validate_field(Flag, values, "deleted", position):
            continue
        entry = validate_model(_Object, {"rotation": extras.get("rotation", 0)} | values, position)
        # CVAT exports a group to LabelMe XML as one object and its parts.
        parts = get_child_texts(element.find("parts"))
        group_id = parts.get("ispartof") or (values.get("id") if "hasparts" in parts else None)
        outlines = parse_outlines(element, entry.rotation, position)
        shapes += [Shape(entry.name, outline, entry.difficult, group_id=group_id) for outline in outlines]
    # labelImg marks an image that an annotator has checked.
    status = "human" if root.get("verified") == "yes" else fields.get("status")
    alias = fields.get("filename") or root.findtext("source/filename", "").strip()
    builder.add(source_name, (size.width, size.height), shapes, status, alias=alias)


def write_voc(out: Location, classes: Sequence[str], images: Iterable[LabelledImage]) -> None:
    """Write one XML file per image under `out`. Image names must differ in more than their suffix."""
    (out / LABEL_MAP).write("".join(f"{name}:::\n" for name in classes).encode())
    stems = []
    for image in images:
        stems.append(stem := posixpath.splitext(image.name)[0])
        root = add_children(Element("annotation"), folder="JPEGImages", filename=image.name, status=image.status)
        add_children(SubElement(root, "size"), width=image.size_wh[0], height=image.size_wh[1], depth=3)
        for xyxy, class_id, ignore in zip(image.boxes.xyxy, image.boxes.class_id, image.boxes.ignore, strict=True):
            element = SubElement(root, "object")
            add_children(element, name=classes[class_id], pose="Unspecified", truncated=0, difficult=int(ignore))
            sides = {side: format_decimal(value, 6) for side, value in zip(CORNER_TAGS, xyxy, strict=True)}
            add_children(SubElement(element, "bndbox"), **sides)
        (out / f"Annotations/{stem}.xml").write(serialise_xml(root))
    (out / "ImageSets/Main/default.txt").write("".join(f"{stem}\n" for stem in stems).encode())
