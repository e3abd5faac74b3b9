import pytest

from gramsld_ray.errors import GramsldError

CUP = {"label": "cup", "coordinates": {"x": 25, "y": 27.5, "width": 30, "height": 15}}
BOX = ("cup", 10, 20, 40, 35)


@pytest.mark.parametrize(("image_key", "list_key"), [("image", "annotations"), ("imagefilename", "annotation")])
def test_collect_createml_reads_centres(read_export, image_key, list_key):
    entries = [{image_key: "b.jpg", list_key: []}, {image_key: "a.jpg", list_key: [CUP]}]
    assert read_export({"x.json": entries}, empty="empty").boxes == {"a.jpg": [BOX], "b.jpg": []}


def test_collect_createml_reads_one_file_for_each_image(read_export):
    files = {
        "a.json": [{"image": "a.jpg", "verified": False, "annotations": [CUP]}],
        "b.json": [{"image": "b.jpg", "verified": True, "annotations": []}],
    }
    assert read_export(files, empty="unlabelled").boxes == {"a.jpg": [BOX], "b.jpg": []}


def test_collect_createml_names_missing_value(read_export):
    with pytest.raises(GramsldError, match=r"image 1: `annotations\[0\].coordinates.y` is missing"):
        read_export({"x.json": [{"image": "a.jpg", "annotations": [CUP | {"coordinates": {"x": 1}}]}]})
