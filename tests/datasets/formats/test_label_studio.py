import pytest

from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.errors import GramsldError


def make_region(x, to_name="image", size_wh=(100, 60), **fields):
    value = {"x": x, "y": 0, "width": 10, "height": 50, "rectanglelabels": ["cup"]}
    sizes = {"original_width": size_wh[0], "original_height": size_wh[1]}
    return {"id": f"r{x}", "type": "rectanglelabels", "to_name": to_name, "value": value} | sizes | fields


def make_box(x):
    return ("cup", x, 0, x + 10, 30)


def make_files(data, *results):
    return {"tasks.json": [{"data": data, "annotations": [{"result": list(results)}]}]}


def make_video_files(*keyframes, rate=24):
    """Each keyframe is (frame, left edge in pixels, enabled)."""
    sequence = [
        {"frame": frame, "time": frame / rate, "enabled": enabled, "x": left / 2, "y": 0, "width": 4, "height": 100}
        for frame, left, enabled in keyframes
    ]
    result = {
        "id": "t",
        "type": "videorectangle",
        "to_name": "video",
        "value": {"sequence": sequence, "labels": ["bar"]},
    }
    return make_files({"video": "/data/upload/3/0a1b2c3d-clip.mkv"}, result)


@pytest.mark.parametrize("tags", [("image_1", "image_2"), ("img-1", "img-2")])
def test_parse_label_studio_assigns_regions_by_to_name(read_export, tags):
    data = {"image_1": "a.jpg", "image_2": "b.jpg", "reference": "c.jpg", "caption": "two cups"}
    result = read_export(make_files(data, make_region(10, tags[0]), make_region(50, tags[1], (200, 120))))
    assert result.boxes == {"a.jpg": [make_box(10)], "b.jpg": [make_box(50)]}


def test_parse_label_studio_assigns_regions_by_item_index(read_export):
    files = make_files(
        {"pages": ["a.jpg", "b.jpg", "c.jpg"]}, make_region(10, item_index=2), make_region(50, item_index=0)
    )
    assert read_export(files).boxes == {"a.jpg": [make_box(50)], "b.jpg": [], "c.jpg": [make_box(10)]}


@pytest.mark.parametrize(
    ("data", "fields", "message"),
    [
        ({"image": "a.jpg", "other": "b.jpg"}, {"to_name": "right"}, "several images .* `to_name` 'right'"),
        ({"images": ["a.jpg", "b.jpg"]}, {}, "lists 2 images, but a region's `item_index` is None"),
        ({"images": ["a.jpg", "b.jpg"]}, {"item_index": 2}, "`item_index` is 2"),
    ],
)
def test_parse_label_studio_rejects_ambiguous_region(read_export, data, fields, message):
    with pytest.raises(GramsldError, match=message):
        read_export(make_files(data, make_region(10, **fields)))


@pytest.mark.parametrize("suffix", ["", ".json"])
def test_read_labels_takes_latest_annotation_in_target_storage(read_export, suffix):
    annotations = [(9, "a.jpg", 10, False), (10, "a.jpg", 20, False), (11, "b.jpg", 30, False), (12, "c.jpg", 40, True)]
    files = {
        f"{id_}{suffix}": {
            "id": id_,
            "result": [make_region(x)],
            "was_cancelled": skipped,
            "task": {"data": {"image": name}},
        }
        for id_, name, x, skipped in annotations
    }
    assert read_export(files).boxes == {"a.jpg": [make_box(20)], "b.jpg": [make_box(30)]}
    assert read_export({}, f"11{suffix}").boxes == {"b.jpg": [make_box(30)]}


@pytest.mark.parametrize("rate", [24, 30])
def test_read_labels_interpolates_tracks_by_time(read_export, write_bar_video, find_bar, rate):
    write_bar_video("clip.mkv", range(90))
    boxes = read_export(
        make_video_files((1, 0, True), (2 * rate + 1, 120, False), rate=rate), frames_per_second=3
    ).boxes
    assert list(boxes) == [f"clip.mkv_frame{number:06}.jpg" for number in range(0, 61, 10)]
    assert boxes == {name: [("bar", find_bar(name), 0, find_bar(name) + 8, 40)] for name in boxes}


def test_read_labels_follows_track_lifespan(read_export, write_bar_video):
    write_bar_video("clip.mkv", range(60), rate=10)
    boxes = read_export(make_video_files((25, 10, False), (73, 50, True))).boxes
    assert {int(name[-10:-4]): frame_boxes[0][1] for name, frame_boxes in boxes.items()} == {
        10: 10,
        30: 50,
        40: 50,
        50: 50,
    }


def test_read_labels_interpolates_tracks_at_variable_frame_rate(read_export, write_bar_video, find_bar):
    write_bar_video("clip.mkv", [*range(30), *range(30, 151, 4)])
    files = make_video_files((1, 0, True), (31, 60, True), (151, 120, True), rate=30)
    boxes = read_export(files, frames_per_second=3).boxes
    assert len(boxes) == 16
    assert [frame_boxes[0][1] for frame_boxes in boxes.values()] == pytest.approx(
        [find_bar(name) for name in boxes], abs=0.1
    )


def test_read_labels_reports_tracks_without_their_video(read_export, tmp_path):
    with pytest.raises(GramsldError, match="their video is missing"):
        read_export(make_video_files((1, 0, True)))
    with pytest.raises(GramsldError, match="`gramsld convert` it"):
        read_dataset(tmp_path / "export")
