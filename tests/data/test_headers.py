import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gramsld_ray.data.headers import read_headers, read_plain_jpeg_header
from gramsld_ray.data.images import read_header
from gramsld_ray.data.storage import Location


def encode_jpeg(orientation=None, endian="<", mode="RGB", **options):
    exif, content = Image.Exif(), io.BytesIO()
    exif.endian = endian
    exif.update({0x010F: "Maker"} | ({} if orientation is None else {0x0112: orientation}))
    Image.new(mode, (30, 20)).save(content, "JPEG", **{"exif": exif} | options)
    return content.getvalue()


@pytest.mark.parametrize("orientation", [None, *range(1, 9)])
@pytest.mark.parametrize(
    "options", [{}, {"endian": ">", "progressive": True}, {"mode": "L", "exif": b""}, {"icc_profile": bytes(90_000)}]
)
def test_read_plain_jpeg_header_equals_read_header(tmp_path, orientation, options):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(orientation, **options))
    assert read_plain_jpeg_header(f"{tmp_path}/a.jpg") == read_header(Location.parse(tmp_path / "a.jpg"))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400)
@given(st.integers(0, 300), st.integers(0, 255), st.sampled_from([None, None, None, 100, 400]))
def test_read_plain_jpeg_header_equals_read_header_or_declines_a_corrupt_file(tmp_path_factory, offset, byte, length):
    file, content = tmp_path_factory.getbasetemp() / "damaged.jpg", bytearray(encode_jpeg(6))
    content[offset] = byte
    file.write_bytes(content[:length])
    header = read_plain_jpeg_header(str(file))
    assert header is None or header == read_header(Location.parse(file))


def test_read_headers_falls_back_to_read_header(tmp_path):
    (tmp_path / "xmp.jpg").write_bytes(encode_jpeg(xmp=b'<rdf:Description tiff:Orientation="6"/>'))
    Image.new("RGB", (30, 20)).save(tmp_path / "png.jpg", "PNG")
    os.mkfifo(tmp_path / "pipe.jpg")
    headers = read_headers(Location.parse(tmp_path), ["xmp.jpg", "png.jpg", "pipe.jpg"])
    assert (headers["xmp.jpg"].size_wh, headers["png.jpg"].size_wh) == ((20, 30), (30, 20))
    assert "pipe" in headers["pipe.jpg"].reason
