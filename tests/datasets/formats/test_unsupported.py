import pytest

from gramsld_ray.errors import GramsldError

FILES = [
    ("VIA", "x.json", {"a.jpg123": {"filename": "a.jpg", "size": 123, "regions": []}}),
    ("VIA", "x.csv", "filename,file_size,region_shape_attributes,region_attributes\na.jpg,1,{},{}"),
    ("VoTT", "x-asset.json", {"asset": {"name": "a.jpg"}, "regions": []}),
    ("Supervisely", "a.jpg.json", {"size": {"width": 100, "height": 60}, "objects": [], "tags": []}),
    ("V7 Darwin", "a.json", {"version": "2.0", "item": {"name": "a.jpg"}, "annotations": []}),
    ("Labelbox", "x.ndjson", {"data_row": {"external_id": "a.jpg"}}),
    ("dlib XML", "x.xml", "<dataset><images><image file='a.jpg'/></images></dataset>"),
    ("DOTA", "a.txt", "10 20 40 20 40 35 10 35 cup 0"),
    ("MOT or VisDrone", "gt.txt", "1,1,10,20,30,15,1,1,0.8"),
    ("KITTI tracking", "0000.txt", "0 1 Van 0 0 1.5 10 20 40 35 1.4 1.7 4.1 -2.5 1.6 22.0 1.4"),
    ("Keras YOLO", "x.txt", "a.jpg 10,20,40,35,0 1,2,3,4,1"),
    ("class names with pixel coordinates", "a.txt", "cup 10 20 40 35"),
    ("TFRecord", "x.tfrecord", b"{\x01\0\0\0\0\0\0\xff\xfe"),
    ("Other formats", "x.json", {"image": "a.jpg", "annotations": [{"box": [1, 2, 3, 4]}]}),
    ("Other formats", "x.bin", b"\x80\x04\x95"),
]


@pytest.mark.parametrize(("format_name", "name", "content"), FILES, ids=[file[0] for file in FILES])
def test_read_source_reports_unsupported_format(read_export, format_name, name, content):
    with pytest.raises(GramsldError, match="unsupported") as caught:
        read_export({name: content}, name)
    assert format_name in str(caught.value).rpartition(name)[2]
    with pytest.raises(GramsldError, match="unsupported"):
        read_export({})


def test_read_source_skips_other_files_among_labels(read_export):
    files = {name: content for _, name, content in FILES[:4]}
    result = read_export(files | {"a.txt": "0 0.5 0.5 0.2 0.2", "all.csv": "b.jpg,1,2,3,4,cup"})
    assert list(result.boxes) == ["a.jpg"] and "x-asset.json (VoTT)" in result.warnings and "all.csv" in result.warnings
