"""Content hashes of images, cached by the file's size and modification time."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.listing import format_fingerprint
from gramsld_ray.data.storage import Location
from gramsld_ray.data.video import resolve_frame_source
from gramsld_ray.progress.reporter import Reporter, name_stage
from gramsld_ray.runs.directory import RunDirectory, read_table, write_table
from gramsld_ray.runs.entries import ImageLabel
from gramsld_ray.runs.history import encode_boxes

_THREAD_COUNT = 16
_MAX_OBJECT_REQUESTS = 200
"""For more names than this, one listing of an object store is faster than a request per name."""


def hash_file(file: Location) -> str:
    """The SHA-256 of `file`, or an empty string if it is missing or not readable."""
    try:
        return file.compute_sha256()
    except (FileNotFoundError, PermissionError):
        return ""


def parse_byte_count(fingerprint: str) -> int:
    """The file size in an `ImageFile.fingerprint`; -1 for a file that is not a regular one."""
    size = fingerprint.partition("-")[0]
    return int(size) if size.isdigit() else -1


@name_stage("Checking image files")
def read_fingerprints(directory: Location, names: Collection[str]) -> dict[str, str]:
    """The `ImageFile.fingerprint` of each of `names` that exists. A video frame has its video's fingerprint."""
    is_listed = not directory.is_local and len(names) > _MAX_OBJECT_REQUESTS
    listing = {info.path: info for info in directory.list_entries(recursive=True)} if is_listed else {}
    fingerprints = {}
    for name in names:
        file = directory / name
        path = (resolve_frame_source(file) or (file,))[0].path
        info = listing.get(path) if is_listed else directory.filesystem.get_file_info(path)
        if info is not None and info.is_file:
            fingerprints[name] = format_fingerprint(info)
    return fingerprints


class ContentHasher:
    def __init__(self, run: RunDirectory, reporter: Reporter) -> None:
        self._file, self._reporter, self._is_modified = run.root / "steps/content-hashes.parquet", reporter, False
        columns = read_table(self._file).to_pydict().values() if self._file.is_file() else ()
        self._cache = {row[0]: row[1:] for row in zip(*columns, strict=True)}
        """(fingerprint, content hash) by path."""

    def hash_images(self, directory: Location, fingerprints: Mapping[str, str]) -> dict[str, str]:
        """The hash of each readable image in `fingerprints`. A frame's is its video's hash and its number."""
        hashes, stale_names, prefix = {}, [], (directory / "").path
        for name, fingerprint in fingerprints.items():
            cached_fingerprint, content_hash = self._cache.get(prefix + name, ("", ""))
            if cached_fingerprint == fingerprint:
                hashes[name] = content_hash
            elif parse_byte_count(fingerprint) >= 0:
                stale_names.append(name)
        for name, content_hash in self._compute_hashes(directory, stale_names).items():
            hashes[name], self._cache[prefix + name] = content_hash, (fingerprints[name], content_hash)
            self._is_modified = True
        return hashes

    def encode_images(
        self, directory: Location, fingerprints: Mapping[str, str], images: Collection[LabelledImage]
    ) -> list[ImageLabel]:
        """The stored form of `images`. One that is not in `fingerprints` gets no hash."""
        names = (image.name for image in images if image.name in fingerprints)
        hashes = self.hash_images(directory, {name: fingerprints[name] for name in names})
        return [
            ImageLabel(
                name=image.name,
                size_wh=image.size_wh,
                content_hash=hashes.get(image.name, ""),
                byte_count=parse_byte_count(fingerprints.get(image.name, "")),
                boxes=encode_boxes(image.boxes),
            )
            for image in images
        ]

    def save_cache(self) -> None:
        if self._is_modified:
            fingerprints, hashes = zip(*self._cache.values(), strict=True)
            write_table(self._file, pa.table({"path": list(self._cache), "stamp": fingerprints, "hash": hashes}))
            self._is_modified = False

    def _compute_hashes(self, directory: Location, names: list[str]) -> dict[str, str]:
        if not names:
            return {}
        sources = {name: resolve_frame_source(directory / name) or (directory / name, None) for name in names}
        files, file_hashes = {file.path: file for file, _ in sources.values()}, {}
        executor = ThreadPoolExecutor(_THREAD_COUNT)
        try:
            with self._reporter.show_progress("Hashing labelled images", len(files)) as update_progress:
                for path, file_hash in zip(files, executor.map(hash_file, files.values()), strict=True):
                    file_hashes[path] = file_hash
                    update_progress(len(file_hashes))
        finally:
            executor.shutdown(cancel_futures=True)
        return {
            name: file_hashes[file.path] + ("" if frame_number is None else f":{frame_number}")
            for name, (file, frame_number) in sources.items()
            if file_hashes[file.path]
        }
