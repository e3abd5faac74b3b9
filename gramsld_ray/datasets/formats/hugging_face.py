"""The `metadata.jsonl` of a Hugging Face `ImageFolder`: one record for each image, with COCO-style boxes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.datasets.formats.bbox_conventions import interpret_bboxes
from gramsld_ray.datasets.formats.geometry import compute_rectangle_corners, convert_xywh
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawLabels, Shape, make_sibling_alias
from gramsld_ray.datasets.formats.schema import Flag, Number, Side, Text, validate_model
from gramsld_ray.errors import GramsldError

_FILE_KEYS = ("file_name", "image_file_name", "image")
_BBOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("category_name", "category_names", "category", "categories", "label", "labels", "category_id")


class _Object(BaseModel):
    bbox: Annotated[tuple[Number, Number, Number, Number], Field(validation_alias=AliasChoices(*_BBOX_KEYS))]
    category: Annotated[Text, Field(validation_alias=AliasChoices(*_CLASS_KEYS))]
    area: Any = None
    iscrowd: Flag = False
    score: Number | None = None


class _Record(BaseModel):
    file_name: Annotated[Text, Field(validation_alias=AliasChoices(*_FILE_KEYS))]
    width: Side = 0
    height: Side = 0
    objects: list[_Object]


def is_hugging_face_record(record: Any) -> bool:
    if not isinstance(record, dict) or not record.keys() & set(_FILE_KEYS):
        return False
    objects = record.get("objects")
    first = objects[0] if isinstance(objects, list) and objects else objects
    return isinstance(first, dict) and bool(first.keys() & set(_BBOX_KEYS))


def parse_hugging_face(documents: Mapping[str, Any], source_name: str, warnings: WarningCollector) -> RawLabels:
    """`documents` maps the position of each record, for messages, to its content."""
    records = []
    for position, document in documents.items():
        if isinstance(document, dict) and document.get("objects") is None:
            warnings.add("Records without `objects` count as unlabelled", position)
            continue
        if isinstance(document, dict) and isinstance(document["objects"], dict):
            document = document | {"objects": _transpose_columns(document["objects"], position)}
        records.append(validate_model(_Record, document, position))
    objects = [entry for record in records for entry in record.objects]
    bboxes = np.array([entry.bbox for entry in objects], np.float64).reshape(-1, 4)
    sizes_wh = np.array([(record.width, record.height) for record in records for _ in record.objects]).reshape(-1, 2)
    areas = [entry.area for entry in objects]
    reading = interpret_bboxes(bboxes, sizes_wh, areas, [None] * len(objects), source_name, warnings)
    categories = {entry.category for entry in objects}
    builder = AnnotationBuilder(source_name, warnings)
    if categories and all(category.isdecimal() for category in categories):
        warnings.add("Classes are named by their numbers, because `objects` holds no class names", source_name)
        builder.declare_classes(sorted(categories, key=lambda category: (len(category), category)))
    rows = iter(reading.xywh.tolist())
    for record in records:
        shapes = []
        for entry, xywh in zip(record.objects, rows, strict=False):
            score = 1 if entry.score is None else entry.score
            shapes.append(Shape(entry.category, compute_rectangle_corners(convert_xywh(*xywh)), entry.iscrowd, score))
        alias = make_sibling_alias(record.file_name, source_name)
        builder.add(record.file_name, (record.width, record.height), shapes, None, alias, reading.in_fractions)
    return replace(builder.build(), may_be_xyxy=reading.may_be_xyxy)


def _transpose_columns(columns: dict[str, Any], position: str) -> list[dict[str, Any]]:
    """`objects` is usually an object of parallel lists."""
    used_keys = (*_BBOX_KEYS, *_CLASS_KEYS, *_Object.model_fields)
    lists = {key: values for key, values in columns.items() if key in used_keys and values is not None}
    for key, values in lists.items():
        if not isinstance(values, list):
            raise GramsldError(f"{position}: `objects.{key}` should be a list with one value for each object.")
    if len({len(values) for values in lists.values()}) > 1:
        lengths = ", ".join(f"`{key}` has {len(values)}" for key, values in lists.items())
        raise GramsldError(f"{position}: the lists in `objects` differ in length ({lengths}).")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
