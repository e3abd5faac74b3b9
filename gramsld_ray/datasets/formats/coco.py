"""Reading COCO dataset files and results lists."""

import re
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.messages import WarningCollector, truncate_text
from gramsld_ray.datasets.formats.bbox_conventions import MAX_FRACTION, BboxReading, interpret_bboxes
from gramsld_ray.datasets.formats.coco_schema import Annotation, Attributes, Category, Image
from gramsld_ray.datasets.formats.geometry import Xyxy, compute_enclosing_xyxy, compute_rectangle_corners, convert_xywh
from gramsld_ray.datasets.formats.raw import RawImage, RawLabels, parse_declared_size, parse_status
from gramsld_ray.datasets.formats.schema import Number, Text, index_unique, validate_columns, validate_field
from gramsld_ray.errors import GramsldError

_LABEL_STUDIO_NAME = re.compile(r"(^|[/\\])[0-9a-f]{8}__")
_NO_BBOX = [0, 0, 0, 0]
_TRUE = (1, "1", "true", "True")
_CVAT_LICENSES = [{"name": "", "id": 0, "url": ""}]

_Columns = dict[str, list[Any]]


def parse_coco(document: Any, source_name: str, warnings: WarningCollector | None = None) -> RawLabels:
    """Parse a decoded COCO dataset file. `source_name` names it in errors and `warnings`."""
    warnings = warnings or WarningCollector()
    images = validate_columns(Image, document, "images", source_name)
    categories = validate_columns(Category, document, "categories", source_name)
    annotations = validate_columns(Annotation, document, "annotations", source_name)
    image_indices = index_unique(images["id"], "images", "id", source_name)
    index_unique(images["file_name"], "images", "file_name", source_name)
    index_unique(categories["id"], "categories", "id", source_name)
    if len(set(annotations["id"])) < len(annotations["id"]):
        index_unique(annotations["id"], "annotations", "id", source_name)
    classes = _select_classes(categories, set(annotations["category_id"]))
    rows = resolve_ids(annotations["image_id"], image_indices, "image_id", source_name)
    class_indices = {category_id: index for index, category_id in enumerate(classes)}
    class_ids = resolve_ids(annotations["category_id"], class_indices, "category_id", source_name)
    sizes_wh = np.array([images["width"], images["height"]], np.float64).T[rows]
    bboxes = _stack_bboxes(annotations["bbox"])
    reading = BboxReading(bboxes, np.ones_like(bboxes))
    # A file with statuses was written by this package, in pixels.
    if not any(map(parse_status, images["status"])):
        areas, segmentations = annotations["area"], annotations["segmentation"]
        reading = interpret_bboxes(bboxes, sizes_wh, areas, segmentations, source_name, warnings)
    xyxy = _convert_to_xyxy(reading.xywh, annotations, reading.scale, source_name)
    scores = [1.0 if score is None else score for score in annotations["score"]]
    boxes = Detections.of(xyxy, class_ids, scores, _find_ignore_regions(annotations, source_name, warnings))
    by_image = boxes[np.argsort(rows, kind="stable")].split(np.bincount(rows, minlength=len(images["id"])))
    labels = RawLabels(source_name, list(classes.values()), [], may_be_xyxy=reading.may_be_xyxy)
    columns = images["file_name"], images["width"], images["height"], by_image, map(parse_status, images["status"])
    for name, width, height, image_boxes, status in zip(*columns, strict=True):
        size_wh = None if reading.in_fractions else parse_declared_size(width, height)
        labels.images.append(RawImage(name, size_wh, image_boxes, status, in_fractions=reading.in_fractions))
    labels.scored = annotations["score"].count(None) < len(boxes)
    labels.from_label_studio = _is_from_label_studio(document, images["file_name"])
    has_occluded = any(attributes and attributes.occluded is not None for attributes in annotations["attributes"][:1])
    labels.cvat_video = "" if has_occluded or document.get("licenses") == _CVAT_LICENSES else None
    return labels


def parse_results(
    results: list[Any], source_name: str, ground_truth: Any, dataset_name: str, warnings: WarningCollector | None = None
) -> RawLabels:
    """Parse a results list, whose ids are those of the document `ground_truth`, read from `dataset_name`."""
    parse_coco(ground_truth, dataset_name)  # Reports errors in the dataset under its file name.
    for index, result in enumerate(results):
        if not isinstance(result, dict) or result.get("score") is None:
            raise GramsldError(f"{source_name}: item {index} is not a COCO result, which is a box with a `score`.")
    document = {
        "images": [image | {"status": None} for image in ground_truth["images"]],
        "categories": ground_truth["categories"],
        "annotations": [result | {"id": None} for result in results],
    }
    return parse_coco(document, f"{source_name} (with the ids of {dataset_name})", warnings)


def compute_annotation_order(images: list[Any], annotations: list[Any]) -> NDArray[np.intp]:
    """Return the index in `annotations` of each box of `parse_coco`, image by image. Entries must be valid."""
    as_text = TypeAdapter(Text).validate_python
    positions = {as_text(image["id"]): position for position, image in enumerate(images)}
    return np.argsort([positions[as_text(box["image_id"])] for box in annotations], kind="stable")


def _select_classes(categories: _Columns, used_ids: set[str]) -> dict[str, str]:
    """Return the names by id, without the unused parent category that Roboflow adds."""
    parents = set(map(str, categories["supercategory"]))
    entries = zip(categories["id"], categories["name"], categories["supercategory"], strict=True)
    return {id_: name for id_, name, parent in entries if id_ in used_ids or parent != "none" or name not in parents}


def _is_from_label_studio(document: dict[str, Any], names: list[str]) -> bool:
    if isinstance(info := document.get("info"), dict) and info.get("contributor") == "Label Studio":
        return True
    return any(_LABEL_STUDIO_NAME.search(name) for name in names if "__" in name)


def resolve_ids[T](ids: list[T], indices: dict[T, int], key: str, source_name: str, offset: int = 0) -> NDArray[Any]:
    """Map the field `key` of consecutive annotations, the first at index `offset`, from `ids` to `indices`."""
    try:
        return np.fromiter(map(indices.__getitem__, ids), np.int64, len(ids))
    except KeyError as error:
        position = f"{source_name}: `annotations[{offset + ids.index(error.args[0])}]`"
        raise GramsldError(f"{position} has {key} {truncate_text(str(error.args[0]))}, which is not listed.") from None


def _stack_bboxes(bboxes: list[list[float] | None]) -> NDArray[np.float64]:
    numbers = chain.from_iterable([bbox if bbox and len(bbox) == 4 else _NO_BBOX for bbox in bboxes])
    return np.fromiter(numbers, np.float64, 4 * len(bboxes)).reshape(-1, 4)


def _find_ignore_regions(annotations: _Columns, source_name: str, warnings: WarningCollector) -> NDArray[np.bool_]:
    is_crowd, ignore, difficult = (np.array(annotations[key], np.bool_) for key in ("iscrowd", "ignore", "difficult"))
    for row in np.flatnonzero(list(map(bool, annotations["attributes"]))).tolist():
        attributes = annotations["attributes"][row]
        ignore[row] |= any(flag in _TRUE for flag in (attributes.difficult, attributes.iscrowd, attributes.is_crowd))
        # CVAT's exporter sets `iscrowd` to mean that the segmentation is run-length encoded.
        if is_crowd[row] and attributes.occluded is not None and isinstance(annotations["segmentation"][row], dict):
            is_crowd[row] = False
            warnings.add("CVAT sets `iscrowd` on every mask, so its masks were read as single objects", source_name)
    return is_crowd | ignore | difficult


def _convert_to_xyxy(
    xywh: NDArray[np.float64], annotations: _Columns, scale: NDArray[np.float64], source_name: str
) -> NDArray[np.float64]:
    """Corners, after rotation. `scale` converts a normalised polygon to the unit of `xywh`."""
    attributes = annotations["attributes"]
    xyxy, is_irregular = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]), xywh[:, 2:].min(axis=1) <= 0
    for row in np.flatnonzero(list(map(bool, attributes))).tolist():
        is_irregular[row] |= bool(attributes[row].rotation)
    for row in np.flatnonzero(is_irregular).tolist():
        bbox = annotations["bbox"][row]
        bbox = xywh[row].tolist() if bbox and len(bbox) == 4 else bbox
        position = f"{source_name}: `annotations[{row}]`"
        xyxy[row] = _compute_bounds(bbox, annotations["segmentation"][row], attributes[row], position)
        if not xywh[row, 2:].all() and xyxy[row].max() <= MAX_FRACTION:
            xyxy[row] *= scale[row]
    return xyxy


def _compute_bounds(bbox: list[float] | None, segmentation: Any, attributes: Attributes | None, position: str) -> Xyxy:
    # Some exports give a valid polygon a `bbox` without area.
    if not (bbox and all(bbox[2:])) and segmentation and isinstance(segmentation, list):
        polygons = validate_field(list[list[Number]], {"segmentation": segmentation}, "segmentation", position)
        if any(not polygon or len(polygon) % 2 for polygon in polygons):
            raise GramsldError(f"{position} has a polygon that is not a list of x, y pairs.")
        values = list(chain.from_iterable(polygons))
        return compute_enclosing_xyxy(list(zip(values[::2], values[1::2], strict=True)))
    if bbox is None or len(bbox) != 4:
        raise GramsldError(f"{position} needs a polygon, or a `bbox` of four numbers: x, y, width, height.")
    rotation = (attributes and attributes.rotation) or 0
    return compute_enclosing_xyxy(compute_rectangle_corners(convert_xywh(*bbox), rotation))
