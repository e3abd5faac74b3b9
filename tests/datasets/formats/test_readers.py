"""Each tool's encoding of one box: a cup from (10, 20) to (40, 35) in a.jpg, 100×60."""

import io
import json
import zipfile

import pytest
from PIL import Image

from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats import sources
from gramsld_ray.datasets.labels import read_dataset, read_labels, read_predictions
from gramsld_ray.errors import GramsldError

CUP = [10, 20, 40, 35]
BNDBOX = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>35</ymax></bndbox>"
CVAT_BOX = '<box label="cup" xtl="10" ytl="20" xbr="40" ybr="35"/>'
PERCENT = {"x": 10, "y": 100 / 3, "width": 30, "height": 25}
LINE = "0 0.25 0.458333333333 0.3 0.25\n"


def make_voc(*objects, name="a.jpg", size=(100, 60)):
    things = "".join(f"<object><name>cup</name>{thing}</object>" for thing in objects)
    sides = "<width>{}</width><height>{}</height>".format(*size)
    return f"<annotation><filename>{name}</filename><size>{sides}</size>{things}</annotation>"


def make_cvat(*shapes, name="a.jpg"):
    return f'<annotations><image id="0" name="{name}" width="100" height="60">{"".join(shapes)}</image></annotations>'


def make_labelme(points, kind="rectangle", path="..\\photos\\a.jpg"):
    return {"imagePath": path, "shapes": [{"label": "cup", "points": points, "shape_type": kind}]}


def make_region(kind="rectanglelabels", value=PERCENT, **fields):
    sides = {"original_width": 100, "original_height": 60}
    return {"id": "r", "type": kind, "value": value | {kind: ["cup"]}} | sides | fields


def make_task(name, *annotations, **fields):
    entries = [each if isinstance(each, dict) else {"result": each} for each in annotations]
    return {"data": {"image": f"/data/local-files/?d=photos/{name}"}, "annotations": entries} | fields


def make_zip(files, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, text in files.items():
            archive.writestr(name, encode_content(text))
    return content.getvalue()


def encode_content(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


@pytest.fixture
def read(tmp_path):
    def read(files, source="", image_names=("a.jpg", "b.jpg", "c.jpg"), orientation=1, **options):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for name in image_names:
            (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (60, 100) if orientation >= 5 else (100, 60)).save(tmp_path / "photos" / name, exif=exif)
        for name, content in files.items():
            Location.parse(tmp_path / "export" / name).write(encode_content(content))
        directory = Location.parse(tmp_path / "photos")
        return read_labels([tmp_path / "export" / source], directory, list_images(directory), **options)

    return read


def get_boxes(labels):
    return {name: image.boxes.xyxy.round(4).tolist() for name, image in labels.images.items()}


ENCODINGS = {
    "VOC": {
        "Annotations/a.xml": make_voc(BNDBOX),
        "ImageSets/Main/cup.txt": "000001 -1",
        "labelmap.txt": "background:::",
    },
    "VOC without a size": {"a.xml": make_voc(BNDBOX, size=(0, 0))},
    "VOC, corners swapped": {
        "a.xml": make_voc(BNDBOX.replace("xmin", "X").replace("xmax", "xmin").replace("X", "xmax"))
    },
    "VOC, renamed with its image": {"a.xml": make_voc(BNDBOX, name="b.jpg")},
    "VOC, numbered": {"0001.xml": make_voc(BNDBOX, name="A.JPG")},
    "VOC with parts": {"a.xml": make_voc(f"<part><name>lid</name>{BNDBOX.replace('10', '1')}</part>{BNDBOX}")},
    "web LabelMe": {"a.xml": make_voc("<polygon><pt><x>10</x><y>35</y></pt><pt><x>40</x><y>20</y></pt></polygon>")},
    "LabelMe": {"a.json": make_labelme([[40, 35], ["10", "20"]])},
    "LabelMe polygon": {"a.json": make_labelme([[10, 30], [25, 20], [40, 35]], None)},
    "CVAT": {"annotations.xml": make_cvat(CVAT_BOX)},
    "CVAT rotated": {
        "x.xml": make_cvat('<box label="cup" xtl="17.5" ytl="12.5" xbr="32.5" ybr="42.5" rotation="90"/>')
    },
    "CVAT polygon": {"x.xml": make_cvat('<polygon label="cup" points="10,30;25,20;40,35"/>')},
    "CVAT ellipse": {"x.xml": make_cvat('<ellipse label="cup" cx="25" cy="27.5" rx="7.5" ry="15" rotation="90"/>')},
    "CVAT mask": {"x.xml": make_cvat('<mask label="cup" rle="0, 450" left="10" top="20" width="30" height="15"/>')},
    "Label Studio": {"x.json": [make_task("a.jpg", [make_region()])]},
    "Label Studio without sizes": {
        "x.json": [make_task("a.jpg", [make_region(original_width=None, original_height=None)])]
    },
    "Label Studio rotated": {
        "x.json": [
            make_task("a.jpg", [make_region(value=PERCENT | {"x": 40, "width": 15, "height": 50, "rotation": 90})])
        ]
    },
    "Label Studio polygon": {
        "x.json": [make_task("a.jpg", [make_region("polygonlabels", {"points": [[10, 100 / 3], [40, 175 / 3]]})])]
    },
    "Label Studio, class apart": {
        "x.json": [make_task("a.jpg", [make_region(type="rectangle") | {"value": PERCENT}, make_region("labels")])]
    },
    "Ultralytics": {"data.yaml": "names: {0: cup}", "labels/train/a.txt": LINE, "README.txt": "Café".encode("cp1252")},
    "Roboflow": {"data.yaml": "names: [cup]", "test/labels/a_jpg.rf.0a1b.txt": LINE},
    "Darknet": {"obj.names": "cup\n", "train.txt": "data/obj/a.jpg", "obj/a.txt": LINE},
    "YOLO polygon": {"classes.txt": "cup", "a.txt": "0 .1 .5 .25 .333333333 .4 .583333333"},
    "YOLO with a track id": {"classes.txt": "cup", "a.txt": LINE.strip() + " 17"},
    "YOLO pose": {"data.yaml": "names: [cup]\nkpt_shape: [1, 3]", "a.txt": LINE.strip() + " 0.9 0.9 2"},
    "Label Studio's YOLO": {
        "classes.txt": "jar\ncup",
        "notes.json": {"categories": [{"id": 0, "name": "cup"}]},
        "labels/0a1b2c3d__a.txt": LINE,
    },
}


@pytest.mark.parametrize("files", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("orientation", [1, 6])
def test_read_labels_gives_the_same_upright_box_in_every_format(read, files, orientation):
    for labels in (
        read(files, orientation=orientation),
        read({"all.zip": make_zip(files)}, "all.zip", (), orientation),
    ):
        assert (labels.classes, get_boxes(labels)) == (["cup"], {"a.jpg": [CUP]})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["VOC", "LabelMe", "CVAT", "Label Studio", "Darknet", "Roboflow"])
def test_read_labels_accepts_windows_encodings(read, kind, encoding):
    def saved(text):
        text = encode_content(text).decode().replace("cup", "tasse à café").replace("a.jpg", "É 1.JPG")
        return text.replace("\n", "\r\n").encode(encoding)

    names = {name: name.replace("a.txt", "É 1.TXT").replace("a_jpg", "E_1_jpg") for name in ENCODINGS[kind]}
    labels = read({names[name]: saved(text) for name, text in ENCODINGS[kind].items()}, image_names=["é 1.jpg"])
    assert (labels.classes, get_boxes(labels)) == (["tasse à café"], {"é 1.jpg": [CUP]})


@pytest.mark.parametrize("source", ["data.yaml", "train", "train/labels", "train/labels/a.txt"])
def test_read_labels_finds_class_names_from_any_part_of_a_yolo_dataset(read, source):
    assert read({"data.yaml": "names: [no, 007]", "train/labels/a.txt": LINE}, source).classes == ["no", "007"]


def test_read_labels_warns_of_missing_yolo_class_names(read):
    labels = read({"a.txt": "3" + LINE[1:]})
    assert labels.classes == ["3"] and "named by their numbers" in labels.warnings[0]


def test_read_labels_matches_label_files_by_directory_or_reports_both(read):
    image_names = ["train/images/1.jpg", "val/images/1.jpg", "x.jpg", "x.png"]
    assert list(read({"val/labels/1.txt": LINE, "x.png.txt": LINE}, image_names=image_names).images) == [
        image_names[1],
        "x.png",
    ]
    assert list(read({"voc/x.xml": make_voc(BNDBOX, name="x.png")}, "voc").images) == ["x.png"]
    for name, both in (("1.txt", "train/images/1.jpg, val/images/1.jpg"), ("x.txt", "x.jpg, x.png")):
        with pytest.raises(GramsldError, match=both):
            read({name: LINE}, name)


def test_read_labels_rotates_voc_boxes_and_ignores_difficult(read):
    stored = "<bndbox><xmin>20</xmin><ymin>60</ymin><xmax>35</xmax><ymax>90</ymax></bndbox>"
    labels = read({"a.xml": make_voc(stored, stored + "<difficult>1</difficult>", size=(60, 100))}, orientation=6)
    assert get_boxes(labels) == {"a.jpg": [CUP, CUP]}
    assert labels.images["a.jpg"].boxes.ignore.tolist() == [False, True]


def test_read_labels_encloses_a_labelme_circle(read):
    assert get_boxes(read({"a.json": make_labelme([[20, 20], [23, 24]], "circle")})) == {"a.jpg": [[15, 15, 25, 25]]}


def test_read_labels_takes_only_submitted_tasks(read):
    box = [make_region()]
    tasks = [
        make_task("a.jpg", {"result": box, "updated_at": "2025-02"}, {"result": box * 0, "updated_at": "2025-01"}),
        make_task("accepted.jpg", {"result": box, "parent_prediction": 7, "lead_time": 2.5}),
        make_task("empty.jpg", []),
        make_task("unopened.jpg", predictions=[7]),
        make_task("predicted.jpg", predictions=[{"result": box}]),
        make_task("draft.jpg", drafts=[{"result": box}]),
        make_task("skipped.jpg", {"result": box, "was_cancelled": True}),
        make_task("bulk.jpg", {"result": box, "parent_prediction": 7, "lead_time": None}),
        make_task("points.jpg", [make_region("keypointlabels")]),
    ]
    image_names = [each["data"]["image"].rpartition("/")[2] for each in tasks]
    labels = read({"x.json": tasks}, image_names=image_names, requested_names=image_names)
    assert get_boxes(labels) == {"a.jpg": [CUP], "accepted.jpg": [CUP], "empty.jpg": []}
    assert all(name in " ".join(labels.warnings) for name in image_names[3:])


def test_read_labels_rejects_unconfirmed_label_studio_blanks(read):
    files = ENCODINGS["Label Studio's YOLO"] | {"labels/0a1b2c3d__b.txt": ""}
    with pytest.raises(GramsldError, match=r"b\.jpg was opened; export as JSON"):
        read(files, requested_names=["a.jpg", "b.jpg"])
    assert get_boxes(read(files, empty="empty")) == {"a.jpg": [CUP], "b.jpg": []}


def test_read_labels_reports_unchanged_cvat_imports(read):
    assert "left unchanged" in read({"x.xml": make_cvat(CVAT_BOX.replace("/>", ' source="file"/>'))}).warnings[0]


@pytest.mark.parametrize("frame", ["frame_0000{}.png", "clip.mp4_frame0000{}.jpg"])
def test_read_labels_reads_cvat_tracks(read, frame):
    shapes = "".join(CVAT_BOX.replace('label="cup"', f'frame="{n}" outside="{int(n > 10)}"') for n in (10, 11))
    document = f'<annotations><meta><source>clip.mp4</source></meta><track label="cup">{shapes}</track></annotations>'
    labels = read({"x.xml": document}, image_names=[frame.format(n) for n in (10, 11, 12)])
    assert get_boxes(labels) == {frame.format(10): [CUP], frame.format(11): []}


def test_read_labels_skips_a_nested_run_directory(read):
    assert list(read({"a.xml": make_voc(BNDBOX), "run/run.json": {}, "run/labels.json": {"images": 1}}).images) == [
        "a.jpg"
    ]


def test_read_dataset_reads_other_formats(read, tmp_path):
    read({"x/a.xml": make_voc(BNDBOX), "y/a.txt": LINE, "z.json": [make_task("a.jpg", [make_region()])]}, "x")
    assert get_boxes(read_dataset(tmp_path / "export/x")) == {"a.jpg": [CUP]}
    assert list(get_boxes(read_predictions(tmp_path / "export/z.json", tmp_path / "export/x")).values()) == [[CUP]]
    with pytest.raises(GramsldError, match="no image sizes"):
        read_dataset(tmp_path / "export/y")


ENTITIES = "<!DOCTYPE a [<!ENTITY e {}>]><annotation><filename>&e;</filename></annotation>"
INVALID_FILES = [
    ({"a.xml": make_voc(BNDBOX.replace("10", "10,5"))}, "a.xml, <object> 1: `xmin` should be a number"),
    ({"a.xml": make_voc(BNDBOX, "")}, "a.xml, <object> 2 has no <bndbox>"),
    ({"a.xml": make_voc(BNDBOX)[:-5]}, "a.xml is not valid XML (unclosed token: line 1"),
    ({"a.xml": ENTITIES.format('"a.jpg"')}, "a.xml declares XML entities"),
    ({"a.xml": ENTITIES.format('SYSTEM "name.txt"')}, "a.xml declares XML entities"),
    ({"a.xml": "<a>" * 100_000}, "a.xml is nested more than 100 deep"),
    ({"x.xml": make_cvat(CVAT_BOX.replace('ybr="35"', ""))}, "x.xml, <image> a.jpg, shape 1: `ybr` is missing"),
    ({"a.json": make_labelme([[1, 2]])}, "a.json: `shapes[0]` needs at least two points"),
    (
        {"x.json": [make_task("a.jpg", [make_region(value=PERCENT | {"x": "NaN"})])]},
        "task 1, region 1: `x` should be a finite",
    ),
    ({"x.json": [{"image": "a.jpg", "annotation_id": 1}]}, "x.json is Label Studio's JSON-MIN"),
    ({"a.txt": LINE + "0 0.5 0.5"}, "a.txt, line 2 should be `class x y width height`"),
    ({"a.txt": LINE, "b.txt": "cup 0.5 0.5 0.1 0.1"}, "b.txt, line 1: cup should be a number"),
    ({"a.txt": LINE.replace(".", ",")}, "a.txt, line 1: 0,25 should be a number"),
    ({"a.txt": "0 0.5 0.5"}, "a.txt, line 1 should be"),
    ({"a.txt": "0 25 27 30 15"}, "a.txt, line 1 has the value 30"),
    ({"a.txt": "1" + LINE[1:], "classes.txt": "cup"}, "a.txt, line 1 has class 1, which"),
    ({"a.txt": LINE, "data.yaml": "names: [cup"}, "data.yaml is not valid YAML"),
    ({"a.txt": LINE, "classes.txt": "cup\ncafé".encode("cp1252")}, "classes.txt: line 2 is not UTF-8"),
    ({"a.txt": LINE, "a.xml": make_voc(BNDBOX)}, "give the files of one format"),
    ({"a.pdf": "1,2"}, "holds no boxes in a format that is known"),
]


@pytest.mark.parametrize(("files", "message"), INVALID_FILES, ids=[message for _, message in INVALID_FILES])
def test_read_labels_names_the_file_and_position_of_an_error(read, files, message):
    with pytest.raises(GramsldError) as caught:
        read(files)
    assert message in str(caught.value) and "\n" not in str(caught.value)


def test_read_labels_enforces_archive_limits(read, tmp_path, monkeypatch):
    nested = [make_zip({"a.xml": make_voc(BNDBOX)})]
    for _ in range(3):
        nested.append(make_zip({"inner.zip": nested[-1]}))
    assert get_boxes(read({"x.zip": nested[2]}, "x.zip")) == {"a.jpg": [CUP]}
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 10_000)
    for content, message in (
        (nested[3], "nested more than 3"),
        (make_zip({f"{n}.txt": " " * 4000 for n in range(3)}), "unpacks to more"),
        (make_zip({"../a.xml": make_voc(BNDBOX)}), "leads outside"),
        (make_zip({"a.xml": make_voc(BNDBOX)}, zipfile.ZIP_BZIP2), "bzip2"),
    ):
        with pytest.raises(GramsldError, match=message):
            read({"x.zip": content}, "x.zip")
    assert not list(tmp_path.rglob("*.xml"))
