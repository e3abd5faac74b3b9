import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.annotation_package import write_package
from gramsld_ray.datasets.labels import read_dataset, read_labels, read_predictions
from gramsld_ray.errors import GramsldError

BOX = [10, 20, 30, 15]


def make_coco(images, categories=None, **image_fields):
    """`images` maps a file name to its boxes: each a bbox, or the fields of an annotation."""
    fields = {"width": 100, "height": 60} | image_fields
    return {
        "images": [{"id": i, "file_name": name} | fields for i, name in enumerate(images)],
        "categories": [{"id": i, "name": name} for i, name in (categories or {1: "cup"}).items()],
        "annotations": [
            {"image_id": i, "category_id": 1} | (box if isinstance(box, dict) else {"bbox": box})
            for i, boxes in enumerate(images.values())
            for box in boxes
        ],
    }


@pytest.fixture
def save(tmp_path):
    def save(document, name="labels.json"):
        (tmp_path / name).write_text(json.dumps(document))
        return tmp_path / name

    return save


@pytest.fixture
def read(tmp_path, save):
    for name in "abcdef":
        Image.new("RGB", (100, 60)).save(tmp_path / f"{name}.jpg")

    def read(*documents, **options):
        sources = [save(d, f"{i}.json") if isinstance(d, dict) else d for i, d in enumerate(documents)]
        return read_labels(sources, Location.parse(tmp_path), list_images(Location.parse(tmp_path)), **options)

    return read


def test_read_labels_gives_no_warning_for_a_valid_file(read):
    labels = read(make_coco({"b.jpg": [BOX], "C:\\photos\\A.JPG": [BOX, BOX]}))
    assert (labels.classes, list(labels.images), labels.warnings) == (["cup"], ["a.jpg", "b.jpg"], [])
    assert labels.images["b.jpg"].boxes.xywh.tolist() == [BOX]


@pytest.mark.parametrize(
    ("box", "xyxy"),
    [
        (["10", "20.5", "30", "15"], [10, 20.5, 40, 35.5]),
        ([40, 35, -30, -15], [10, 20, 40, 35]),
        ([-5, 50, 200, 30], [0, 50, 100, 60]),
        ({"bbox": [], "segmentation": [[10, 30, 25, 20, 20, 35], [40, 22, 38, 24, 39, 25]]}, [10, 20, 40, 35]),
        ({"bbox": [0, 9, 0, 50], "segmentation": [[10, 30, 25, 20, 40, 35]]}, [10, 20, 40, 35]),
        ({"bbox": [30, 25, 40, 10], "attributes": {"rotation": 90}}, [45, 10, 55, 50]),
    ],
)
def test_read_labels_encloses_and_clips_shapes(read, box, xyxy):
    assert read(make_coco({"a.jpg": [box]})).images["a.jpg"].boxes.xyxy[0] == pytest.approx(xyxy)


@pytest.mark.parametrize("flag", [{"iscrowd": 1}, {"iscrowd": "1"}, {"attributes": {"difficult": True}}])
def test_read_labels_reads_ignore_regions(read, flag):
    labels = read(make_coco({"a.jpg": [BOX, {"bbox": BOX} | flag]}))
    assert labels.images["a.jpg"].boxes.ignore.tolist() == [False, True]


@pytest.mark.parametrize("side", [0, None, ""])
def test_read_labels_takes_a_missing_size_from_the_image(read, side):
    assert read(make_coco({"a.jpg": [BOX]}, width=side, height=side)).images["a.jpg"].size_wh == (100, 60)


def test_read_labels_scales_a_resized_copy_and_omits_other_aspect_ratios(read):
    labels = read(make_coco({"a.jpg": [BOX]}, width=50, height=30), make_coco({"b.jpg": [BOX]}, width=60, height=100))
    assert {name: i.boxes.xywh.tolist() for name, i in labels.images.items()} == {"a.jpg": [[20, 40, 60, 20]]}
    assert "a.jpg (stated 50×30, actual 100×60)" in labels.warnings[0]
    assert "contradicts the image: b.jpg" in labels.warnings[1]


def write_exif_image(path, orientation):
    """Stored 100×60, white exactly at BOX. Returns the white box in upright pixels."""
    image, exif = Image.new("L", (100, 60)), Image.Exif()
    image.paste(255, (10, 20, 40, 35))
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    x, y, right, bottom = Image.fromarray(read_image(Location.parse(path)).rgb).getbbox()
    return [x, y, right - x, bottom - y]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_labels_applies_exif_orientation_to_stored_frame_boxes(tmp_path, read, orientation):
    upright = write_exif_image(tmp_path / "p.png", orientation)
    write_exif_image(tmp_path / "sideways.png", 6)
    labels = read(make_coco({"p.png": [BOX], "sideways.png": [BOX]}))
    assert labels.images["p.png"].boxes.xywh.tolist() == [upright]
    assert "were rotated" in labels.warnings[0]


@pytest.mark.parametrize(
    ("name", "size", "orientation"),
    [("p.png", {"width": 60, "height": 100}, 6), ("images/0a1b2c3d__p.png", {}, 6), ("p.png", {}, 8)],
    ids=["upright size", "Label Studio", "fits only upright"],
)
def test_read_labels_keeps_upright_boxes(tmp_path, read, name, size, orientation):
    upright = write_exif_image(tmp_path / "p.png", orientation)
    image = read(make_coco({name: [upright]}, **size)).images["p.png"]
    assert (image.size_wh, image.boxes.xywh.tolist()) == ((60, 100), [upright])


def test_read_labels_merges_classes_by_name_and_prefers_later_sources(read):
    first = make_coco({"a.jpg": [BOX], "b.jpg": [BOX]}, {0: "jar", 1: "cup", 7: "lid"})
    labels = read(first, make_coco({"b.jpg": [BOX, BOX]}, {5: "cup", 1: "jar"}))
    assert labels.classes == ["jar", "cup", "lid"]
    assert [image.boxes.class_id.tolist() for image in labels.images.values()] == [[1], [0, 0]]
    assert labels.warnings == ["Listed classes that have no boxes cannot be learnt: lid."]


def test_read_labels_drops_the_roboflow_parent_category(read):
    document = make_coco({"a.jpg": [BOX]}, {0: "things", 1: "cup"})
    document["categories"][0]["supercategory"], document["categories"][1]["supercategory"] = "none", "things"
    assert read(document).classes == ["cup"]


def test_read_labels_reports_similar_class_names(read):
    labels = read(make_coco({"a.jpg": [BOX]}, {1: "Cup", 2: "cup ", 3: "cup"}))
    assert labels.classes == ["Cup", "cup"]
    assert "'cup ' and 'cup'" in labels.warnings[0] and "'Cup' and 'cup '" in labels.warnings[1]


def test_read_labels_reports_omissions_briefly(tmp_path, read):
    (tmp_path / "bad.jpg").write_bytes(b"?")
    missing = {f"gone{i}.jpg": [BOX] for i in range(500)}
    labels = read(make_coco({"a.jpg": [BOX, [5, 5, 0, 9]], "b.jpg": [[200, 0, 5, 5]], "bad.jpg": [BOX]} | missing))
    assert {name: len(image.boxes) for name, image in labels.images.items()} == {"a.jpg": 1}
    text = " ".join(labels.warnings)
    assert all(part in text for part in ("gone0.jpg", "495 more", "bad.jpg (it is not", "a.jpg, b.jpg"))
    assert len(text) < 500


@pytest.mark.parametrize(
    ("images", "message"), [({}, "matches an image"), ({"z.jpg": [BOX]}, "z.jpg"), ({"a.jpg": []}, "no boxes")]
)
def test_read_labels_rejects_labels_without_boxes(read, images, message):
    with pytest.raises(GramsldError, match=message):
        read(make_coco(images))


def test_read_labels_distinguishes_empty_from_unlabelled(read):
    few = make_coco({"a.jpg": [BOX], "b.jpg": [BOX], "c.jpg": []})
    most = make_coco({"a.jpg": [BOX], "b.jpg": [], "c.jpg": []})
    everything = ["a.jpg", "b.jpg", "c.jpg"]
    assert list(read(few).images) == everything
    assert list(read(most, empty="empty").images) == everything
    assert list(read(most, empty="unlabelled").images) == ["a.jpg"]
    assert len(read(few, most, empty="unlabelled").images["b.jpg"].boxes) == 1
    with pytest.raises(GramsldError, match=r"2 of 3 .*empty_images=empty.*empty_images=unlabelled"):
        read(most)


def test_read_labels_takes_only_human_labels_from_run_output(read):
    document = make_coco({"a.jpg": [BOX], "b.jpg": [], "c.jpg": [], "d.jpg": [BOX], "e.jpg": []}, status="human")
    document["images"][3]["status"], document["images"][4]["status"] = "confident", "doubtful"
    labels = read(document)
    assert list(labels.images) == ["a.jpg", "b.jpg", "c.jpg"]
    assert "d.jpg, e.jpg" in labels.warnings[0]


def test_read_labels_reads_a_zip_like_its_directory(tmp_path, read):
    with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("annotations/instances_train.json", json.dumps(make_coco({"a.jpg": [BOX]})))
        archive.writestr("annotations/instances_val.json", json.dumps(make_coco({"b.jpg": [BOX]})))
        archive.writestr("annotations/captions_val.json", "{}")
        archive.writestr("__MACOSX/annotations/._instances_val.json", "?")
        archive.extractall(tmp_path / "export")
    for source in ("export.zip", "export"):
        assert list(read(tmp_path / source).images) == ["a.jpg", "b.jpg"]


def test_read_predictions_takes_names_from_the_ground_truth(save):
    ground_truth = save(make_coco({"a.jpg": [BOX], "b.jpg": [BOX]}, {3: "jar", 1: "cup"}))
    result = {"image_id": 1, "category_id": 1, "bbox": BOX, "score": 0.25}
    boxes = read_predictions(save([result], "found.json"), ground_truth).images["b.jpg"].boxes
    assert (boxes.class_id.tolist(), boxes.score.tolist()) == ([1], [0.25])
    assert [len(image.boxes) for image in read_predictions(save([], "found.json"), ground_truth).images.values()] == [
        0,
        0,
    ]
    assert np.array_equal(read_predictions(ground_truth, ground_truth).images["a.jpg"].boxes.xywh, [BOX])
    for wrong, message in (({"image_id": 9}, "image_id 9"), ({"score": None}, "`score`")):
        with pytest.raises(GramsldError, match=f"found.json.*{message}"):
            read_predictions(save([result | wrong], "found.json"), ground_truth)


def test_read_dataset_keeps_values_unchanged(save):
    image = read_dataset(save(make_coco({"z.jpg": [{"bbox": [90, 0, 20, 5], "score": 0.5}]}))).images["z.jpg"]
    assert (image.status, image.boxes.xywh.tolist()) == ("", [[90, 0, 20, 5]])


@pytest.mark.parametrize("source", ["exports", "exports.zip"])
@pytest.mark.parametrize("correction", [[[11, 20, 30, 15]], [BOX, BOX], [], [{"bbox": BOX, "iscrowd": 1}]])
def test_read_labels_names_both_files_that_disagree(tmp_path, read, source, correction):
    with zipfile.ZipFile(tmp_path / "exports.zip", "w") as archive:
        archive.writestr("first.json", json.dumps(make_coco({"a.jpg": [BOX], "b.jpg": [BOX]})))
        archive.writestr("corrected.json", json.dumps(make_coco({"A.JPG": correction})))
        archive.extractall(tmp_path / "exports")
    with pytest.raises(GramsldError, match=r"corrected\.json and .*first\.json have different boxes for a\.jpg"):
        read(tmp_path / source)


def test_read_labels_accepts_files_that_agree(tmp_path, save, read):
    (tmp_path / "exports").mkdir()
    save(make_coco({"a.jpg": [BOX, [1, 2, 3, 4]]}), "exports/first.json")
    save(make_coco({"a.jpg": [[1.004, 2, 3, 4], BOX], "b.jpg": [BOX]}, {0: "jar", 1: "cup"}), "exports/second.json")
    assert [len(image.boxes) for image in read(tmp_path / "exports").images.values()] == [2, 1]


@pytest.mark.parametrize("copy", ["a (1).xml", "corrected/a.xml"])
def test_read_labels_compares_per_image_files(tmp_path, read, copy):
    corners = "<xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax>"
    element = f"<object><name>cup</name><bndbox>{corners}</bndbox></object>"
    text = f"<annotation><filename>a.jpg</filename>{element}</annotation>"
    for name in ("a.xml", copy):
        Location.parse(tmp_path / "voc" / name).write(text.encode())
    assert list(read(tmp_path / "voc").images) == ["a.jpg"]
    (tmp_path / "voc" / copy).write_text(text.replace("30", "50"))
    with pytest.raises(GramsldError, match="different boxes") as caught:
        read(tmp_path / "voc")
    assert "voc/a.xml" in str(caught.value) and f"voc/{copy}" in str(caught.value)


def test_read_labels_never_takes_a_blank_requested_image_as_background(read):
    requested = ["a.jpg", "b.jpg", "c.jpg"]
    with pytest.raises(GramsldError, match="2 of 3 images have no boxes"):
        read(make_coco({"a.jpg": [BOX], "b.jpg": [], "c.jpg": []}), requested_names=requested)
    document = make_coco({"a.jpg": [BOX], "b.jpg": [BOX], "c.jpg": []})
    labels = read(document, requested_names=requested)
    assert list(labels.images) == ["a.jpg", "b.jpg"] and "not labelled yet" in labels.warnings[0]
    assert list(read(document, requested_names=requested, empty="empty").images) == requested


def test_read_labels_allows_a_source_without_boxes_on_request(read):
    labels = read(make_coco({"a.jpg": []}, status="human"), require_boxes=False)
    assert (list(labels.images), labels.warnings) == (["a.jpg"], [])


def test_read_labels_refuses_unedited_suggestions(tmp_path, read):
    package, boxes = Location.parse(tmp_path / "package"), Detections.of([10.004, 20, 40, 35], 1)
    items = [LabelledImage(name, (100, 60), boxes) for name in ("a.jpg", "b.jpg")]
    write_package(package, Location.parse(tmp_path), ["jar", "cup"], items)
    unedited = {"a.jpg": [BOX], "b.jpg": [BOX]}
    with pytest.raises(GramsldError, match="repeats the automatic boxes"):
        read(make_coco(unedited), package=package)
    for document in (make_coco(unedited | {"b.jpg": [[11, 20, 30, 15]]}), make_coco(unedited, status="human")):
        assert len(read(document, package=package).images) == 2
