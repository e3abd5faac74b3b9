"""CVAT's XML 1.1, for images and for video."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from pydantic import BaseModel, NonNegativeInt

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import WarningCollector, truncate_text
from gramsld_ray.data.storage import Location
from gramsld_ray.data.video import format_frame_name, is_video
from gramsld_ray.datasets.formats import geometry
from gramsld_ray.datasets.formats.geometry import Points
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawLabels, Shape
from gramsld_ray.datasets.formats.schema import Point, Side, Text, parse_numbers, validate_field, validate_model
from gramsld_ray.datasets.formats.syntax import add_children, format_decimal, get_child_texts, serialise_xml
from gramsld_ray.errors import GramsldError

LABEL_LIST = "cvat-labels.json"

_WITHOUT_AREA = ("points", "skeleton", "polyline", "tag")
_FRAME_NAME = re.compile(r"(?:^|[/\\])frame_([0-9]{6,9})(?:\.\w+)?$", re.IGNORECASE)
_CUBOID_CORNERS = [f"{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br")]
_CORNER_KEYS, _MASK_KEYS = ("xtl", "ytl", "xbr", "ybr"), ("left", "top", "width", "height")
_LABEL_TYPE = "any"
"""The Raw editor requires a type. This one allows every drawing tool."""
_DIFFICULT = {"name": "difficult", "mutable": False, "input_type": "checkbox", "default_value": "false"}


class _Size(BaseModel):
    width: Side = 0
    height: Side = 0


class _Image(_Size):
    name: Text


class _TrackedShape(BaseModel):
    frame: NonNegativeInt
    outside: bool = False


def parse_frame_index(name: str) -> int | None:
    """The decode index in CVAT's name for a video frame, such as `frame_000030.PNG`; None for any other name."""
    return int(match[1]) if (match := _FRAME_NAME.search(name)) else None


def parse_cvat(root: Element, source_name: str, warnings: WarningCollector) -> RawLabels:
    """Parse the `<annotations>` element `root` of the file `source_name`."""
    labels = map(get_child_texts, root.findall("meta//labels/label"))
    classes = [label.get("name", "") for label in labels if label.get("type") not in _WITHOUT_AREA]
    builder = AnnotationBuilder(source_name, warnings, classes)
    videos = {text for source in root.findall("meta//source") if is_video(text := (source.text or "").strip())}
    video = min(videos) if len(videos) == 1 else None
    images = root.findall("image")
    name_counts = Counter(image.get("name") for image in images)
    for number, element in enumerate(images, 1):
        image = validate_model(_Image, element.attrib, f"{source_name}, <image> {number}")
        position = f"{source_name}, <image> {truncate_text(image.name)}"
        shapes = [_parse_shape(shape, shape, f"{position}, shape {n}") for n, shape in enumerate(element, 1)]
        name, alias = image.name, ""
        if name_counts[name] > 1 and element.get("subset"):
            name = f"{element.get('subset')}/{name}"
        elif video and (frame_index := parse_frame_index(name)) is not None:
            alias = format_frame_name(video, frame_index)
        status = element.get("status")
        if not status and shapes and all(shape.get("source") in ("auto", "file") for shape in element):
            warnings.add("Boxes that were imported into CVAT and left unchanged count as checked by an annotator", name)
        builder.add(name, (image.width, image.height), shapes, status, alias)
    is_project, has_tracks = len(root.findall("meta/project/tasks/task")) > 1, root.find("track") is not None
    if is_project and has_tracks:
        raise GramsldError(f"{source_name} holds the tracks of several tasks; export each task by itself.")
    if is_project and videos:
        warnings.add("Frames in a project export are not matched to videos; export each task by itself", source_name)
    if has_tracks:
        _collect_tracks(root, video, builder)
    # A job export has no <source>. The mode of a task made from image files is `annotation`.
    is_image_task = not video and root.findtext("meta//mode", "").strip() == "annotation"
    return replace(builder.build(), cvat_video=None if is_project or is_image_task else video or "")


def _collect_tracks(root: Element, video: str | None, builder: AnnotationBuilder) -> None:
    """CVAT writes out the frames between key frames too. A frame that no track mentions is not labelled."""
    source_name = builder.source_name
    size = validate_model(_Size, get_child_texts(root.find("meta//original_size")), f"{source_name}, <original_size>")
    frames: dict[int, list[Shape]] = defaultdict(list)
    for track_number, track in enumerate(root.findall("track"), 1):
        for number, element in enumerate((child for child in track if child.tag != "track"), 1):
            position = f"{source_name}, <track> {track_number}, shape {number}"
            tracked = validate_model(_TrackedShape, element.attrib, position)
            frames[tracked.frame] += [] if tracked.outside else [_parse_shape(element, track, position)]
    for frame, shapes in sorted(frames.items()):
        alias = format_frame_name(video, frame) if video else ""
        builder.add(f"frame_{frame:06}.png", (size.width, size.height), shapes, alias=alias)


def _parse_shape(element: Element, owner: Element, position: str) -> Shape:
    """`owner` has the label and the group: it is the shape's track, or the shape itself."""
    values = {(each.get("name") or "").lower(): (each.text or "").strip().lower() for each in element}
    ignore = any(values.get(name) in ("true", "1") for name in ("difficult", "iscrowd", "is_crowd"))
    group_id = owner.get("group_id", "").strip()
    outline = _parse_outline(element, position)
    return Shape(owner.get("label", ""), outline, ignore, group_id=None if group_id in ("", "0") else group_id)


def _parse_outline(element: Element, position: str) -> Points:
    values = element.attrib
    if element.tag == "box":
        *xyxy, rotation = parse_numbers(values, _CORNER_KEYS, position, "rotation")
        return geometry.compute_rectangle_corners(xyxy, rotation)
    if element.tag == "ellipse":
        return geometry.compute_ellipse_bounds(*parse_numbers(values, ("cx", "cy", "rx", "ry"), position, "rotation"))
    if element.tag == "mask":
        return geometry.compute_rectangle_corners(geometry.convert_xywh(*parse_numbers(values, _MASK_KEYS, position)))
    pairs: list[Any] = []
    if element.tag == "polygon":
        pairs = [pair.split(",") for pair in values.get("points", "").split(";")]
    elif element.tag == "cuboid" and "xtl1" in values:
        pairs = [(values.get(f"x{corner}"), values.get(f"y{corner}")) for corner in _CUBOID_CORNERS]
    return validate_field(list[Point], {"points": pairs}, "points", position)


def write_cvat(out: Location, classes: Sequence[str], images: Iterable[LabelledImage], count: int) -> None:
    """Write `annotations.xml` for `count` images, and the label list for the task's Raw editor, under `out`."""
    difficult = _DIFFICULT | {"values": ["false"]}
    specification = [{"name": name, "type": _LABEL_TYPE, "attributes": [difficult]} for name in classes]
    (out / LABEL_LIST).write(json.dumps(specification, indent=2, ensure_ascii=False).encode())
    meta = Element("meta")
    labels = SubElement(add_children(SubElement(meta, "task"), size=count, mode="annotation"), "labels")
    for name in classes:
        attributes = SubElement(add_children(SubElement(labels, "label"), name=name, type=_LABEL_TYPE), "attributes")
        add_children(SubElement(attributes, "attribute"), **_DIFFICULT, values="false")
    with (out / "annotations.xml").open_writer() as stream:
        stream.write(b'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n')
        stream.write(serialise_xml(meta, 1))
        for number, image in enumerate(images):
            stream.write(serialise_xml(_build_image_element(number, image, classes), 1))
        stream.write(b"</annotations>\n")


def _build_image_element(number: int, image: LabelledImage, classes: Sequence[str]) -> Element:
    width, height = map(str, image.size_wh)
    # CVAT drops `status`, so it survives only in a file that has not been through the tool.
    element = Element("image", id=str(number), name=image.name, width=width, height=height, status=image.status)
    source = "manual" if image.status == "human" else "auto"
    for xyxy, class_id, ignore in zip(image.boxes.xyxy, image.boxes.class_id, image.boxes.ignore, strict=True):
        sides = {side: format_decimal(value, 6) for side, value in zip(_CORNER_KEYS, xyxy, strict=True)}
        box = SubElement(element, "box", {"label": classes[class_id], "source": source, "occluded": "0", **sides})
        if ignore:
            SubElement(box, "attribute", name="difficult").text = "true"
    return element
