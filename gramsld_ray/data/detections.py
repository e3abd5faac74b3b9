"""The box container that all packages use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pycocotools import mask

Frame = Literal["pixels", "normalised"]
"""A coordinate frame: pixels of the upright image, or fractions of its width and height."""

_MIN_VISIBLE_FRACTION = 0.7
_OVERLAP_CHUNK_ROWS = 256


class Overlaps(NamedTuple):
    """A sparse IoU matrix."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    iou: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Detections:
    """The boxes of one image. Every positional field is a column, with one row per box."""

    xyxy: NDArray[np.float64]
    class_id: NDArray[np.int64]
    """An index into the run's list of class names."""
    score: NDArray[np.float64]
    """1 for a human label."""
    ignore: NDArray[np.bool_]
    """A region that is neither object nor background, and is excluded from training and evaluation."""
    frame: Frame | None = field(default=None, kw_only=True)
    """The frame of `xyxy`, or None if undeclared. Combining two different frames raises ValueError."""

    @classmethod
    def of(
        cls, xyxy: ArrayLike = (), class_id: ArrayLike = 0, score: ArrayLike = 1.0, ignore: ArrayLike = False
    ) -> Self:
        """Build from lists or arrays, with an undeclared frame. Scalars are broadcast, and `of()` is empty."""
        boxes = np.array(xyxy, dtype=np.float64).reshape(-1, 4)
        count = len(boxes)
        class_ids, scores = np.full(count, class_id, dtype=np.int64), np.full(count, score, dtype=np.float64)
        return cls(boxes, class_ids, scores, np.full(count, ignore, dtype=np.bool_))

    @classmethod
    def concat(cls, parts: Sequence["Detections"]) -> Self:
        if not parts:
            return cls.of()
        columns = (np.concatenate([getattr(part, name) for part in parts]) for name in cls.__match_args__)
        return cls(*columns, frame=_unify_frames(part.frame for part in parts))

    def split(self, counts: ArrayLike) -> list[Self]:
        """The inverse of `concat`: part i has `counts[i]` boxes."""
        slices = list(starmap(slice, pairwise([0, *np.cumsum(counts).tolist()])))
        columns = (map(getattr(self, name).__getitem__, slices) for name in self.__match_args__)
        return [type(self)(*part, frame=self.frame) for part in zip(*columns, strict=True)]

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, rows: NDArray[Any] | slice) -> Self:
        return type(self)(*[getattr(self, name)[rows] for name in self.__match_args__], frame=self.frame)

    @property
    def objects(self) -> Self:
        """The boxes that are not ignore regions."""
        return self[~self.ignore]

    @property
    def area(self) -> NDArray[np.float64]:
        return (self.xyxy[:, 2:] - self.xyxy[:, :2]).clip(min=0).prod(axis=1)

    @property
    def xywh(self) -> NDArray[np.float64]:
        return np.hstack([self.xyxy[:, :2], self.xyxy[:, 2:] - self.xyxy[:, :2]])

    def declare_frame(self, frame: Frame) -> Self:
        """Record that the coordinates are in `frame`. Raise ValueError if another frame is already declared."""
        return replace(self, frame=_unify_frames([self.frame, frame]))

    def to_normalised(self, size_wh: ArrayLike) -> Self:
        """Convert from the pixels of an image of `size_wh` to the range 0 to 1."""
        return replace(self.declare_frame("pixels").scale(1 / np.asarray(size_wh)), frame="normalised")

    def to_pixels(self, size_wh: ArrayLike) -> Self:
        """Convert from the range 0 to 1 to the pixels of an image of `size_wh`."""
        return replace(self.declare_frame("normalised").scale(size_wh), frame="pixels")

    def as_ignored(self) -> Self:
        return replace(self, ignore=np.ones(len(self), dtype=np.bool_))

    def scale(self, factor_xy: ArrayLike, offset_xy: ArrayLike = (0, 0)) -> Self:
        """Map each corner p to `factor_xy` × p + `offset_xy`, within the same frame."""
        return replace(self, xyxy=self.xyxy * np.tile(factor_xy, 2) + np.tile(offset_xy, 2))

    def clip(self, size_wh: tuple[int, int]) -> Self:
        return replace(self, xyxy=self.xyxy.clip(0, np.tile(size_wh, 2)))

    def clip_to_unit_square(self) -> Self:
        """Clip normalised boxes to the image. An object that keeps under 70% of its area becomes an ignore region."""
        inside = self.clip((1, 1))
        is_truncated = inside.area < _MIN_VISIBLE_FRACTION * self.area
        return replace(inside, ignore=inside.ignore | is_truncated)[inside.area > 0]

    def compute_iou(self, other: "Detections") -> NDArray[np.float64]:
        """Return the IoU matrix, of shape (len(self), len(other))."""
        _unify_frames([self.frame, other.frame])
        if not len(self) or not len(other):
            return np.zeros((len(self), len(other)))
        # pycocotools assumes C order.
        return mask.iou(np.ascontiguousarray(self.xywh), np.ascontiguousarray(other.xywh), [0] * len(other))

    def find_overlaps(self, other: "Detections", min_iou: float, same_class: bool = False) -> Overlaps:
        """Return the entries of `compute_iou` above `min_iou` >= 0, unordered, without allocating the matrix."""
        parts = [Overlaps(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))]
        left_to_right = np.argsort(self.xyxy[:, 0], kind="stable")
        for start in range(0, len(self), _OVERLAP_CHUNK_ROWS):
            chunk = self[rows := left_to_right[start : start + _OVERLAP_CHUNK_ROWS]]
            is_near = (other.xyxy[:, 2] > chunk.xyxy[0, 0]) & (other.xyxy[:, 0] < chunk.xyxy[:, 2].max())
            near = other[columns := np.flatnonzero(is_near)]
            iou = chunk.compute_iou(near)
            is_overlap = iou > min_iou
            if same_class:
                is_overlap &= chunk.class_id[:, None] == near.class_id
            row_indices, column_indices = np.nonzero(is_overlap)
            parts.append(Overlaps(rows[row_indices], columns[column_indices], iou[is_overlap]))
        return Overlaps(*map(np.concatenate, zip(*parts, strict=True)))

    def has_overlap(self, other: "Detections", min_iou: float, same_class: bool = False) -> NDArray[np.bool_]:
        """For each box, whether its IoU with any box of `other` exceeds `min_iou`."""
        return np.bincount(self.find_overlaps(other, min_iou, same_class).rows, minlength=len(self)) > 0

    def to_lists(self) -> dict[str, list[Any]]:
        """Return the columns for Parquet or JSON. `Detections.of(**lists)` restores them, but not the frame."""
        return {name: getattr(self, name).tolist() for name in self.__match_args__}


def _unify_frames(frames: Iterable[Frame | None]) -> Frame | None:
    declared = set(frames) - {None}
    if len(declared) > 1:
        raise ValueError("Cannot mix pixel and normalised coordinates; convert with to_pixels or to_normalised.")
    return declared.pop() if declared else None
