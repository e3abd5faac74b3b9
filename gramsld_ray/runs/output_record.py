"""What `label` last wrote to labels.json, and the differences that a user has made to that file since."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from pydantic import ValidationError

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.datasets.classes import remap_class_ids
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.errors import GramsldError
from gramsld_ray.runs.directory import FORMAT_VERSION, RunDirectory, Step, read_versioned
from gramsld_ray.runs.entries import Schema
from gramsld_ray.runs.history import ROUNDING_TOLERANCE_PX, are_boxes_equal, encode_boxes

_RECORD_PATH, _BASELINE_PATH = "steps/output.json", "steps/output-baseline.json"
_MAX_EDITED_FRACTION, _MIN_BULK_EDIT_COUNT = 0.5, 10
"""If more automatic images differ than both limits allow, a program rewrote the file, and they are unreviewed."""


class OutputRecord(Schema):
    format: int = FORMAT_VERSION
    checksum: str
    """The SHA-256 of the last labels.json whose content the run has accounted for."""
    step: str
    """The pool pass that holds the automatic labels."""
    classes: list[str]
    revision: int
    """The store revision at which `classes` were the class names."""

    @classmethod
    def from_format_1(cls, run: RunDirectory) -> "OutputRecord":
        """The record for a labels.json that has none, from summary.json."""
        summary = read_versioned(run.summary) if run.summary.is_file() else {}
        step = summary.get("origin", {}).get("step", "")
        return cls(checksum="", step=step, classes=list(summary.get("boxes", ())), revision=0)

    def write(self, run: RunDirectory, baseline: Labels | None = None) -> None:
        """`baseline` holds the images of labels.json whose boxes are not those of `step`."""
        if baseline is not None:
            write_coco(run.root / _BASELINE_PATH, baseline.classes, baseline.images.values())
        (run.root / _RECORD_PATH).write(self.model_dump_json().encode())


@dataclass
class OutputEdits:
    images: list[LabelledImage] = field(default_factory=list)
    renamed_classes: dict[str, str] = field(default_factory=dict)
    rejected_count: int = 0
    """Automatic images that differ, but are too many to be manual edits."""


def read_output_record(run: RunDirectory) -> OutputRecord | None:
    if not (file := run.root / _RECORD_PATH).is_file():
        return None
    try:
        return OutputRecord.model_validate(read_versioned(file))
    except ValidationError:
        raise GramsldError(f"{file} is damaged; delete it to continue.") from None


def read_baseline(run: RunDirectory) -> Labels:
    file = run.root / _BASELINE_PATH
    return read_dataset(file) if file.is_file() else Labels([], {})


def find_output_edits(run: RunDirectory, record: OutputRecord, baseline: Labels, current: Labels) -> OutputEdits:
    """Compare `current`, the content of labels.json, with `baseline` and the automatic labels of `record.step`."""
    edits = OutputEdits()
    for old_name, new_name in zip(record.classes, current.classes, strict=False):
        if old_name not in current.classes and new_name not in record.classes:
            edits.renamed_classes[old_name] = new_name

    def remap_classes(images: Iterable[tuple[str, Detections]], classes: list[str]) -> Iterator[tuple[str, Detections]]:
        class_ids = {name: class_id for class_id, name in enumerate(current.classes)}
        new_ids = [class_ids.get(edits.renamed_classes.get(name, name), -1) for name in classes]
        return ((name, remap_class_ids(boxes, new_ids)) for name, boxes in images if name in current.images)

    baseline_boxes = ((name, image.boxes) for name, image in baseline.images.items())
    for name, boxes in remap_classes(baseline_boxes, baseline.classes):
        # An older labels.json holds automatic boxes for an image that has been corrected since.
        is_outdated = baseline.images[name].status == "human" and current.images[name].status != "human"
        if not is_outdated and _is_edited(boxes, current.images[name].boxes):
            edits.images.append(current.images[name])

    step, automatic_edits, automatic_count = Step(run.root / "steps" / record.step), [], 0
    rows = step.iter_rows("name", "boxes", "error") if record.step and step.is_done else ()
    predictions = ((row["name"], Detections.of(**row["boxes"])) for row in rows if not row["error"])
    for name, boxes in remap_classes(predictions, record.classes):
        if name not in baseline.images and (image := current.images[name]).status != "human":
            automatic_count += 1
            if _is_edited(boxes, image.boxes):
                automatic_edits.append(image)
    if len(automatic_edits) > max(_MIN_BULK_EDIT_COUNT, _MAX_EDITED_FRACTION * automatic_count):
        edits.rejected_count, automatic_edits = len(automatic_edits), []

    # A file without any `status` reads as all human; there, the status marks nothing.
    human_images = (image for image in current.images.values() if image.status == "human")
    marked = [image for image in human_images if image.name not in baseline.images]
    if len(marked) + len(baseline.images) >= len(current.images) and len(marked) > _MIN_BULK_EDIT_COUNT:
        edits.rejected_count, marked = edits.rejected_count + len(marked), []
    edits.images += [replace(image, status="human") for image in (*automatic_edits, *marked)]
    return edits


def _is_edited(original: Detections, current: Detections) -> bool:
    """A tool that only rounds coordinates to integers has not edited them."""
    is_rounded = np.array_equal(current.xyxy, current.xyxy.round()) and (original.xyxy % 1 > 1e-6).any()
    tolerance_px = 1.0 if is_rounded else ROUNDING_TOLERANCE_PX
    return not are_boxes_equal(encode_boxes(original), encode_boxes(current), tolerance_px)
