"""Inference of the convention of `bbox` values that are not x, y, width, height in pixels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.errors import GramsldError

MAX_FRACTION = 1.05
"""A normalised coordinate may overshoot the image a little."""

_SAMPLE_COUNT = 500
_MIN_AGREEMENT = 0.9
_BOUNDS_TOLERANCE = 0.02
_MIN_OVERSHOOT_FRACTION = 0.1
"""With this fraction of the boxes past the edge as xywh, and none as corners, the boxes are corners."""
_MIN_BOX_COUNT, _MIN_BOX_COUNT_AGAINST_AREA = 2, 10
_DESCRIPTIONS = {"xyxy": "corners (xyxy: x1, y1, x2, y2)", "cxcywh": "a centre and a size (cxcywh)"}

_Array = NDArray[np.float64]


class BboxReading(NamedTuple):
    xywh: _Array
    scale: _Array
    """Shape (n, 4): the factors by which normalised values were converted to pixels, or ones."""
    in_fractions: bool = False
    """Whether `xywh` is still normalised, because the file states no image sizes."""
    may_be_xyxy: bool = False
    """Whether only the image sizes, which the file does not state, can exclude corners."""


def interpret_bboxes(
    bboxes: _Array, sizes_wh: _Array, areas: list[Any], masks: list[Any], source_name: str, warnings: WarningCollector
) -> BboxReading:
    """Convert a file's `bboxes` (n, 4) to xywh. `sizes_wh` (n, 2) holds each box's image size, or zeros.

    The evidence is, in order: the polygons in `masks`, `areas`, and the image bounds.
    """
    scale = np.ones_like(bboxes)
    rows = np.flatnonzero(bboxes[:, 2:].min(axis=1) > 0)
    if not len(rows):
        return BboxReading(bboxes, scale)
    is_fraction = np.abs(bboxes[rows]).max(axis=1) <= MAX_FRACTION
    is_normalized, has_sizes = bool(is_fraction.all()), bool(sizes_wh.min() >= 1)
    if is_normalized:
        warnings.add("`bbox` values are normalised, and were read as fractions of the image", source_name)
        scale, sizes_wh = (np.tile(sizes_wh, 2), sizes_wh) if has_sizes else (scale, np.ones_like(sizes_wh))
    elif is_fraction.any():
        warnings.add("Some `bbox` values look normalised, but were read as pixels like the others", source_name)
    values = bboxes * scale
    sample = rows[:: -(-len(rows) // _SAMPLE_COUNT)].tolist()
    sample_values, sample_scale, may_be_xyxy = values[sample], scale[sample], False
    convention = _infer_from_polygons(sample_values, [masks[row] for row in sample], sample_scale)
    if convention == "unknown":
        warnings.add("Most `bbox` values disagree with their polygons, and were read as xywh in", source_name)
    elif convention is None:
        convention = _infer_from_areas(sample_values, [areas[row] for row in sample], sample_scale)
        # A script that writes corners often computes `area` from them as if they were a size.
        if convention != "xyxy" and (has_sizes or is_normalized):
            convention = infer_from_bounds(
                values[rows], sizes_wh[rows], is_normalized, bool(convention), source_name, warnings
            )
        elif convention is None:
            may_be_xyxy = bool((values[rows, 2:] > values[rows, :2]).all())
    if convention in _DESCRIPTIONS:
        report_convention(convention, source_name, warnings)
        corners = _convert_to_corners(values[rows], convention)
        values[rows] = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    return BboxReading(values, scale, is_normalized and not has_sizes, may_be_xyxy)


def report_convention(convention: str, source_name: str, warnings: WarningCollector) -> None:
    warnings.add(f"`bbox` holds {_DESCRIPTIONS[convention]} instead of xywh, and was read so", source_name)


def infer_from_bounds(
    values: _Array, sizes_wh: _Array, is_normalized: bool, has_areas: bool, source_name: str, warnings: WarningCollector
) -> str:
    """Return the convention under which all `values` (n, 4) lie in `sizes_wh` (n, 2), if many do not as xywh.

    `has_areas` is whether the file's `area` values agree with xywh.
    """
    if (~_is_inside(values, "xywh", sizes_wh)).mean() < _MIN_OVERSHOOT_FRACTION:
        return "xywh"
    fitting = [convention for convention in _DESCRIPTIONS if _is_inside(values, convention, sizes_wh).all()]
    if is_normalized and len(fitting) > 1:
        raise GramsldError(
            f"{source_name}: the normalised `bbox` values could be {' or '.join(_DESCRIPTIONS.values())}; "
            "write them as x, y, width, height in pixels."
        )
    if is_normalized and fitting:
        return fitting[0]
    if "xyxy" in fitting and len(values) >= (_MIN_BOX_COUNT_AGAINST_AREA if has_areas else _MIN_BOX_COUNT):
        return "xyxy"
    # A few boxes that overshoot the right or bottom edge fit as centres by chance.
    if "xyxy" in fitting or (fitting and len(values) >= _MIN_BOX_COUNT_AGAINST_AREA):
        warning = "Boxes extend past the image, and were read as x, y, width, height although `bbox` may hold"
        warnings.add(f"{warning} {_DESCRIPTIONS[fitting[0]]}", source_name)
    return "xywh"


def _convert_to_corners(values: _Array, convention: str) -> _Array:
    if convention == "xyxy":
        return values
    top_left = values[:, :2] - (values[:, 2:] / 2 if convention == "cxcywh" else 0)
    return np.hstack([top_left, top_left + values[:, 2:]])


def _is_inside(values: _Array, convention: str, sizes_wh: _Array) -> NDArray[np.bool_]:
    corners = _convert_to_corners(values, convention) / np.tile(sizes_wh, 2)
    is_in_range = (corners >= -_BOUNDS_TOLERANCE) & (corners <= 1 + _BOUNDS_TOLERANCE)
    return np.asarray(is_in_range.all(axis=1) & (corners[:, 2:] > corners[:, :2]).all(axis=1))


def _infer_from_polygons(values: _Array, segmentations: list[Any], scale: _Array) -> str | None:
    """Return the convention that most polygons agree with, `unknown` if there is none, or None without polygons."""
    bounds = np.array([_compute_polygon_bounds(segmentation) for segmentation in segmentations])
    bounds = np.where(bounds.max(axis=1, keepdims=True) <= MAX_FRACTION, bounds * scale, bounds)
    if not (has_polygon := np.isfinite(bounds).all(axis=1)).any():
        return None
    values, bounds = values[has_polygon], bounds[has_polygon]
    tolerance = 0.1 * np.tile(bounds[:, 2:] - bounds[:, :2], 2)
    agreements = {
        convention: (np.abs(_convert_to_corners(values, convention) - bounds) <= tolerance).all(axis=1).mean()
        for convention in ("xywh", *_DESCRIPTIONS)
    }
    best = max(agreements, key=agreements.__getitem__)
    return best if agreements[best] > 0.5 else "unknown"


def _compute_polygon_bounds(segmentation: Any) -> _Array:
    """The enclosing xyxy, or NaNs if `segmentation` is not a list of polygons."""
    try:
        points = np.array([value for polygon in segmentation for value in polygon], np.float64).reshape(-1, 2)
        return np.concatenate([points.min(axis=0), points.max(axis=0)])
    except (TypeError, ValueError, OverflowError):
        return np.full(4, np.nan)


def _parse_area(area: Any) -> float:
    """NaN unless `area` is a positive number, or one written as text."""
    try:
        return float(area) if float(area) > 0 else np.nan
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _infer_from_areas(values: _Array, areas: list[Any], scale: _Array) -> str | None:
    """`xyxy` or `xywh` if `areas` equal the box areas under it. A mask's area matches neither."""
    declared_areas = np.array([_parse_area(area) for area in areas])
    is_normalised = declared_areas <= MAX_FRACTION
    declared_areas = np.where(is_normalised, declared_areas * scale[:, 0] * scale[:, 1], declared_areas)
    if not (has_area := np.isfinite(declared_areas)).any():
        return None
    corner_sizes = (values[:, 2:] - values[:, :2]).clip(min=0)
    for convention, sizes in (("xywh", values[:, 2:]), ("xyxy", corner_sizes)):
        is_match = np.isclose(sizes.prod(axis=1), declared_areas, rtol=0.005, atol=0)
        if is_match[has_area].mean() >= _MIN_AGREEMENT and (convention == "xywh" or corner_sizes.all()):
            return convention
    return None
