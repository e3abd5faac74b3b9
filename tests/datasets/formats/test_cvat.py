import json

import pytest

from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.cvat import LABEL_LIST, write_cvat
from gramsld_ray.errors import GramsldError

VARIABLE_TIMESTAMPS = [*range(40), *range(40, 160, 4)]
FRAME_COUNT = len(VARIABLE_TIMESTAMPS)
SIZE = "<original_size><width>200</width><height>40</height></original_size>"
TASK, JOB = f"<task>{SIZE}<source>clip.mkv</source></task>", f"<job><mode>interpolation</mode></job>{SIZE}"


def format_bar(index):
    return f'xtl="{2 * index}" ytl="0" xbr="{2 * index + 8}" ybr="40"'


def make_export(body, meta=""):
    return {"annotations.xml": f"<annotations><meta>{meta}</meta>{body}</annotations>"}


def make_track_export(meta):
    boxes = "".join(f'<box frame="{index}" outside="0" {format_bar(index)}/>' for index in range(FRAME_COUNT))
    return make_export(f'<track label="bar">{boxes}</track>', meta)


def make_image_export(meta):
    images = (f'<image name="frame_{i:06}"><box label="bar" {format_bar(i)}/></image>' for i in range(FRAME_COUNT))
    return make_export("".join(images), meta)


def make_coco_export():
    indices = range(FRAME_COUNT)
    document = {
        "licenses": [{"name": "", "id": 0, "url": ""}],
        "categories": [{"id": 1, "name": "bar"}],
        "images": [{"id": i, "file_name": f"frame_{i:06}.PNG", "width": 200, "height": 40} for i in indices],
        "annotations": [{"image_id": i, "category_id": 1, "bbox": [2 * i, 0, 8, 40]} for i in indices],
    }
    return {"annotations/instances_default.json": document}


def make_yolo_export():
    rows = {f"obj_train_data/frame_{i:06}.txt": f"0 {(2 * i + 4) / 200} 0.5 0.04 1" for i in range(FRAME_COUNT)}
    return rows | {"obj.names": "bar", "train.txt": "data/obj_train_data/frame_000000.PNG"}


VIDEO_EXPORTS = {
    "task tracks": make_track_export(TASK),
    "task images": make_image_export(TASK),
    "job tracks": make_track_export(JOB),
    "job images": make_image_export(JOB),
    "coco": make_coco_export(),
    "yolo": make_yolo_export(),
}


@pytest.mark.parametrize("timestamps", [range(FRAME_COUNT), VARIABLE_TIMESTAMPS], ids=["constant", "variable"])
@pytest.mark.parametrize("files", VIDEO_EXPORTS.values(), ids=VIDEO_EXPORTS)
def test_read_labels_matches_frames_by_decode_index(read_export, write_bar_video, find_bar, files, timestamps):
    write_bar_video("day/clip.mkv", timestamps)
    result = read_export(files, frames_per_second=4)
    assert len(result.boxes) >= 10 and "does not sample" in result.warnings
    assert result.boxes == {name: [("bar", find_bar(name), 0, find_bar(name) + 8, 40)] for name in result.boxes}


def test_read_labels_selects_job_video_by_size_or_refuses(read_export, write_bar_video):
    write_bar_video("clip.mkv", range(FRAME_COUNT))
    write_bar_video("tall.mkv", range(FRAME_COUNT), size_wh=(200, 80))
    assert {name[:8] for name in read_export(make_track_export(JOB)).boxes} == {"clip.mkv"}
    write_bar_video("other.mkv", range(FRAME_COUNT))
    with pytest.raises(GramsldError, match=r"could be any of clip\.mkv, other\.mkv"):
        read_export({})


@pytest.mark.parametrize("files", [make_track_export(TASK), make_image_export("<job><mode>annotation</mode></job>")])
def test_read_labels_does_not_substitute_another_video(read_export, write_bar_video, files):
    write_bar_video("other.mkv", range(FRAME_COUNT))
    with pytest.raises(GramsldError, match="matches an image"):
        read_export(files)


def test_parse_cvat_merges_groups_of_one_class(read_export):
    shapes = """
        <polygon label="cup" group_id="1" points="10,20;15,35;12,25"/>
        <mask label="cup" group_id="1" rle="0, 50" left="30" top="22" width="10" height="5"/>
        <box label="lid" group_id="1" xtl="1" ytl="1" xbr="5" ybr="5"/>
        <box label="cup" group_id="0" xtl="50" ytl="1" xbr="55" ybr="5"/>
        <box label="cup" group_id="0" xtl="60" ytl="1" xbr="65" ybr="5"/>"""
    assert read_export(make_export(f'<image name="a.jpg">{shapes}</image>')).boxes == {
        "a.jpg": [("cup", 10, 20, 40, 35), ("lid", 1, 1, 5, 5), ("cup", 50, 1, 55, 5), ("cup", 60, 1, 65, 5)]
    }


def test_parse_cvat_merges_grouped_tracks(read_export):
    tracks = "".join(f'<track label="bar" group_id="3"><box frame="0" {format_bar(i)}/></track>' for i in (1, 9))
    result = read_export(make_export(tracks), image_names=["frame_000000.png"])
    assert result.boxes == {"frame_000000.png": [("bar", 2, 0, 26, 40)]}


def test_parse_cvat_encloses_cuboid(read_export):
    corners = {"tl": (10, 20), "bl": (10, 30), "tr": (30, 20), "br": (30, 30)}
    attributes = " ".join(
        f'x{name}{face}="{x + 5 * face}" y{name}{face}="{y + face}"'
        for face in (1, 2)
        for name, (x, y) in corners.items()
    )
    result = read_export(make_export(f'<image name="a.jpg"><cuboid label="cup" {attributes}/></image>'))
    assert result.boxes == {"a.jpg": [("cup", 15, 21, 40, 32)]}


def test_write_cvat_gives_each_label_a_type(tmp_path):
    write_cvat(Location.parse(tmp_path), ["cup", "jar"], [], 0)
    assert [label["type"] for label in json.loads((tmp_path / LABEL_LIST).read_text())] == ["any", "any"]
