"""Writing COCO dataset files, one entry per line, in constant memory."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from pydantic_core import to_json

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location

_START = b'{"info":{"description":"gramsld-ray'
_PREDICTION_START = _START + b' predictions"}'
_ANNOTATIONS = b'"annotations":['
_BATCH_SIZE = 128
_START_BYTES = 256

# ASCII, because pycocotools opens the file in the locale's encoding.
_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def write_coco(out: Location, classes: Sequence[str], images: Iterable[LabelledImage], predicted: bool = False) -> None:
    """Write a dataset file in one pass over `images`, in constant memory. `predicted` marks it as replaceable."""
    categories = [{"id": i, "name": name, "supercategory": ""} for i, name in enumerate(classes, 1)]
    numbered, box_count = enumerate(images, 1), 0
    # The annotations follow the last image, so they are buffered on disk.
    with out.open_writer() as stream, tempfile.TemporaryFile() as buffer:
        stream.write(_PREDICTION_START if predicted else _START + b'"}')
        stream.write(f',"licenses":[],\n"categories":{_encode_json(categories)},\n"images":['.encode())
        while batch := dict(islice(numbered, _BATCH_SIZE)):
            for image_id, image in batch.items():
                stream.write(_format_image_line(image_id, image))
            if annotations := _build_annotations(batch, box_count + 1):
                lines = to_json(annotations)[1:-1].replace(b"},{", b"},\n{")
                buffer.write((b",\n" if box_count else b"\n") + lines)
                box_count += len(annotations)
        stream.write(b"],\n" + _ANNOTATIONS)
        buffer.seek(0)
        shutil.copyfileobj(buffer, stream)
        stream.write(b"]}\n")


def _format_image_line(image_id: int, image: LabelledImage) -> bytes:
    width, height = map(int, image.size_wh)
    status = f',"status":{_encode_json(image.status)}' if image.status else ""
    entry = f'{{"id":{image_id},"file_name":{_encode_json(image.name)},"width":{width},"height":{height}{status}}}'
    return (b"\n" if image_id == 1 else b",\n") + entry.encode()


def _build_annotations(images: dict[int, LabelledImage], first_id: int) -> list[dict[str, Any]]:
    boxes = Detections.concat([image.boxes for image in images.values()])
    if not (np.isfinite(boxes.xyxy).all() and np.isfinite(boxes.score).all()):
        raise ValueError("JSON cannot hold a box that is not a number.")
    counts = [len(image.boxes) for image in images.values()]
    is_human = np.repeat([image.status == "human" for image in images.values()], counts)
    # Ten decimals only remove the rounding error of x + w - x. Two exceed a detector's precision.
    scale = np.where(is_human, 1e10, 1e2)[:, None]
    xyxy = np.rint(boxes.xyxy * scale) / scale
    sides = np.rint((xyxy[:, 2:] - xyxy[:, :2]) * scale) / scale
    columns = (
        first_id + np.arange(len(boxes)),
        np.repeat(list(images), counts),
        boxes.class_id + 1,
        np.hstack([xyxy[:, :2], sides]),
        sides.prod(axis=1).round(4),
        boxes.ignore.astype(int),
    )
    annotations = [
        {"id": id_, "image_id": image, "category_id": c, "bbox": b, "area": area, "segmentation": (), "iscrowd": crowd}
        for id_, image, c, b, area, crowd in zip(*(column.tolist() for column in columns), strict=True)
    ]
    for row, score in zip(np.flatnonzero(~is_human).tolist(), boxes.score[~is_human].round(6).tolist(), strict=True):
        annotations[row]["score"] = score
    return annotations


def is_prediction_file(file: Location) -> bool:
    return file.read(_START_BYTES).startswith(_PREDICTION_START)


def is_gramsld_output(file: Location) -> bool:
    """Whether `file` begins with the description that `write_coco` gives it, however it is indented."""
    return b"".join(file.read(_START_BYTES).split()).startswith(_START)
