"""Lists the images and video frames in a directory."""

import os
import stat
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pyarrow.fs import FileInfo

from gramsld_ray.data.storage import Location
from gramsld_ray.data.video import format_frame_name, is_video, sample_frame_indices
from gramsld_ray.errors import GramsldError, InvalidVideoError

_DECODED_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .avif .jp2 .pgm .ppm"
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
UNDECODED_SUFFIXES = (".jxl", *RAW_SUFFIXES)
"""Listed although unsupported, so that they are reported as unreadable."""
IMAGE_SUFFIXES = (*_DECODED_SUFFIXES.split(), *HEIF_SUFFIXES, *UNDECODED_SUFFIXES)

COPIES_MARKER = ".gramsld-copies"
"""Marks a directory that gramsld wrote, so that its images are excluded from the pool."""

_BROKEN = "broken"
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class ImageFile(NamedTuple):
    name: str
    """A posix path, relative to the images directory."""
    fingerprint: str
    """The file's size and modification time; see `format_fingerprint`."""


def format_fingerprint(info: FileInfo) -> str:
    return f"{info.size}-{info.mtime_ns}"


def list_images(
    directory: Location, exclude: Location | None = None, frames_per_second: float = 1.0
) -> list[ImageFile]:
    """Every image and sampled video frame under `directory`, sorted by name. Skips the directory `exclude`."""
    try:
        if not directory.is_directory():
            raise GramsldError(f"There is no directory of images at {directory}.")
        iter_files = _iter_local_files if directory.is_local else _iter_remote_files
        files = _expand_videos(directory, list(iter_files(directory, exclude)), frames_per_second)
    except OSError as error:
        raise GramsldError(f"Cannot list the images in {directory}: {error}") from error
    if not files:
        raise GramsldError(f"{directory} holds no images (JPEG, PNG, HEIC, WebP, TIFF or BMP) and no videos.")
    return files


def locate_images(
    location: Location, exclude: Location | None = None, frames_per_second: float = 1.0
) -> tuple[Location, list[ImageFile]]:
    """The directory that names are relative to, and the images, for a directory or for one image or video."""
    info = location.filesystem.get_file_info(location.path)
    if not info.is_file:
        return location, list_images(location, exclude, frames_per_second)
    if not _is_image_or_video(location.name):
        raise GramsldError(f"{location} is not a directory of images, an image or a video.")
    files = [ImageFile(location.name, format_fingerprint(info))]
    return location.parent, _expand_videos(location.parent, files, frames_per_second)


def _expand_videos(directory: Location, files: list[ImageFile], frames_per_second: float) -> list[ImageFile]:
    fingerprints = {name: fingerprint for name, fingerprint in files if not is_video(name)}
    for name, fingerprint in (file for file in files if is_video(file.name)):
        try:
            if fingerprint == _BROKEN:
                raise InvalidVideoError
            frame_indices = sample_frame_indices(directory / name, frames_per_second)
        except (InvalidVideoError, PermissionError, FileNotFoundError):
            # Reading this one frame reports the video as unreadable, with the cause.
            frame_indices = [0]
        for frame_index in frame_indices:
            fingerprints.setdefault(format_frame_name(name, frame_index), fingerprint)
    return [ImageFile(*item) for item in sorted(fingerprints.items())]


def is_hidden(name: str) -> bool:
    """Whether a relative posix path contains a dot file or a system directory."""
    return any(part.startswith(".") or part in _SYSTEM_DIRECTORIES for part in name.split("/"))


def _is_image_or_video(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) or is_video(name)


def _iter_remote_files(directory: Location, exclude: Location | None) -> Iterator[ImageFile]:
    root = (directory / "").path
    excluded: tuple[str, ...] = ()
    if exclude is not None and not exclude.is_local and exclude.path.startswith(root):
        excluded = ((exclude / "").path,)
    entries = directory.list_entries(recursive=True)
    marked = (info.path.removesuffix(COPIES_MARKER) for info in entries if info.base_name == COPIES_MARKER)
    excluded += tuple(path for path in marked if path != root)
    for info in entries:
        name = info.path.removeprefix(root)
        if info.is_file and _is_image_or_video(name) and not is_hidden(name) and not info.path.startswith(excluded):
            yield ImageFile(name, format_fingerprint(info))


def _iter_local_files(directory: Location, exclude: Location | None) -> Iterator[ImageFile]:
    """Arrow's recursive listing fails on a symlink cycle or on a name that is not UTF-8."""
    root = Path(directory.path).resolve()
    visited = set(root.parents)
    if exclude is not None and exclude.is_local:
        visited |= {Path(exclude.path).resolve()} - {root}
    pending = deque([(root, "")])
    while pending:
        path, prefix = pending.popleft()
        if path in visited or (prefix and (path / COPIES_MARKER).exists()):
            continue
        visited.add(path)
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if is_hidden(entry.name):
                continue
            # Parquet and JSON hold only valid text.
            name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft((Path(entry.path), name + "/"))
            elif entry.is_symlink() and os.path.isdir(entry.path):  # noqa: PTH112 (it never raises)
                # Links go last, so that a directory reached both ways keeps its real name.
                pending.append((Path(entry.path).resolve(), name + "/"))
            elif _is_image_or_video(name):
                yield ImageFile(name, _read_fingerprint(entry))


def _read_fingerprint(entry: os.DirEntry[str]) -> str:
    try:
        info = entry.stat()
    except OSError:
        return _BROKEN
    return f"{info.st_size}-{info.st_mtime_ns}" if stat.S_ISREG(info.st_mode) else _BROKEN
