import pytest

from gramsld_ray.errors import GramsldError

VALUES = "0.00 0 1.5 10.0 20.0 40.0 35.0 1.4 1.7 4.1 -2.5 1.6 22.0 1.4"


@pytest.mark.parametrize("label", ["Van", "traffic cone", "3"])
@pytest.mark.parametrize("score", ["", " 1.0"])
def test_parse_kitti_reads_boxes(read_export, label, score):
    files = {
        "label_2/a.txt": f"{label} {VALUES}{score}\r\n",
        "label_2/b.txt": "",
        "calib/a.txt": "P0:" + " 7.0e+02" * 12,
    }
    assert read_export(files, empty="empty").boxes == {"a.jpg": [(label, 10, 20, 40, 35)], "b.jpg": []}


def test_parse_kitti_reads_dontcare_as_ignore_region(read_export):
    result = read_export({"a.txt": f"DontCare -1 -1 -10 50 5 60 15 -1 -1 -1 -1000 -1000 -1000 -10\nVan {VALUES}"})
    assert (result.classes, result.boxes) == (["Van"], {"a.jpg": [("ignore", 50, 5, 60, 15), ("Van", 10, 20, 40, 35)]})


def test_is_kitti_row_leaves_yolo_polygon_of_same_length(read_export):
    assert read_export({"a.txt": "0 0 0" + " 0.5 0.5" * 6}).boxes == {"a.jpg": [("0", 0, 0, 50, 30)]}


def test_parse_kitti_names_truncated_row(read_export):
    with pytest.raises(GramsldError, match=r"a\.txt, line 2 should be a KITTI row"):
        read_export({"a.txt": f"Van {VALUES}\nVan 0 0 1.5 10"})
