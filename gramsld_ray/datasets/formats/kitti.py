"""KITTI object labels: a text file for each image.

A row is: class, truncation, occlusion, alpha, left, top, right, bottom, seven 3D values, and an optional score.
"""

import re
from collections.abc import Mapping

from gramsld_ray.data.messages import WarningCollector, truncate_text
from gramsld_ray.datasets.formats.geometry import compute_rectangle_corners
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawLabels, Shape
from gramsld_ray.datasets.formats.schema import parse_numbers
from gramsld_ray.errors import GramsldError

SENSOR_DIRECTORIES = ("calib", "planes", "oxts")
"""Their text files, in a KITTI dataset, are not labels."""

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_VALUE_COUNTS = (7, 14, 15)
"""Without the 3D values, with them, and with a score."""
_CORNER_KEYS = ("left", "top", "right", "bottom")
_IGNORED_CLASS = "dontcare"


def is_kitti_row(line: str) -> bool:
    """Tell a KITTI row from a YOLO polygon or pose row, which has a class number and only normalised coordinates."""
    label, values = _split_row(line)
    if len(values) not in _VALUE_COUNTS or label.endswith(":"):
        return False
    truncation, occlusion, _, _, _, right, bottom = map(float, values[:7])
    if min(right, bottom) <= 2:
        return False
    if not _NUMBER.fullmatch(label):
        # A row of the tracking benchmark begins with a frame and a track id.
        return not all(_NUMBER.fullmatch(word) for word in label.split()[:2])
    return len(values) >= 14 and abs(truncation) <= 1 and occlusion in (-1, 0, 1, 2, 3)


def parse_kitti(texts: Mapping[str, str], source_name: str, warnings: WarningCollector) -> RawLabels:
    """`texts` maps each label file's path to its content."""
    shapes_by_path = {
        path: [_parse_row(line, f"{path}, line {n}") for n, line in enumerate(text.splitlines(), 1) if line.strip()]
        for path, text in texts.items()
    }
    classes = [shape.label for shapes in shapes_by_path.values() for shape in shapes if not shape.ignore]
    builder = AnnotationBuilder(source_name, warnings, classes)
    for path, shapes in shapes_by_path.items():
        # `DontCare` is no class, but every box needs one.
        label = next((shape.label for shape in shapes if not shape.ignore), classes[0] if classes else "")
        builder.add(path, (0, 0), [shape._replace(label=label) if shape.ignore else shape for shape in shapes])
    return builder.build()


def _split_row(line: str) -> tuple[str, list[str]]:
    """The class, which may contain spaces, and the numbers after it."""
    words = line.split()
    start = max((index + 1 for index, word in enumerate(words) if not _NUMBER.fullmatch(word)), default=1)
    return " ".join(words[:start]), words[start:]


def _parse_row(line: str, position: str) -> Shape:
    label, values = _split_row(line)
    if len(values) not in _VALUE_COUNTS:
        raise GramsldError(
            f"{position} should be a KITTI row, a class and 14 numbers, but is {truncate_text(line, 100)}."
        )
    fields = dict(zip((*_CORNER_KEYS, "score"), values[3:7] + values[14:], strict=False))
    *xyxy, score = parse_numbers(fields, _CORNER_KEYS, position, "score")
    # Exporters write 0 or -1 where there is no score.
    return Shape(label, compute_rectangle_corners(xyxy), label.lower() == _IGNORED_CLASS, score if 0 < score < 1 else 1)
