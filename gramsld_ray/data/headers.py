"""Reads the headers of many images.

Pillow takes several times longer to open a JPEG than the disk takes to read its first bytes, which dominates the time
to load many labels. So local 8-bit JPEGs are parsed here, and all other files fall back to `read_header`.
"""

import os
import struct
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from gramsld_ray.data.images import MAX_FILE_BYTES, MAX_PIXELS, ImageHeader, UnreadableImageError, read_header
from gramsld_ray.data.storage import Location

_FIRST_BYTES, _MAX_HEADER_BYTES = 4 << 10, 256 << 10
_FRAME_MARKERS, _QUANTISATION, _SCAN, _APP1 = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFDB, 0xFFDA, 0xFFE1
_IGNORED_MARKERS = (0xFFC4, 0xFFDD, 0xFFFE)
_ORIENTATION, _SHORT = 0x0112, 3
_unpack_segment, _unpack_frame = struct.Struct(">HH").unpack_from, struct.Struct(">BHHB").unpack_from


def read_headers(directory: Location, names: Collection[str]) -> dict[str, ImageHeader | UnreadableImageError]:
    """The header, or the error, for each of `names` in `directory`."""

    def read_one(name: str) -> ImageHeader | UnreadableImageError:
        try:
            return read_header(directory / name)
        except UnreadableImageError as error:
            return error

    if directory.is_local:
        return {name: read_plain_jpeg_header(f"{directory.path}/{name}") or read_one(name) for name in names}
    # An object store's latency far exceeds the time to parse a header.
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(names, pool.map(read_one, names), strict=True))


def read_plain_jpeg_header(path: str) -> ImageHeader | None:
    """The same result as `read_header`, or None if the file at `path` needs that reader."""
    if not path.lower().endswith((".jpg", ".jpeg")):
        return None
    try:
        # Opening a pipe must not wait for a writer.
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if os.lseek(file, 0, os.SEEK_END) > MAX_FILE_BYTES:
                return None
            try:
                return _parse_jpeg_header(os.pread(file, _FIRST_BYTES, 0))
            except struct.error:
                return _parse_jpeg_header(os.pread(file, _MAX_HEADER_BYTES, 0))
        finally:
            os.close(file)
    except (OSError, ValueError, struct.error):
        return None


def _parse_jpeg_header(content: bytes) -> ImageHeader | None:
    if not content.startswith(b"\xff\xd8"):
        return None
    offset, width, height, orientation, has_exif, has_other_app1 = 2, 0, 0, None, False, False
    while True:
        marker, length = _unpack_segment(content, offset)
        body_offset, offset = offset + 4, offset + 2 + length
        if offset > len(content):
            raise struct.error
        if marker in _FRAME_MARKERS:
            bits, height, width, channels = _unpack_frame(content, body_offset)
            if bits != 8 or channels not in (1, 3) or length != 8 + 3 * channels:
                return None
        elif marker == _QUANTISATION:
            # Tables of 64 bytes, each after a byte for its precision and index.
            if length % 65 != 2 or max(content[body_offset:offset:65], default=0) > 15:
                return None
        elif marker == _SCAN:
            break
        elif marker == _APP1 and content.startswith(b"Exif\0\0", body_offset) and not has_exif:
            orientation, has_exif = _parse_exif_orientation(content[body_offset + 6 : offset]), True
        elif 0xFFE0 <= marker <= 0xFFEF and length >= 14 and not content.startswith(b"Exif", body_offset):
            has_other_app1 |= marker == _APP1
        elif marker not in _IGNORED_MARKERS or length < 2:
            return None
    # Where EXIF gives no orientation, XMP may.
    if not 0 < width * height <= MAX_PIXELS or (orientation is None and has_other_app1):
        return None
    return ImageHeader((height, width) if orientation and orientation >= 5 else (width, height), orientation or 1)


def _parse_exif_orientation(tiff: bytes) -> int | None:
    byte_order = {b"II*\0": "<", b"MM\0*": ">"}.get(tiff[:4])
    if not byte_order:
        raise ValueError
    (start,) = struct.unpack_from(f"{byte_order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{byte_order}H", tiff, start)
    entries = tiff[start + 2 : start + 2 + 12 * count]
    for tag, value_type, value_count, value in struct.iter_unpack(f"{byte_order}HHIH2x", entries):
        if tag == _ORIENTATION:
            if (value_type, value_count) != (_SHORT, 1) or not 1 <= value <= 8:
                raise ValueError
            return int(value)
    return None
