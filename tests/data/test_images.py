import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageOps

from gramsld_ray.data import images
from gramsld_ray.data.images import UnreadableImageError, encode_portable_copy, is_recovered, read_header, read_image
from gramsld_ray.data.storage import Location


def save_image(path, image, **options):
    image.save(path, **options)
    return Location.parse(path)


def generate_noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def build_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_read_image_applies_exif_orientation_once(tmp_path, suffix, orientation):
    plain = read_image(save_image(tmp_path / f"plain.{suffix}", generate_noise(12, 8))).rgb
    expected = Image.fromarray(plain)
    expected.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(expected)
    file = save_image(tmp_path / f"a.{suffix}", generate_noise(12, 8), exif=build_exif(orientation))
    decoded = read_image(file)
    assert decoded.size_wh == read_header(file).size_wh == expected.size
    assert np.array_equal(decoded.rgb, expected)
    assert decoded.rgb.flags.writeable


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "rgb"),
    [
        ("1", 1, "bmp", (255, 255, 255)),
        ("L", 90, "jpg", (90, 90, 90)),
        ("I;16", 128 * 257, "png", (128, 128, 128)),
        ("I;16B", 2056, "tif", (128, 128, 128)),
        ("F", 0.2, "tif", (51, 51, 51)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("P", (10, 200, 30), "png", (10, 200, 30)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 204), "png", (51, 51, 51)),
    ],
)
def test_read_image_converts_each_mode_to_rgb(tmp_path, mode, value, suffix, rgb):
    decoded = read_image(save_image(tmp_path / f"a.{suffix}", Image.new(mode, (6, 4), value)))
    assert (decoded.rgb.shape, decoded.rgb.dtype) == ((4, 6, 3), np.uint8)
    assert tuple(decoded.rgb[0, 0]) == rgb


@pytest.mark.parametrize(
    ("min_pixels", "shape"), [(1, (40, 30)), (4800, (80, 60)), (4801, (160, 120)), (10**6, (320, 240))]
)
def test_read_image_keeps_min_pixels(tmp_path, min_pixels, shape):
    decoded = read_image(save_image(tmp_path / "a.jpg", generate_noise(320, 240), exif=build_exif(6)), min_pixels)
    assert (decoded.rgb.shape[:2], decoded.size_wh) == (shape, (240, 320))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_read_header_reads_past_large_metadata(tmp_path, suffix):
    file = save_image(tmp_path / f"a.{suffix}", generate_noise(500, 400), icc_profile=os.urandom(300_000))
    assert read_header(file).size_wh == (500, 400)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp"])
def test_read_image_rejects_a_truncated_file(tmp_path, suffix):
    file = save_image(tmp_path / f"a.{suffix}", generate_noise(64, 64))
    file.write(file.read()[:1500])
    with pytest.raises(UnreadableImageError, match="damaged"):
        read_image(file)


@pytest.mark.parametrize("read", [read_image, read_header])
@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jpg", None, "missing"),
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"<html>", "not an image"),
        ("a.heic", b"\0\0\0\x18ftypheic", "not an image"),
        ("a.jxl", b"\xff\x0a", "convert it"),
        ("a.NEF", b"II*\0", "convert it"),
        ("a.bmp", b"BM" + struct.pack("<I4xIIiiHH24x", 54, 54, 40, 30000, 30000, 1, 24), "250 megapixels"),
    ],
)
def test_unreadable_image_error_keeps_its_reason_when_pickled(tmp_path, read, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableImageError, match=name) as caught:
        read(Location.parse(tmp_path / name))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert reason in copy.reason and name not in copy.reason
    assert str(copy) == str(caught.value)


@pytest.mark.parametrize("read", [read_image, read_header])
@pytest.mark.parametrize(
    ("error", "expected_error"),
    [(OSError("timed out"), OSError), (OSError("AWS Error ACCESS_DENIED"), UnreadableImageError)],
)
def test_read_image_propagates_transient_storage_errors(read, error, expected_error):
    with pytest.raises(expected_error):
        read(Location(Mock(**{"open_input_file.side_effect": error}), "bucket/a.jpg"))


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}])
@pytest.mark.parametrize("min_pixels", [None, 1, 700, 3000])
def test_read_image_gives_equal_pixels_with_both_jpeg_decoders(tmp_path, options, min_pixels):
    file = save_image(tmp_path / "a.jpg", generate_noise(131, 97), **options)
    plain = read_image(file, min_pixels).rgb
    file.write(file.read() + b"a phone's trailer, which is left to Pillow")
    assert np.array_equal(plain, read_image(file, min_pixels).rgb)


HEIC_FILE = Location.parse(Path(__file__).parent / "fixtures/rotated.heic")
"""Stored sideways with both an `irot` box and an EXIF orientation, as a phone does. Upright, it is 100×60."""


def get_white_box(rgb):
    return Image.fromarray(rgb[..., 0] > 127).getbbox()


def test_read_image_rotates_heic_once(tmp_path):
    assert read_header(HEIC_FILE).size_wh == (100, 60)
    assert get_white_box(read_image(HEIC_FILE).rgb) == (10, 20, 40, 36)
    (tmp_path / "copy.jpg").write_bytes(encode_portable_copy(HEIC_FILE, ".jpg")[0])
    with Image.open(tmp_path / "copy.jpg") as copy:
        assert (copy.format, get_white_box(np.asarray(copy)), dict(copy.getexif())) == ("JPEG", (10, 20, 40, 36), {})


def test_is_recovered_retries_heic_that_format_1_could_not_read():
    assert is_recovered(HEIC_FILE, "HEIC, JPEG XL and camera RAW are not supported; convert it to JPEG")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "I;16", "1"])
def test_read_image_gives_the_same_pixels_in_strips(tmp_path, monkeypatch, mode):
    image = (
        generate_noise(31, 17).convert("L").convert(mode) if mode == "I;16" else generate_noise(31, 17).convert(mode)
    )
    file = save_image(tmp_path / "a.png", image, exif=build_exif(6), **({"transparency": 0} if mode == "P" else {}))
    expected = read_image(file).rgb
    monkeypatch.setattr(images, "_STRIP_PIXELS", 100)
    assert np.array_equal(read_image(file).rgb, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is enforced only on Linux")
@pytest.mark.parametrize(("height", "reason"), [(15_560, "not enough memory"), (16_000, "250 megapixels")])
def test_read_image_reports_a_huge_image_without_a_traceback_or_warning(tmp_path, height, reason):
    (tmp_path / "a.bmp").write_bytes(b"BM" + struct.pack("<I4xIIiiHH24x", 54, 54, 40, 16_000, height, 1, 24))
    script = """
import resource, sys
from gramsld_ray.data.images import Location, UnreadableImageError, read_image
resource.setrlimit(resource.RLIMIT_DATA, (800 << 20, 800 << 20))
try:
    read_image(Location.parse(sys.argv[1]))
except UnreadableImageError as error:
    print(error.reason)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "a.bmp"], capture_output=True, text=True)
    assert reason in result.stdout and not result.stderr
