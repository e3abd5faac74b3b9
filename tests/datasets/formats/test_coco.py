import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats import sources
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.labels import LabelledImage, read_dataset
from gramsld_ray.errors import GramsldError

IMAGE = {"id": 1, "file_name": "café.jpg"}
CATEGORY = {"id": 1, "name": "cup"}
BOX = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}


def make_document(**sections):
    content = {"images": [IMAGE], "categories": [CATEGORY], "annotations": [BOX]} | sections
    return json.dumps(content, ensure_ascii=False)


def make_document_with_box(**fields):
    return make_document(annotations=[BOX | fields]).encode()


INVALID_FILES = [
    (b"", "it is empty"),
    (b'{"images": [\n', "line 2"),
    (b"[" * 200_000, "nested too deeply"),
    (b"9" * 5000, "too many digits"),
    (make_document().encode("cp1252"), "not UTF-8"),
    (b"[]", "holds no boxes in a format that is known"),
    (b'{"annotations": []}', "`images` is missing"),
    (make_document(images=[3]).encode(), "`images[0]` should be an object"),
    (make_document(images=[IMAGE, IMAGE]).encode(), "`images[0]` and `images[1]` have the same id"),
    (make_document(images=[IMAGE, IMAGE | {"id": 2}]).encode(), "same file_name"),
    (make_document(categories=[CATEGORY, CATEGORY]).encode(), "`categories[1]` have the same id"),
    (make_document(categories=[{"id": 1, "name": " "}]).encode(), "`categories[0].name` should not be blank"),
    (make_document(annotations=[BOX, BOX]).encode(), "`annotations[1]` have the same id"),
    (make_document_with_box(image_id=8), "`annotations[0]` has image_id 8"),
    (make_document_with_box(category_id=0), "`annotations[0]` has category_id 0"),
    (make_document_with_box(bbox=[1, 2, float("nan"), 4]), "`annotations[0].bbox[2]` should be a finite number"),
    (make_document_with_box(bbox=[1, 2, 3, "inf"]), "bbox[3]` should be a finite number"),
    (make_document_with_box(bbox=[1, 2, 3, 4, 5]), "four numbers"),
    (make_document_with_box(bbox=None, segmentation=[[1, 2, 3]]), "x, y pairs"),
]


@pytest.mark.parametrize(("content", "message"), INVALID_FILES, ids=[message for _, message in INVALID_FILES])
def test_read_dataset_names_the_file_and_position_of_an_error(tmp_path, content, message):
    (tmp_path / "labels.json").write_bytes(content)
    with pytest.raises(GramsldError, match=r"labels\.json") as caught:
        read_dataset(tmp_path / "labels.json")
    assert message in str(caught.value)


def test_read_dataset_rejects_missing_corrupt_and_oversized_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_LABEL_BYTES", 10)
    for name in ("huge.json", "broken.zip"):
        (tmp_path / name).write_text(" " * 11)
    for name, message in (("no.json", "no label file"), ("huge.json", "larger"), ("broken.zip", "unpack")):
        with pytest.raises(GramsldError, match=message):
            read_dataset(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_dataset_accepts_unicode_encodings_and_any_id_type(tmp_path, encoding):
    text = make_document(annotations=[BOX | {"image_id": "1", "category_id": 1.0}])
    (tmp_path / "labels.json").write_text(text, encoding)
    assert read_dataset(tmp_path / "labels.json").images["café.jpg"].boxes.xywh.tolist() == [[1, 2, 3, 4]]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("rotation"), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from([*BOX, "segmentation", "attributes", "iscrowd", "score"]), JSON, max_size=2))
def test_read_dataset_parses_any_annotation_or_raises_one_line(tmp_path_factory, fields):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_bytes(make_document_with_box(**fields))
    try:
        boxes = read_dataset(path).images["café.jpg"].boxes
    except GramsldError as error:
        assert "annotations[0]" in str(error) and "\n" not in str(error)
    else:
        assert len(boxes) == 1 and (boxes.xywh[:, 2:] >= 0).all()


@given(st.lists(st.lists(st.integers(2000, 10**7).map(lambda n: n / 1000), min_size=4, max_size=4), max_size=5))
def test_write_coco_preserves_human_coordinates(tmp_path_factory, bboxes):
    path = tmp_path_factory.getbasetemp() / "round_trip.json"
    path.write_text(make_document(annotations=[BOX | {"id": i, "bbox": b} for i, b in enumerate(bboxes)]), "utf-8")
    labels = read_dataset(path)
    write_coco(Location.parse(path), labels.classes, labels.images.values())
    assert [box["bbox"] for box in json.loads(path.read_text())["annotations"]] == bboxes


def test_write_coco_output_loads_in_pycocotools_and_round_trips(tmp_path):
    boxes = Detections.of([[1, 2, 11, 22], [30, 30, 40, 40]], [1, 0], [0.75, 0.5], [False, True])
    images = [LabelledImage(f"{i}/é.jpg", (50, 60), boxes, s) for i, s in enumerate(["human", "doubtful", ""])]
    write_coco(Location.parse(tmp_path / "out.json"), ["cup", "jar"], iter(images))
    coco = COCO(tmp_path / "out.json")
    assert [image.get("status") for image in coco.imgs.values()] == ["human", "doubtful", None]
    human_annotation = {"id": 1, "image_id": 1, "category_id": 2, "bbox": [1, 2, 10, 20], "area": 200}
    assert coco.anns[1] == human_annotation | {"segmentation": [], "iscrowd": 0}
    assert (coco.anns[3]["score"], coco.anns[4]["iscrowd"]) == (0.75, 1)
    scorer = COCOeval(coco, coco.loadRes([box | {"score": 1} for box in coco.anns.values()]), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert scorer.stats[0] == pytest.approx(1)
    back = read_dataset(tmp_path / "out.json")
    assert [image.status for image in back.images.values()] == ["human", "doubtful", ""]
    assert back.images["1/é.jpg"].boxes.to_lists() == boxes.to_lists()


def test_write_coco_leaves_no_file_on_failure(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write_coco(Location.parse(tmp_path / "out.json"), ["cup"], (1 / 0 for _ in range(1)))
    assert not list(tmp_path.iterdir())


def test_write_coco_uses_constant_memory(tmp_path):
    images = (LabelledImage(f"{i:>2000}", (9, 9), Detections.of([1, 1, 2, 2])) for i in range(1000))
    tracemalloc.start()
    write_coco(Location.parse(tmp_path / "out.json"), ["cup"], images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "out.json").stat().st_size / 2
