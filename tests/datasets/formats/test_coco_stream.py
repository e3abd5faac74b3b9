import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats import coco_stream
from gramsld_ray.datasets.formats.coco_stream import open_coco_stream
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.errors import GramsldError


def write_labels(path, box_counts):
    images = []
    for index, count in enumerate(box_counts):
        boxes = Detections.of([[index, row + 0.25, 50, 50] for row in range(count)], index % 2, 0.75, index == 1)
        images.append(LabelledImage(f"é{index}.jpg", (99, 98), boxes, "doubtful"))
    write_coco(Location.parse(path), ["cup", "café"], images)
    return images


def convert_to_values(images):
    return [(image.name, image.size_wh, image.status, image.boxes.to_lists()) for image in images]


@settings(max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 5), max_size=8), st.sampled_from([None, "utf-8", "utf-8-sig", "utf-16"]))
def test_open_coco_stream_reads_any_layout(tmp_path_factory, box_counts, encoding):
    path = tmp_path_factory.getbasetemp() / "layout.json"
    expected = write_labels(path, box_counts)
    if encoding:
        document = json.loads(path.read_bytes())
        document["annotations"].sort(key=lambda entry: entry["bbox"][1])
        path.write_text(json.dumps(document, indent=1, sort_keys=True, ensure_ascii=False), encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coco_stream, "_BATCH_SIZE", 3)
        with open_coco_stream(Location.parse(path)) as stream:
            assert stream.classes == ["cup", "café"]
            assert convert_to_values(stream.iter_images(bool)) == convert_to_values(expected)
            assert convert_to_values(stream.iter_images(lambda image: image.name != "é0.jpg")) == convert_to_values(
                expected[1:]
            )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"image_id":2', b'"image_id":7', r"`annotations\[1\]` has image_id 7"),
        (b'"bbox":[1.0,', b'"bbox":["x",', r"`annotations\[1\]\.bbox\[0\]` should be a number"),
        (b'{"id":2,"file_name"', b'{"id":1,"file_name"', "have the same id"),
        (b"]}\n", b"", "is not valid JSON"),
    ],
)
def test_open_coco_stream_names_the_position_of_an_error(tmp_path, old, new, message):
    write_labels(path := tmp_path / "labels.json", [1, 1])
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(GramsldError, match=rf"labels\.json.*{message}"), open_coco_stream(Location.parse(path)):
        pass
