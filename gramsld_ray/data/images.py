"""Decodes images and video frames to upright RGB: the EXIF orientation is applied."""

import errno
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from gramsld_ray.data.listing import RAW_SUFFIXES, UNDECODED_SUFFIXES
from gramsld_ray.data.storage import Location
from gramsld_ray.data.video import is_video, read_frame, read_frame_size, resolve_frame_source
from gramsld_ray.errors import GramsldError, InvalidVideoError

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2 << 30
# Pillow's default limit would refuse the images of a 200-megapixel camera.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Up to twice its limit, Pillow only prints a warning.
warnings.filterwarnings("error", category=Image.DecompressionBombWarning)
# libheif applies the container's rotation and mirroring, and the plug-in then resets the EXIF orientation.
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

_HEADER_BYTES = 256 << 10
# Pillow detects the format from the content, and some of its other readers run external programs.
_ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
_FORMATS = [name for name in _ALLOWED_FORMATS if name in Image.registered_extensions().values()]
# Runs store these reasons, and `is_recovered` compares them.
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} megapixels"
_DENIED = "permission to read it is denied"
_MISSING = "the file is missing, or is a broken link"
_UNSUPPORTED = "JPEG XL and camera RAW are not supported; convert it to JPEG"
_OUT_OF_MEMORY = "there is not enough memory to decode it"
_STRIP_PIXELS = 1 << 24
"""Larger images are converted in strips of this size, and are unreadable if an allocation fails."""


class UnreadableImageError(GramsldError):
    """A permanent failure to read one file."""

    def __init__(self, file: Location | str, reason: str) -> None:
        super().__init__(str(file), reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.args[0]}: {self.reason}."


class DecodedImage(NamedTuple):
    rgb: NDArray[np.uint8]
    """Shape (H, W, 3), upright."""
    size_wh: tuple[int, int]
    """The full upright size, also where `rgb` is reduced."""


class ImageHeader(NamedTuple):
    size_wh: tuple[int, int]
    """Upright."""
    orientation: int
    """EXIF's 1 to 8. From 5 on, the pixels are stored sideways."""

    @property
    def stored_wh(self) -> tuple[int, int]:
        return self.size_wh[::-1] if self.orientation >= 5 else self.size_wh


def read_image(file: Location, min_pixels: int | None = None) -> DecodedImage:
    """Decode an image. With `min_pixels`, a JPEG may be downscaled, to at least that many pixels."""
    if source := resolve_frame_source(file):
        _read_frame_header(source[0])
        with _translate_storage_errors(source[0]):
            frame = read_frame(*source)
        return DecodedImage(frame, (frame.shape[1], frame.shape[0]))
    content = _read_bytes(file)
    with _open_image(file, content) as (image, header):
        if min_pixels is not None:
            scale = math.sqrt(max(min_pixels, 1) / (image.width * image.height))
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        rgb = _decode_jpeg_with_opencv(content, image, header)
        if rgb is None:
            rgb = _convert_to_array(image)
        # Pillow applies a TIFF's orientation when it loads the file.
        orientation = 1 if image.format == "TIFF" else header.orientation
        image.close()
        if orientation != 1:
            upright = Image.fromarray(rgb)
            upright.getexif()[ExifTags.Base.Orientation] = orientation
            ImageOps.exif_transpose(upright, in_place=True)
            rgb = _convert_to_array(upright)
        return DecodedImage(rgb, header.size_wh)


def is_recovered(file: Location, reason: str) -> bool:
    """Whether `file`, which was unreadable for `reason`, is readable now."""
    with suppress(UnreadableImageError):
        if reason == _OUT_OF_MEMORY or reason.startswith("HEIC"):  # Format 1 runs recorded HEIC as unsupported.
            return read_image(file) is not None
        return reason in (_DENIED, _MISSING) and bool(_read_bytes((resolve_frame_source(file) or (file,))[0], 1))
    return False


def read_header(file: Location) -> ImageHeader:
    """The size and orientation of `file`, without decoding its pixels."""
    if source := resolve_frame_source(file):
        return _read_frame_header(source[0])
    start = _read_bytes(file, _HEADER_BYTES)
    # Other formats may keep their size or EXIF at the end of the file.
    if start.startswith((b"\xff\xd8", b"\x89PNG", b"BM")):
        with suppress(UnreadableImageError), _open_image(file, start) as (_, header):
            return header
    with _open_image(file, start if len(start) < _HEADER_BYTES else _read_bytes(file)) as (_, header):
        return header


def encode_portable_copy(file: Location, suffix: str) -> tuple[bytes, tuple[int, int]]:
    """`file` as an upright, opaque image in the format of `suffix`, and its size. Re-encodes only if needed."""
    image_format = Image.registered_extensions()[suffix.lower()]
    if not resolve_frame_source(file):
        original = _read_bytes(file)
        with _open_image(file, original) as (image, header):
            is_opaque = image.mode in ("RGB", "L") and not image.has_transparency_data
            if is_opaque and header.orientation == 1 and image.format == image_format:
                # Decoding detects a truncated file. A JPEG does so fastest at its smallest scale.
                image.draft(None, (1, 1))
                image.load()
                return original, header.size_wh
    decoded, content = read_image(file), io.BytesIO()
    try:
        Image.fromarray(decoded.rgb).save(content, image_format, quality=95, subsampling=0)
    except MemoryError:
        raise UnreadableImageError(file, _OUT_OF_MEMORY) from None
    return content.getvalue(), decoded.size_wh


def _read_frame_header(video: Location) -> ImageHeader:
    with _translate_storage_errors(video):
        width, height = read_frame_size(video)
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(video, _TOO_LARGE)
    return ImageHeader((width, height), 1)


def _read_bytes(file: Location, first_bytes: int | None = None) -> bytes:
    """Separate from decoding, because a storage failure and a corrupt file both raise `OSError`."""
    # Most RAW files are TIFFs whose first image is a thumbnail, which Pillow would return.
    if file.name.lower().endswith(RAW_SUFFIXES):
        raise UnreadableImageError(file, _UNSUPPORTED)
    with _translate_storage_errors(file), file.filesystem.open_input_file(file.path) as stream:
        if stream.size() > MAX_FILE_BYTES and not is_video(file.name):
            raise UnreadableImageError(file, f"the file is larger than {MAX_FILE_BYTES >> 30} GiB")
        return bytes(stream.read(first_bytes))


@contextmanager
def _translate_storage_errors(file: Location) -> Iterator[None]:
    """Raise `UnreadableImageError` for a fault of `file`. Failures of the store propagate."""
    try:
        if file.is_local and Path(file.path).is_fifo():
            raise UnreadableImageError(file, "it is a pipe, not a file")
        yield
    except InvalidVideoError as error:
        raise UnreadableImageError(file, str(error)) from None
    except OSError as error:
        # Arrow gives no errno when S3 refuses.
        if isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error):
            raise UnreadableImageError(file, _DENIED) from None
        if not isinstance(error, FileNotFoundError) and error.errno not in (errno.ELOOP, errno.ENOTDIR):
            raise
        if re.search(r"\\x[89a-f][0-9a-f]", file.path):
            raise UnreadableImageError(file, "its name is not UTF-8; rename it") from None
        raise UnreadableImageError(file, _MISSING) from None


@contextmanager
def _open_image(file: Location, content: bytes) -> Iterator[tuple[Image.Image, ImageHeader]]:
    pixel_count = 0
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if (pixel_count := image.width * image.height) > MAX_PIXELS:
                raise Image.DecompressionBombError
            orientation = _read_orientation(image)
            sideways = orientation >= 5 and image.format != "TIFF"
            yield image, ImageHeader(image.size[::-1] if sideways else image.size, orientation)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImageError(file, _TOO_LARGE) from None
    except UnidentifiedImageError:
        if file.name.lower().endswith(UNDECODED_SUFFIXES):
            raise UnreadableImageError(file, _UNSUPPORTED) from None
        raise UnreadableImageError(file, "it is not an image" if content else "the file is empty") from None
    except MemoryError:
        if pixel_count <= _STRIP_PIXELS:
            raise
        raise UnreadableImageError(file, _OUT_OF_MEMORY) from None
    except Exception as error:  # Pillow's decoders raise nearly every built-in type.
        raise UnreadableImageError(file, f"it is damaged ({error})") from None


def _read_orientation(image: Image.Image) -> int:
    # As in image viewers, corrupt EXIF means the stored orientation.
    with suppress(Exception):
        # The PNG subclass's override would decode the pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if value in range(2, 9):
            return int(value)
    return 1


def _decode_jpeg_with_opencv(content: bytes, image: Image.Image, header: ImageHeader) -> NDArray[np.uint8] | None:
    """The same pixels as Pillow's, without its copies under the GIL. None for a file that may be truncated."""
    if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L") or not content.endswith(b"\xff\xd9"):
        return None
    # Imported late: commands that only read headers would wait for it.
    import cv2

    reductions = {2: cv2.IMREAD_REDUCED_COLOR_2, 4: cv2.IMREAD_REDUCED_COLOR_4, 8: cv2.IMREAD_REDUCED_COLOR_8}
    flags = reductions.get(round(header.stored_wh[0] / image.width), cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    with suppress(cv2.error):
        bgr = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if bgr is not None and bgr.shape == (image.height, image.width, 3):
            return np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, bgr), np.uint8)
    return None


def _convert_to_array(image: Image.Image) -> NDArray[np.uint8]:
    """Converting a whole image takes three temporary copies of it, so a large one is converted in strips."""
    image.load()
    if image.width * image.height <= _STRIP_PIXELS:
        return np.array(_convert_to_rgb(image))
    if image.mode.startswith(("I", "F")):
        image = _convert_to_rgb(image)  # Its white level depends on all pixels.
    rgb, row_count = np.empty((image.height, image.width, 3), np.uint8), max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        rgb[top : top + row_count] = np.asarray(_convert_to_rgb(strip))
    return rgb


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_convert_to_uint8(np.asarray(image))).convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_to_uint8(grey: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Cameras put 10 or 12 bits into 16, so white is the top of the smallest usual range that fits."""
    values = np.nan_to_num(grey.astype(np.float32), copy=False, posinf=0, neginf=0)
    black, peak = min(float(values.min()), 0), float(values.max())
    white = next((top for top in (1, 255, 1023, 4095, 65535) if peak <= top), peak)
    return np.rint((values - black) * (255 / (white - black))).astype(np.uint8)
