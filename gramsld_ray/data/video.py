"""Video frames, which are listed as images under names such as `clip.mp4_frame000030.jpg`.

Frame n is the one displayed at n / (mean frame rate) seconds. At a constant rate, that is the n-th frame; at a variable
rate, it can still be located without decoding all earlier frames.
"""

import io
import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.storage import Location
from gramsld_ray.errors import InvalidVideoError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".3gp")
MAX_FRAMES = 50_000_000
"""Over a week at 60 a second. A damaged header can claim any number."""

_FRAME_NAME = re.compile(rf"(.*(?i:{'|'.join(map(re.escape, VIDEO_SUFFIXES))}))_frame([0-9]{{6,9}})\.jpg", re.DOTALL)
# FFmpeg detects the format from the content, and would follow a playlist to other files and addresses.
_CONTAINER = re.compile(
    rb"....(ftyp|moov|mdat|wide|free|skip)|\x1aE\xdf\xa3|RIFF|\x00\x00\x01|0&\xb2u|(....)?G[@\0]", re.DOTALL
)
_MAX_FORWARD_FRAMES = 100
"""A seek decodes from the last key frame, so decoding up to this many frames forward is faster."""
_REORDER_PACKETS = 32
"""An upper bound on how far a packet is stored from its position in presentation order."""

# After each seek, FFmpeg would log the frames that it skips.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")


class FramePosition(NamedTuple):
    decode_index: int
    """How many frames a decoder outputs before this one. CVAT numbers frames by it."""
    time_s: float
    """The presentation time, from the first frame."""


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def format_frame_name(video: str, number: int) -> str:
    return f"{video}_frame{number:06}.jpg"


def parse_frame_name(name: str) -> tuple[str, int] | None:
    """The inverse of `format_frame_name`; None for any other name."""
    match = _FRAME_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def resolve_frame_source(file: Location) -> tuple[Location, int] | None:
    """The video and frame number that the name of `file` denotes, unless a real file has that name."""
    parsed = parse_frame_name(file.name)
    return (file.parent / parsed[0], parsed[1]) if parsed and not file.is_file() else None


def locate_frames(video: Location, numbers: Sequence[int]) -> dict[int, FramePosition]:
    """The position of the frame that `read_frame` returns for each of `numbers`; those past the end are omitted.

    A constant frame rate is recognised from the packets. Any other video is decoded up to the last of `numbers`.
    """
    with closing(_Decoder(video)) as decoder:
        if frame_count := decoder.count_constant_rate_frames(max(numbers) + 1):
            return {number: FramePosition(number, number / decoder.rate) for number in numbers if number < frame_count}
    with closing(_Decoder(video)) as decoder:
        return decoder.locate_frames(numbers)


def sample_frame_indices(video: Location, per_second: float) -> list[int]:
    """Frame numbers at `per_second` frames per second. A multiple of that rate gives a superset."""
    with closing(_Decoder(video)) as decoder:
        count, step = decoder.count_frames(), max(decoder.rate / per_second, 1)
    numbers = np.floor(np.arange(math.ceil(count / step)) * step + 0.500001).astype(int)
    return list(map(int, numbers[numbers < count]))


def read_frame_size(video: Location) -> tuple[int, int]:
    """The upright (width, height), in pixels."""
    return _get_decoder(video).size_wh


def read_frame(video: Location, number: int) -> NDArray[np.uint8]:
    """Frame `number` as upright RGB, (H, W, 3). The result does not depend on earlier calls."""
    return _get_decoder(video).read_frame(number)


class _DecoderCache(threading.local):
    key: object = None
    decoder: "_Decoder"


_cache = _DecoderCache()


def _get_decoder(video: Location) -> "_Decoder":
    """The last video stays open, because its next frame is nearly always the next image."""
    info = video.filesystem.get_file_info(video.path)
    key = (video, info.size, info.mtime_ns)
    if _cache.key != key or _cache.decoder.stream.error:
        _cache.decoder, _cache.key = _Decoder(video), key
    return _cache.decoder


class _Stream(io.BufferedIOBase):
    """Reads byte ranges on demand. OpenCV cannot propagate an exception, so `error` holds it."""

    def __init__(self, video: Location) -> None:
        self.error: BaseException | None = None
        self._file = io.BufferedReader(video.filesystem.open_input_file(video.path), 1 << 20)

    def read(self, size: int | None = -1) -> bytes:
        try:
            return self._file.read(size)
        except BaseException as error:
            self.error = error
            return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):  # Past the end of a truncated file.
            return -1

    def call_checked(self, call: Callable[[], bool]) -> bool:
        """Return `call()`, or raise the storage error that OpenCV reported as the end of the video."""
        result = call()
        if self.error:
            raise self.error
        return result


class _Decoder:
    # The numbers of the current frame and of the previous one.
    _index: int
    _previous_index: float

    def __init__(self, video: Location) -> None:
        self.stream = stream = _Stream(video)
        start = stream.read(12)
        if not stream.call_checked(lambda: bool(_CONTAINER.match(start))):
            raise InvalidVideoError("it is not a video")
        # An MPEG program stream only estimates its length, and the time after a seek.
        self._is_seekable = not start.startswith(b"\0\0\1")
        self._open()
        width, height = (int(self._capture.get(side)) for side in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT))
        self.size_wh = (width, height)
        if not (0 < self.rate < math.inf and width and height):
            raise InvalidVideoError("the video states no size or frame rate")

    def close(self) -> None:
        self._capture.release()

    def count_frames(self) -> int:
        declared_count = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        if declared_count > MAX_FRAMES:
            raise InvalidVideoError(f"the video has more than {MAX_FRAMES // 10**6} million frames")
        if declared_count >= 1 and self._is_seekable:
            return int(declared_count)
        # A recording that was streamed to disk states no length.
        while self._grab_frame():
            pass
        return self._index + 1

    def count_constant_rate_frames(self, limit: int) -> int:
        """The frame count, up to `limit`, if each of those frames has its decode index as its number; otherwise 0.

        This demuxes without decoding, and leaves the decoder unusable.
        """
        self.close()
        if not self._open_capture(cv2.CAP_PROP_FORMAT, -1):
            return 0
        times_ms: list[float] = []
        while len(times_ms) < limit + _REORDER_PACKETS and self.stream.call_checked(self._capture.grab):
            times_ms.append(self._capture.get(cv2.CAP_PROP_POS_MSEC))
        numbers = np.floor((np.sort(times_ms)[:limit] - self._start_ms) * self.rate / 1000 + 0.5)
        # For a packet whose presentation time is 0, OpenCV reports the decoding time, which can be negative.
        return len(numbers) if np.array_equal(numbers.clip(min=0), np.arange(len(numbers))) else 0

    def locate_frames(self, numbers: Sequence[int]) -> dict[int, FramePosition]:
        """Decode forward from the first frame, which must be the current one."""
        positions: dict[int, FramePosition] = {}
        decode_index = 0
        for number in sorted(numbers):
            while self._index < number:
                if not self._grab_frame():
                    return positions
                decode_index += 1
            time_s = (self._capture.get(cv2.CAP_PROP_POS_MSEC) - self._start_ms) / 1000
            positions[number] = FramePosition(decode_index, time_s if time_s > 0 else self._index / self.rate)
        return positions

    def read_frame(self, number: int) -> NDArray[np.uint8]:
        if number <= self._previous_index or (self._is_seekable and number > self._index + _MAX_FORWARD_FRAMES):
            self._seek_before(number)
        while self._index < number:
            if not self._grab_frame():
                self._previous_index = math.inf
                raise InvalidVideoError("the video ends or is damaged before this frame")
        decoded, bgr = self._capture.retrieve()
        if not decoded:
            raise InvalidVideoError("this frame of the video is damaged")
        return np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), dtype=np.uint8)

    def _open_capture(self, *parameters: int) -> bool:
        self.stream.seek(0)
        self._capture = capture = cv2.VideoCapture()
        return self.stream.call_checked(lambda: capture.open(self.stream, cv2.CAP_FFMPEG, parameters))  # type: ignore[call-overload]

    def _open(self) -> None:
        if not self._open_capture(cv2.CAP_PROP_N_THREADS, 1):
            raise InvalidVideoError("the video is damaged, or its codec is not supported")
        capture = self._capture
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.rate = capture.get(cv2.CAP_PROP_FPS)
        if not self.stream.call_checked(capture.grab):
            raise InvalidVideoError("the video has no frames, or its codec is not supported")
        self._start_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
        self._index = 0
        self._previous_index = -1

    def _grab_frame(self, after_seek: bool = False) -> bool:
        if not self.stream.call_checked(self._capture.grab):
            return False
        number = math.floor((self._capture.get(cv2.CAP_PROP_POS_MSEC) - self._start_ms) * self.rate / 1000 + 0.5)
        # The last frames of an AVI have no time.
        self._previous_index = self._index
        self._index = number if after_seek or number >= self._index else self._index + 1
        return True

    def _seek_before(self, number: int) -> None:
        """OpenCV's seek counts frames and can overshoot, so the resulting timestamp is checked."""
        margin = 1
        while self._is_seekable and margin < number:
            self._capture.set(cv2.CAP_PROP_POS_FRAMES, number - margin)
            if self._grab_frame(after_seek=True) and 0 < self._index < number:
                self._previous_index = self._index
                return
            margin *= 8
        self.close()
        self._open()
