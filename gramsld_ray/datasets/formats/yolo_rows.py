"""The rows of a YOLO label file: boxes, polygons, oriented boxes, and boxes followed by keypoints."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gramsld_ray.data.messages import truncate_text
from gramsld_ray.datasets.formats.geometry import compute_rectangle_corners, convert_cxcywh
from gramsld_ray.datasets.formats.raw import Shape
from gramsld_ray.errors import GramsldError

_NUMBER = re.compile(r"[-+]?(\d{1,20}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_MAX_FRACTION = 2
"""A box may extend past the image, but not by the whole image width."""
_TOLERANCE = 0.02
_MIN_POSE_FRACTION = 0.8
"""The fraction of rows that must fit a keypoint layout. Annotators put some keypoints outside their box."""


class Row(NamedTuple):
    class_id: int
    values: list[float]
    position: str
    """The file and line, for messages."""


def parse_row(words: list[str], position: str) -> Row:
    for word in words:
        if not _NUMBER.fullmatch(word):
            raise GramsldError(
                f"{position}: {truncate_text(word, 60)} should be a number such as 0.25, between spaces."
            )
    class_id, *values = map(float, words)
    if len(values) < 4 or class_id < 0 or not class_id.is_integer():
        row = truncate_text(" ".join(words), 60)
        raise GramsldError(f"{position} should be `class x y width height`, but is {row}.")
    return Row(int(class_id), values, position)


def infer_task(rows: Iterable[Row]) -> str:
    """Return `pose`, `track` or `segment` for a dataset that does not declare its task; raise if it is ambiguous.

    Pose rows all have one length. `segment` also covers plain boxes and oriented boxes.
    """
    first: Row | None = None
    counts: Counter[str] = Counter()
    for row in rows:
        values = row.values
        if len(values) <= 5:
            # A pose or tracking dataset has no plain rows, but a prediction can lack its track id.
            if len(values) == 4 and not first:
                return "segment"
            continue
        first = first or row
        has_flags = _has_visibility_flags(values)
        if has_flags and 2 in values[6::3]:
            return "pose"
        if len(values) != len(first.values):
            return "segment"
        counts.update(
            rows=1,
            flags=has_flags and _has_keypoints_in_box(values, 3),
            keypoints=_has_keypoints_in_box(values, 2) or _has_keypoints_in_box(values, 3),
            tracks=len(values) == 6 and 0 < values[4] <= 1 <= values[5] and values[5].is_integer(),
            parallelograms=_is_parallelogram(values),
        )
    if first is None or counts["parallelograms"] == counts["rows"]:
        return "segment"
    if counts["tracks"] == counts["rows"]:
        return "track"
    if counts["flags"] >= _MIN_POSE_FRACTION * counts["rows"]:
        return "pose"
    if counts["keypoints"] >= _MIN_POSE_FRACTION * counts["rows"]:
        raise GramsldError(
            f"{first.position} has {len(first.values)} values, which can be a box with keypoints or a polygon; "
            "give a data.yaml with `names`, and with `kpt_shape` for keypoints or `task: segment` for polygons."
        )
    return "segment"


def convert_to_shape(row: Row, label: str, task: str) -> Shape:
    """Convert `row` to a shape in fractions of the image. `task` is a result of `infer_task`, or `obb`."""
    values = row.values[: {"pose": 4, "track": 5}.get(task)]
    # An unpaired last value is a track id or a score.
    last = values.pop() if len(values) % 2 else 1
    if max(map(abs, values)) > _MAX_FRACTION:
        largest = max(values, key=abs)
        raise GramsldError(f"{row.position} has the value {largest:g}; YOLO gives fractions of the image's size.")
    if len(values) == 4:
        points = compute_rectangle_corners(convert_cxcywh(*values))
    else:
        points = list(zip(values[::2], values[1::2], strict=True))
    return Shape(label, points, score=last if 0 < last < 1 else 1)


def _has_visibility_flags(values: list[float]) -> bool:
    return (len(values) - 4) % 3 == 0 and all(flag in (0, 1, 2) for flag in values[6::3])


def _has_keypoints_in_box(values: list[float], dimension: int) -> bool:
    """Whether `values` can be a box inside the image, keypoints inside that box, and an optional score."""
    (x, y, w, h), remainder = values[:4], (len(values) - 4) % dimension
    if remainder > 1 or min(w, h) <= 0 or max(abs(x - 0.5) + w / 2, abs(y - 0.5) + h / 2) > 0.5 + _TOLERANCE:
        return False
    keypoints = [values[start : start + 2] for start in range(4, len(values) - remainder, dimension)]
    # An absent keypoint is written as 0 0 or -1 -1.
    present = [(px, py) for px, py in keypoints if px > 0 or py > 0]
    inside = [abs(px - x) <= w / 2 + _TOLERANCE and abs(py - y) <= h / 2 + _TOLERANCE for px, py in present]
    return bool(keypoints) and sum(inside) >= _MIN_POSE_FRACTION * len(inside)


def _is_parallelogram(values: list[float]) -> bool:
    """An oriented box is a parallelogram in normalised coordinates."""
    diagonal_sums = ((values[axis] + values[axis + 4], values[axis + 2] + values[axis + 6]) for axis in (0, 1))
    return (
        len(values) in (8, 9)
        and all(math.isclose(*sums, abs_tol=2e-3) for sums in diagonal_sums) in (8, 9)
        and all(
            math.isclose(values[axis] + values[axis + 4], values[axis + 2] + values[axis + 6], abs_tol=2e-3)
            for axis in (0, 1)
        )
    )
