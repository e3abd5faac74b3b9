import random

import cv2
import numpy as np
import pytest
from pyarrow import fs

from gramsld_ray.data.images import UnreadableImageError, read_header, read_image
from gramsld_ray.data.listing import list_images, locate_images
from gramsld_ray.data.storage import Location


def write_video(path, frames=300, rate=30.0, codec="mp4v"):
    """Each frame shows its number in binary, as stripes."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), rate, (160, 32))
    for number in range(frames):
        stripes = np.repeat([255 * (number >> bit & 1) for bit in range(10)], 16).astype(np.uint8)
        writer.write(np.tile(stripes[None, :, None], (32, 1, 3)))
    writer.release()


def decode_frame_number(file):
    return sum(int(value > 127) << bit for bit, value in enumerate(read_image(file).rgb[16, 8::16, 0]))


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a b é.MP4", "mp4v"), ("a.avi", "MJPG"), ("a.avi", "XVID"), ("a.mkv", "mp4v"), ("a.mpg", "PIM1")],
)
def test_read_image_returns_the_same_frame_in_any_order(tmp_path, name, codec):
    write_video(tmp_path / name, rate=29.97, codec=codec)
    directory = Location.parse(tmp_path)
    names = [file.name for file in list_images(directory)]
    assert names == [f"{name}_frame{30 * second:06}.jpg" for second in range(10)]
    assert read_header(directory / names[3]).size_wh == (160, 32)
    for number in [*range(5), 4, 299, 0, *random.Random(0).sample(range(300), 30)]:
        assert decode_frame_number(directory / f"{name}_frame{number:06}.jpg") == number


def test_list_images_returns_a_superset_at_a_higher_frame_rate(tmp_path):
    write_video(tmp_path / "a.mp4", frames=100, rate=25)
    slow, fast, every = (set(list_images(Location.parse(tmp_path), None, rate)) for rate in (2, 6, 240))
    assert (len(slow), len(fast), len(every)) == (8, 24, 100)
    assert slow < fast < every


def test_locate_images_accepts_one_remote_video(tmp_path):
    write_video(tmp_path / "a.mp4", frames=61)
    write_video(tmp_path / "b.mp4", frames=61)
    store = Location(fs.SubTreeFileSystem(str(tmp_path.parent), fs.LocalFileSystem()), tmp_path.name)
    directory, files = locate_images(store / "b.mp4")
    assert [file.name[:5] for file in files] == ["b.mp4"] * 3
    assert [decode_frame_number(directory / file.name) for file in files] == [0, 30, 60]


def test_read_image_reopens_a_modified_video(tmp_path):
    write_video(tmp_path / "a.mp4", frames=10)
    frame = Location.parse(tmp_path) / "a.mp4_frame000020.jpg"
    with pytest.raises(UnreadableImageError, match="ends"):
        read_image(frame)
    write_video(tmp_path / "a.mp4", frames=30)
    assert decode_frame_number(frame) == 20


@pytest.mark.parametrize(
    ("content", "cause"), [(b"#EXTM3U\nother.mp4\n", "not a video"), (b"", "not a video"), (None, "damaged")]
)
def test_list_images_lists_an_invalid_video_as_one_unreadable_frame(tmp_path, content, cause):
    write_video(tmp_path / "a.mp4", frames=30)
    (tmp_path / "a.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:300] if content is None else content)
    (file,) = list_images(Location.parse(tmp_path))
    with pytest.raises(UnreadableImageError, match=rf"a\.mp4: .*{cause}"):
        read_image(Location.parse(tmp_path) / file.name)
