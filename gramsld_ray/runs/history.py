"""Replays the store's entries into a history per image, and reduces each history to its present label."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gramsld_ray.data.detections import Detections
from gramsld_ray.runs.class_table import ClassTable
from gramsld_ray.runs.entries import Box, ClassEntry, Entry, ImageReference, LabelsEntry, ObjectEntry

ROUNDING_TOLERANCE_PX = 0.02
"""CVAT, and labels.json for automatic boxes, round coordinates to two decimals."""
_ANSWER_IOU_THRESHOLD = 0.5


REJECTED = -1
"""The class key of a rejected object."""


def parse_revision(entry_id: str) -> int:
    return int(entry_id.partition("-")[0])


class Version(NamedTuple):
    """One label, or one object answer, in an image's history."""

    entry_id: str
    entry: LabelsEntry | ObjectEntry
    image: ImageReference
    boxes: list[Box]
    """With keys of the `ClassTable` as class indices."""


@dataclass
class ReplayState:
    classes: ClassTable = field(default_factory=ClassTable)
    histories: dict[tuple[str, str], list[Version]] = field(default_factory=dict)
    """By (content hash, image name)."""
    withdrawn: set[str] = field(default_factory=set)
    """Entry ids."""

    def apply_entry(self, entry_id: str, entry: Entry) -> None:
        revision = parse_revision(entry_id)
        if isinstance(entry, ClassEntry):
            self.classes.apply_entry(entry, revision)
        elif isinstance(entry, LabelsEntry):
            keys = [self.classes.declare_class(name, revision) for name in entry.classes]
            for image in entry.images:
                boxes = [(x1, y1, x2, y2, keys[index], ignore) for x1, y1, x2, y2, index, ignore in image.boxes]
                self._add_version(Version(entry_id, entry, image, boxes))
        elif isinstance(entry, ObjectEntry):
            key = REJECTED if entry.class_name is None else self.classes.declare_class(entry.class_name, revision)
            self._add_version(Version(entry_id, entry, entry.image, [(*entry.xyxy, key, False)]))

    def _add_version(self, version: Version) -> None:
        self.histories.setdefault((version.image.content_hash, version.image.name), []).append(version)


def encode_boxes(detections: Detections) -> list[Box]:
    rows = zip(detections.xyxy.tolist(), detections.class_id.tolist(), detections.ignore.tolist(), strict=True)
    return [(x1, y1, x2, y2, class_id, ignore) for (x1, y1, x2, y2), class_id, ignore in rows]


def decode_boxes(boxes: Sequence[Box]) -> Detections:
    return Detections.of([box[:4] for box in boxes], [box[4] for box in boxes], 1.0, [box[5] for box in boxes])


def are_boxes_equal(first: Sequence[Box], second: Sequence[Box], tolerance_px: float = ROUNDING_TOLERANCE_PX) -> bool:
    """Whether the two lists hold the same boxes, in any order, to within `tolerance_px` per coordinate."""
    if len(first) != len(second) or first == second:
        return len(first) == len(second)
    # Both lists are sorted, so a match is nearly always the first candidate.
    candidates = sorted(second)
    for box in sorted(first):
        for index, other in enumerate(candidates):
            if box[4:] == other[4:] and all(abs(a - b) <= tolerance_px for a, b in zip(box[:4], other, strict=False)):
                del candidates[index]
                break
        else:
            return False
    return True


def resolve_boxes(boxes: Sequence[Box], classes: ClassTable) -> list[Box]:
    """Replace each class key with the key of the class that it was merged into."""
    return [(x1, y1, x2, y2, classes.resolve_key(key), ignore) for x1, y1, x2, y2, key, ignore in boxes]


def reduce_history(versions: Sequence[Version], classes: ClassTable) -> tuple[list[Box] | None, list[Box]]:
    """The image's complete label (None if it has none), and otherwise its object answers.

    A label from a file that equals any earlier label is skipped, so a re-export cannot undo a correction.
    """
    label: list[Box] | None = None
    answers: list[Box] = []
    earlier_labels: list[list[Box]] = []
    for version in sorted(versions, key=_get_precedence):
        boxes = resolve_boxes(version.boxes, classes)
        if not isinstance(version.entry, ObjectEntry):
            if version.entry.origin == "file" and any(are_boxes_equal(boxes, earlier) for earlier in earlier_labels):
                continue
            label, answers = boxes, []
            # The files behind a migrated label are unknown, so the first file that repeats it is not a re-export.
            if version.entry.origin != "migration":
                earlier_labels.append(label)
        elif label is None:
            answers = _remove_matching_box(answers, boxes[0]) + boxes
        else:
            label = _remove_matching_box(label, boxes[0]) + [box for box in boxes if box[4] != REJECTED]
            earlier_labels.append(label)
    return label, answers


def _get_precedence(version: Version) -> tuple[bool, str]:
    return isinstance(version.entry, ObjectEntry) or not version.entry.predates_migration, version.entry_id


def _remove_matching_box(boxes: list[Box], answer: Box) -> list[Box]:
    detections = decode_boxes(boxes)
    ious = detections.compute_iou(decode_boxes([answer]))[:, 0] * ~detections.ignore
    if ious.max(initial=0) < _ANSWER_IOU_THRESHOLD:
        return boxes
    return boxes[: ious.argmax()] + boxes[ious.argmax() + 1 :]
