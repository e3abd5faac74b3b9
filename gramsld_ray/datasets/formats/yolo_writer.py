"""Writing a dataset that Ultralytics can train on."""

import posixpath
from collections.abc import Iterable, Sequence

import numpy as np
import yaml

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.syntax import format_decimal
from gramsld_ray.datasets.formats.yolo_config import derive_label_path
from gramsld_ray.datasets.formats.yolo_status import StatusIndex


def write_yolo(out: Location, classes: Sequence[str], images: Iterable[LabelledImage]) -> None:
    """Write `labels/` and `data.yaml` under `out`.

    Image names are relative to `images/`, begin with their split, and differ in more than their suffix.
    """
    validation_split, statuses = "train", StatusIndex()
    for image in images:
        validation_split = "val" if image.name.startswith("val/") else validation_split
        path, text = derive_label_path(f"images/{posixpath.splitext(image.name)[0]}.txt"), _format_rows(image)
        (out / path).write(text.encode())
        statuses.set_status(path, text, image.status)
    statuses.write(out)
    # Without `path`, Ultralytics resolves the splits against this file, so the directory can be moved.
    config = {"train": "images/train", "val": f"images/{validation_split}", "names": dict(enumerate(classes))}
    (out / "data.yaml").write(yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode())


def _format_rows(image: LabelledImage) -> str:
    objects, sides = ~image.boxes.ignore, np.array([*image.size_wh, *image.size_wh])
    corners = image.boxes.xyxy[objects].clip(0, sides) * (1 / sides)
    lines = []
    for class_id, (x, y, right, bottom) in zip(image.boxes.class_id[objects].tolist(), corners.tolist(), strict=True):
        w, h = right - x, bottom - y
        lines.append(f"{class_id} {' '.join([format_decimal(value, 9) for value in (x + w / 2, y + h / 2, w, h)])}\n")
    return "".join(lines)
