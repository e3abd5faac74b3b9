import json

import pytest

from gramsld_ray.errors import GramsldError


def format_lines(*objects, name="a.jpg"):
    return "".join(json.dumps({"file_name": name, "objects": each}) + "\n" for each in objects)


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[10, 21, 30, 15]], "category": ["cup"]},
        {"bbox": [[10, 21, 30, 15]], "categories": [4], "category_name": ["cup"], "id": [7]},
        [{"bbox": [10, 21, 30, 15], "label": "cup"}],
        {"bbox": [[10, 21, 40, 36]], "category": ["cup"], "area": [450]},
        {"bbox": [[0.1, 0.35, 0.3, 0.25]], "category": ["cup"]},
    ],
)
def test_parse_hugging_face_reads_object_layouts(read_export, objects):
    assert read_export({"metadata.jsonl": format_lines(objects)}).boxes == {"a.jpg": [("cup", 10, 21, 40, 36)]}


def test_parse_hugging_face_reads_splits_and_numbered_classes(read_export):
    files = {
        f"{split}/metadata.jsonl": format_lines({"bbox": [[5, 5, 2, 2]], "categories": [category]}, name="1.jpg")
        for split, category in (("test", 0), ("train", 1))
    }
    result = read_export(files, image_names=["test/1.jpg", "train/1.jpg"])
    assert result.boxes == {"test/1.jpg": [("0", 5, 5, 7, 7)], "train/1.jpg": [("1", 5, 5, 7, 7)]}
    assert "named by their numbers" in result.warnings


def test_parse_hugging_face_tells_empty_from_unlabelled(read_export):
    text = format_lines({"bbox": [[5, 5, 2, 2]], "category": ["cup"]}) + "\n" + format_lines(None, name="c.jpg")
    text += format_lines({"bbox": [], "category": []}, name="b.jpg")
    boxes = read_export({"metadata.jsonl": text.encode("utf-16")}, empty="empty").boxes
    assert boxes == {"a.jpg": [("cup", 5, 5, 7, 7)], "b.jpg": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_lines({"bbox": [[1, 2, 3, 4]], "category": [1, 2]}), "line 1: the lists in `objects` differ in length"),
        (format_lines({"bbox": [[1, 2, 3, 4]], "category": [1]}) + "{", "line 2 is not valid JSON"),
    ],
)
def test_parse_hugging_face_names_invalid_line(read_export, text, message):
    with pytest.raises(GramsldError, match=message):
        read_export({"metadata.jsonl": text})
