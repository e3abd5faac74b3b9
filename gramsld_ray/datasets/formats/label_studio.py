"""Label Studio's JSON tasks. Only a submitted annotation counts as human labels."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from PIL import ImageColor
from pydantic import AliasChoices, BaseModel, Field

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats import geometry
from gramsld_ray.datasets.formats.geometry import Points
from gramsld_ray.datasets.formats.label_studio_media import IMAGE_NAME_KEY, TaskMedia
from gramsld_ray.datasets.formats.label_studio_tracks import collect_tracks, parse_track
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawLabels, Shape
from gramsld_ray.datasets.formats.schema import Number, Point, Side, Text, parse_numbers, validate_field, validate_model
from gramsld_ray.datasets.formats.syntax import serialise_xml
from gramsld_ray.errors import GramsldError

CONFIG = "config.xml"

_DIFFICULT = "difficult"
_REGION_KEYS = {"x", "points", "rle", "vertices", "sequence", "imageDataURL"}


class _Result(BaseModel):
    id: Text | None = None
    type: str
    to_name: str | None = None
    item_index: int | None = None
    value: dict[str, Any] = {}
    original_width: Side = 0
    original_height: Side = 0
    score: Number | None = None
    meta: Any = None


class _Annotation(BaseModel):
    result: list[_Result] | None
    cancelled: Annotated[bool | None, Field(validation_alias=AliasChoices("was_cancelled", "skipped"))] = None
    ground_truth: bool | None = None
    updated_at: Any = None
    id: Any = None
    parent_prediction: Any = None
    lead_time: Any = None

    @property
    def is_submitted(self) -> bool:
        """The action "Create Annotations From Predictions" creates annotations without a `lead_time`."""
        return not self.cancelled and not (self.parent_prediction and self.lead_time is None)

    @property
    def regions(self) -> list[_Result]:
        return [result for result in self.result or [] if result.value.keys() & _REGION_KEYS]

    @property
    def precedence(self) -> tuple[bool, str, int]:
        """Of several annotations of one image, the greatest is used."""
        return bool(self.ground_truth), str(self.updated_at or ""), self.id if isinstance(self.id, int) else 0


class _Version(NamedTuple):
    """The regions of one annotation on one image or video."""

    annotation: _Annotation
    results: list[_Result]
    position: str


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: Annotated[list[_Annotation], Field(validation_alias=AliasChoices("annotations", "completions"))] = []
    predictions: list[Any] = []
    """An export lists only their ids."""


def convert_to_task(document: dict[str, Any], source_name: str) -> dict[str, Any]:
    """Return the task of a file in target storage, which is a task, or one annotation with its task nested in it."""
    if isinstance(document.get("data"), dict):
        return document
    if not isinstance(task := document["task"], dict):
        raise GramsldError(f"{source_name} is an annotation whose `task` has no `data`; export the project as JSON.")
    return {"data": task.get("data"), "annotations": [document]}


def parse_label_studio(tasks: Mapping[str, Any], source_name: str, warnings: WarningCollector) -> RawLabels:
    """`tasks` maps the position of each task, for messages, to its document."""
    parsed = {position: validate_model(_Task, entry, position) for position, entry in tasks.items()}
    annotations = (annotation for task in parsed.values() for annotation in task.annotations)
    target_names = {region.to_name for annotation in annotations for region in annotation.regions}
    submitted: dict[str, list[_Version]] = {}
    predicted: dict[str, _Version] = {}
    for position, task in parsed.items():
        media = TaskMedia(task.data, position)
        names = media.list_labelled_names(target_names)
        for name in names:
            submitted.setdefault(name, [])
        for annotation in task.annotations:
            if annotation.is_submitted:
                for name, version in _split_by_media(annotation, media, names).items():
                    submitted.setdefault(name, []).append(version)
        if task.predictions and isinstance(task.predictions[-1], dict):
            prediction = validate_model(_Annotation, task.predictions[-1], f"{position}, prediction")
            if not any(annotation.is_submitted for annotation in task.annotations):
                predicted |= _split_by_media(prediction, media, names)
    builder = AnnotationBuilder(source_name, warnings)
    for name in submitted | predicted:
        versions = submitted.get(name, [])
        if len(versions) > 1:
            warnings.add("Of several annotations, the ground truth or else the latest was taken", name)
        if versions:
            versions.sort(key=lambda version: version.annotation.precedence)
            _collect_version(builder, name, versions[-1], "human")
        elif name in predicted:
            _collect_version(builder, name, predicted[name], "doubtful")
        else:
            warnings.add("Tasks that were skipped or never submitted count as unlabelled", name)
    return builder.build()


def _split_by_media(annotation: _Annotation, media: TaskMedia, names: list[str]) -> dict[str, _Version]:
    """The part of `annotation` on each image or video. Each of `names` gets one, even if it has no regions."""
    results: dict[str, list[_Result]] = {name: [] for name in names}
    for result in annotation.regions:
        results.setdefault(media.get_name(result.to_name, result.item_index), []).append(result)
    return {name: _Version(annotation, regions, media.position) for name, regions in results.items()}


def _collect_version(builder: AnnotationBuilder, name: str, version: _Version, status: str) -> None:
    # A shape and its class may be two results with one id.
    regions: dict[object, list[_Result]] = {}
    for index, result in enumerate(version.results):
        regions.setdefault((result.id or index, str(result.value.get("x"))), []).append(result)
    is_video = any("sequence" in result.value for result in version.results)
    size_wh = next(((r.original_width, r.original_height) for r in version.results if r.original_width >= 1), (0, 0))
    in_fractions = min(size_wh) < 1
    scale_xy = np.divide((1, 1) if in_fractions else size_wh, 100)
    shapes, tracks = [], []
    for number, parts in enumerate(regions.values(), 1):
        position = f"{version.position}, region {number}"
        value = {key: item for part in parts for key, item in part.value.items()}
        template = _describe_region(parts, value, status, position)
        if is_video:
            tracks.append(parse_track(template, value, position))
        else:
            kinds = {part.type.strip().lower().removesuffix("labels") for part in parts}
            shapes.append(template._replace(points=_parse_outline(kinds, value, *scale_xy, position=position)))
    if is_video:
        collect_tracks(builder, name, tracks, status)
    else:
        builder.add(name, size_wh, shapes, status, in_fractions=in_fractions)


def _describe_region(parts: list[_Result], value: dict[str, Any], status: str, position: str) -> Shape:
    """A region's class, flag and score, without its points."""
    label_list: Any = next((item for key, item in value.items() if key.endswith("labels") and item), [])
    labels = validate_field(list[Text], {"labels": label_list}, "labels", position)
    if len(labels) > 1:
        raise GramsldError(f"{position} has {len(labels)} classes, and a box can have only one.")
    tags = [part.meta.get("text") for part in parts if isinstance(part.meta, dict)] + [value.get("choices")]
    ignore = any(isinstance(tag, list) and _DIFFICULT in tag for tag in tags)
    score = 1.0 if status == "human" or parts[0].score is None else parts[0].score
    return Shape(labels[0] if labels else "", [], ignore, score)


def _parse_outline(kinds: set[str], value: dict[str, Any], scale_x: float, scale_y: float, *, position: str) -> Points:
    """`scale_x` and `scale_y` convert the percentages in `value` to the unit of the result."""
    if "rectangle" in kinds:
        x, y, width, height, rotation = parse_numbers(value, ("x", "y", "width", "height"), position, "rotation")
        xyxy = geometry.convert_xywh(x * scale_x, y * scale_y, width * scale_x, height * scale_y)
        return geometry.compute_rectangle_corners(xyxy, rotation, pivot=xyxy[:2])
    if "ellipse" in kinds:
        x, y, rx, ry, rotation = parse_numbers(value, ("x", "y", "radiusX", "radiusY"), position, "rotation")
        return geometry.compute_ellipse_bounds(x * scale_x, y * scale_y, rx * scale_x, ry * scale_y, rotation)
    points = validate_field(list[Point], value, "points", position) if "polygon" in kinds else []
    return [(x * scale_x, y * scale_y) for x, y in points]


def write_label_studio(out: Location, classes: Sequence[str], images: Iterable[LabelledImage]) -> None:
    """Write tasks for images under `images/`, and the labelling configuration. Automatic boxes are predictions."""
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image", canRotate="false", strokeWidth="2")
    for number, name in enumerate(classes):
        # The default colours can be too similar to reveal a wrong class. The golden angle keeps hues apart.
        colour = ImageColor.getrgb(f"hsl({number * 137.5 % 360},85%,45%)")
        SubElement(labels, "Label", value=name, background=f"#{bytes(colour).hex()}")
    (out / CONFIG).write(serialise_xml(view))
    with (out / "tasks.json").open_writer() as stream:
        stream.write(b"[")
        for number, image in enumerate(images):
            stream.write((b",\n" if number else b"\n") + json.dumps(_build_task(image, classes)).encode())
        stream.write(b"\n]\n")


def _build_task(image: LabelledImage, classes: Sequence[str]) -> dict[str, Any]:
    url = f"/data/local-files/?d=images/{quote(image.name)}"
    task: dict[str, Any] = {"data": {"image": url, IMAGE_NAME_KEY: image.name}}
    boxes, is_human = image.boxes, image.status == "human"
    percents = replace(boxes, xyxy=boxes.xyxy * 100 / np.tile(image.size_wh, 2)).xywh.tolist()
    results = [
        {
            "id": f"box{row}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": int(image.size_wh[0]),
            "original_height": int(image.size_wh[1]),
            "image_rotation": 0,
            "value": dict(zip(("x", "y", "width", "height"), xywh, strict=True))
            | {"rotation": 0, "rectanglelabels": [classes[boxes.class_id[row]]]},
        }
        | ({} if is_human else {"score": round(float(boxes.score[row]), 6)})
        | ({"meta": {"text": [_DIFFICULT]}} if boxes.ignore[row] else {})
        for row, xywh in enumerate(percents)
    ]
    if is_human:
        task["annotations"] = [{"result": results}]
    elif results:
        score = round(float(boxes.score.min()), 6)
        task["predictions"] = [{"model_version": "gramsld", "score": score, "result": results}]
    return task
