"""The format-independent content of a label file, before it is checked against the images."""

import posixpath
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.datasets.formats.geometry import Points, compute_enclosing_xyxy

AUTOMATIC_STATUSES = ("confident", "doubtful")
STATUSES = ("human", *AUTOMATIC_STATUSES)


@dataclass
class RawImage:
    name: str
    """The image name in the label file, or the path of a per-image label file."""
    size_wh: tuple[int, int] | None
    boxes: Detections
    """In the file's pixels, with corners in order; `class_id` indexes `RawLabels.classes`."""
    status: str = ""
    """Empty unless the file marks the image as confirmed by an annotator, or as automatic."""
    alias: str = ""
    """An alternative image name."""
    in_fractions: bool = False
    """Whether the boxes are fractions of the upright image instead."""
    interpolate_tracks: Callable[[float, tuple[int, int]], Detections] | None = None
    """Set where `name` is a video: its boxes in pixels, given a time in seconds and the frame size."""
    export_path: str = ""
    """In a YOLO export of this package: the label file's path under `labels/`, without its suffix."""


@dataclass
class RawLabels:
    source_name: str
    """The file, for messages."""
    classes: list[str]
    images: list[RawImage]
    scored: bool = False
    """Whether any box has a score."""
    from_label_studio: bool = False
    """Its COCO and YOLO exports are upright whatever size they state, and list unopened tasks as empty."""
    cvat_video: str | None = None
    """Set where a name such as `frame_000030` is CVAT's decode index: the video's name, or "" if none is stated."""
    may_be_xyxy: bool = False
    """Whether the boxes were read as xywh, and only the real image sizes can show that they are corners."""


class Shape(NamedTuple):
    label: str
    points: Points
    """Empty for a shape without area: a point, a line or a tag."""
    ignore: bool = False
    score: float = 1.0
    group_id: Hashable = None
    """Shapes of one image with the same label and `group_id` are parts of one object."""


class AnnotationBuilder:
    """Builds the labels of a format that names the class on each shape."""

    def __init__(self, source_name: str, warnings: WarningCollector, classes: Iterable[str] = ()) -> None:
        self.source_name, self.warnings = source_name, warnings
        self.images: list[RawImage] = []
        self._class_ids: dict[str, int] = {}
        self.declare_classes(classes)

    def declare_classes(self, classes: Iterable[str]) -> None:
        for name in classes:
            if name.strip():
                self._class_ids.setdefault(name, len(self._class_ids))

    def add(
        self,
        name: str,
        size_wh: tuple[float, float],
        shapes: Sequence[Shape],
        status: str | None = None,
        alias: str = "",
        in_fractions: bool = False,
    ) -> None:
        """Append the image `name`. `shapes` are in pixels of `size_wh` (zeros if unknown), unless `in_fractions`."""
        usable = [shape for shape in shapes if shape.points and shape.label.strip()]
        if len(usable) < len(shapes):
            self.warnings.add("Points, lines, brush strokes and shapes without a class were left out of", name)
            if not usable:
                # The annotator marked an object, so the image is not empty.
                self.warnings.add("Images with no usable box left count as unlabelled", name)
                return
        declared_wh, status = None if in_fractions else parse_declared_size(*size_wh), parse_status(status)
        self.images.append(RawImage(name, declared_wh, self.build_boxes(usable), status, alias, in_fractions))

    def build_boxes(self, shapes: Sequence[Shape]) -> Detections:
        """Return one box for each object in `shapes`, which must all have points and a label."""
        self.declare_classes(shape.label for shape in shapes)
        groups: dict[Hashable, list[Shape]] = {}
        for index, shape in enumerate(shapes):
            groups.setdefault(index if shape.group_id is None else (shape.label, shape.group_id), []).append(shape)
        rows = []
        for parts in groups.values():
            xyxy = compute_enclosing_xyxy([point for part in parts for point in part.points])
            rows.append((xyxy, self._class_ids[parts[0].label], parts[0].score, any(part.ignore for part in parts)))
        return Detections.of(*zip(*rows, strict=True))

    def build(self) -> RawLabels:
        scored = any((image.boxes.score != 1).any() for image in self.images)
        return RawLabels(self.source_name, list(self._class_ids), self.images, scored)


def parse_status(value: object) -> str:
    return str(value) if value in STATUSES else ""


def make_sibling_alias(image_name: str, label_path: str) -> str:
    """The path of an image next to its label file, which distinguishes `train/1.jpg` from `test/1.jpg`."""
    return "" if "/" in image_name or "\\" in image_name else posixpath.join(posixpath.dirname(label_path), image_name)


def parse_declared_size(width: float, height: float) -> tuple[int, int] | None:
    return (round(width), round(height)) if min(width, height) >= 1 else None
