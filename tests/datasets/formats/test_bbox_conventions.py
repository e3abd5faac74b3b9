"""The `bbox` conventions and crowd flags of COCO files."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.datasets.formats.bbox_conventions import interpret_bboxes
from gramsld_ray.errors import GramsldError

EXPECTED = {"a.jpg": [("cup", 5, 6, 40, 36), ("cup", 60, 30, 95, 54)]}
BBOXES = {
    "xywh": [[5, 6, 35, 30], [60, 30, 35, 24]],
    "xyxy": [[5, 6, 40, 36], [60, 30, 95, 54]],
    "cxcywh": [[22.5, 21, 35, 30], [77.5, 42, 35, 24]],
}


def make_files(annotations, has_size=True):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"} | ({"width": 100, "height": 60} if has_size else {})],
        "categories": [{"id": 1, "name": "cup"}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    }
    return {"labels.json": document}


@pytest.mark.parametrize("has_size", [True, False])
@pytest.mark.parametrize("convention", ["xywh", "xyxy", "cxcywh"])
def test_parse_coco_reads_normalized_bboxes(read_export, convention, has_size):
    annotations = [{"bbox": np.divide(bbox, [100, 60] * 2).tolist()} for bbox in BBOXES[convention]]
    result = read_export(make_files(annotations, has_size))
    assert result.boxes == EXPECTED and "normalised" in result.warnings


@pytest.mark.parametrize("has_size", [True, False])
def test_parse_coco_infers_corners_from_bounds(read_export, has_size):
    result = read_export(make_files([{"bbox": bbox} for bbox in BBOXES["xyxy"]], has_size))
    assert result.boxes == EXPECTED and "corners" in result.warnings


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [10, 20, 40, 35], "area": 450},
        {"bbox": ["10", "20", "40", "35"], "area": "450"},
        {"bbox": [10, 20, 40, 35], "area": 1400, "segmentation": [[10, 20, 40, 20, 25, 35]]},
        {"bbox": [25, 27.5, 30, 15], "segmentation": [[10, 20, 40, 20, 25, 35]]},
    ],
)
def test_parse_coco_infers_convention_from_area_or_polygon(read_export, annotation):
    assert read_export(make_files([annotation])).boxes == {"a.jpg": [("cup", 10, 20, 40, 35)]}


def test_parse_coco_warns_when_the_convention_is_uncertain(read_export):
    result = read_export(make_files([{"bbox": [60, 30, 95, 54]}]))
    assert result.boxes == {"a.jpg": [("cup", 60, 30, 100, 60)]} and "may hold corners" in result.warnings


def test_parse_coco_keeps_bboxes_that_contradict_polygons(read_export):
    result = read_export(make_files([{"bbox": bbox, "segmentation": [[1, 1, 3, 1, 2, 2]]} for bbox in BBOXES["xyxy"]]))
    assert result.boxes["a.jpg"][0] == ("cup", 5, 6, 45, 42) and "disagree with their polygons" in result.warnings


def test_parse_coco_rejects_ambiguous_normalized_bboxes(read_export):
    with pytest.raises(GramsldError, match=r"could be corners .* or a centre"):
        read_export(make_files([{"bbox": [0.5, 0.5, 0.8, 0.8]}]))


@given(st.lists(st.tuples(*[st.integers(0, 50)] * 2, *[st.integers(2, 50)] * 2), max_size=20), st.booleans())
def test_interpret_bboxes_keeps_valid_xywh(bboxes, has_areas):
    xywh, warnings = np.array(bboxes, float).reshape(-1, 4), WarningCollector()
    areas = [width * height if has_areas else None for _, _, width, height in bboxes]
    reading = interpret_bboxes(xywh, np.full((len(xywh), 2), 100.0), areas, [None] * len(xywh), "x.json", warnings)
    assert reading.xywh.tolist() == xywh.tolist() and not warnings.format_messages()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attributes": {"occluded": False}}, "cup"),
        ({"attributes": {"occluded": False, "difficult": True}}, "ignore"),
        ({"attributes": {"occluded": False, "iscrowd": True}}, "ignore"),
        ({"attributes": {"occluded": False}, "segmentation": []}, "ignore"),
        ({}, "ignore"),
    ],
)
def test_parse_coco_tells_cvat_masks_from_crowds(read_export, fields, expected):
    mask = {"bbox": [0, 0, 10, 60], "iscrowd": 1, "segmentation": {"size": [60, 100], "counts": [0, 600, 5400]}}
    boxes = read_export(make_files([mask | fields, {"bbox": [60, 30, 35, 24]}])).boxes
    assert boxes["a.jpg"][0] == (expected, 0, 0, 10, 60)
