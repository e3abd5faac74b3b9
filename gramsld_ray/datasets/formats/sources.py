"""The files of a label source: one file, a directory or a zip. Archives are read in memory, never unpacked."""

import io
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, NamedTuple

from gramsld_ray.data.listing import COPIES_MARKER, is_hidden
from gramsld_ray.data.messages import truncate_text
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.syntax import parse_json, parse_text
from gramsld_ray.errors import GramsldError

MAX_LABEL_BYTES = 1 << 30
"""Of one file. Parsed, it takes about ten times its size in memory."""
MAX_UNPACKED_BYTES = 4 << 30
"""Of the label files in a zip. Its images are never read, and do not count."""
MAX_ZIP_NESTING = 3

SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels", ".csv", ".tsv", ".jsonl", ".ndjson")


class SourceFile(NamedTuple):
    path: str
    """The whole path, also through a zip."""
    size: int
    load: Callable[[], bytes]

    @classmethod
    def from_location(cls, file: Location, size: int | None = None) -> "SourceFile":
        return cls(str(file), file.filesystem.get_file_info(file.path).size if size is None else size, file.read)

    @property
    def name(self) -> str:
        """In lower case."""
        return posixpath.basename(self.path).lower()

    @property
    def directory(self) -> str:
        return posixpath.dirname(self.path)

    def read(self) -> bytes:
        if self.size > MAX_LABEL_BYTES:
            raise GramsldError(f"{self.path} is larger than {MAX_LABEL_BYTES >> 30} GiB; split it into several files.")
        return self.load()

    def read_text(self) -> str:
        return parse_text(self.read(), self.path)

    def read_json(self) -> Any:
        return parse_json(self.read(), self.path)


@contextmanager
def open_source(source: Location) -> Iterator[list[SourceFile]]:
    """Yield the files that may hold labels in `source` (a file, directory or zip), sorted by path."""
    try:
        if source.is_directory():
            yield _list_directory(source)
        elif not source.is_file():
            raise GramsldError(f"There is no label file at {source}.")
        elif source.name.lower().endswith(".zip"):
            with source.filesystem.open_input_file(source.path) as stream:
                yield _list_zip(stream, str(source), MAX_UNPACKED_BYTES, 1)[0]
        else:
            yield [SourceFile.from_location(source)]
    except (OSError, UnicodeError) as error:
        raise GramsldError(f"Cannot read {source}: {error}") from error


def _may_hold_labels(path: str) -> bool:
    # Label Studio's target storage names each file by its annotation id, with no suffix.
    return path.lower().endswith(SUFFIXES) or posixpath.basename(path).isdecimal()


def _list_directory(directory: Location) -> list[SourceFile]:
    root = (directory / "").path
    sizes = {info.path.removeprefix(root): info.size for info in directory.list_entries(recursive=True) if info.is_file}
    # The directory can also contain a run or an export, whose files are not human labels.
    markers = (name for name in sizes if name.endswith(("/run.json", f"/{COPIES_MARKER}")))
    output_directories = tuple(posixpath.dirname(name) + "/" for name in markers)
    return [
        SourceFile.from_location(directory / name, size)
        for name, size in sizes.items()
        if _may_hold_labels(name) and not is_hidden(name) and not name.startswith(output_directories)
    ]


def _list_zip(stream: IO[bytes], source_name: str, byte_limit: int, depth: int) -> tuple[list[SourceFile], int]:
    """Return the label files in the zip `stream`, and how much of `byte_limit` their unpacked sizes leave."""
    if depth > MAX_ZIP_NESTING:
        raise GramsldError(f"{source_name}: zips are nested more than {MAX_ZIP_NESTING} deep; unpack the outer ones.")
    with _translate_zip_errors(source_name):
        archive = zipfile.ZipFile(stream)
    members = []
    for info in archive.infolist():
        name = posixpath.normpath(_decode_entry_name(info))
        if name.startswith(("/", "../")):
            raise GramsldError(f"{source_name}: the entry {truncate_text(name)} leads outside the archive.")
        if not is_hidden(name) and not info.is_dir():
            load = partial(_read_entry, archive, info, source_name)
            members.append(SourceFile(f"{source_name}/{name}", info.file_size, load))
    members.sort(key=lambda member: member.path)
    label_files = [member for member in members if _may_hold_labels(member.name)]
    # A download service wraps zips in a zip. A zip next to label files holds images instead.
    nested_zips = [] if label_files else [member for member in members if member.name.endswith(".zip")]
    byte_limit -= sum(member.size for member in label_files + nested_zips)
    if byte_limit < 0:
        raise GramsldError(f"{source_name} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB of labels; split it up.")
    for member in nested_zips:
        nested_files, byte_limit = _list_zip(io.BytesIO(member.read()), member.path, byte_limit, depth + 1)
        label_files += nested_files
    return label_files, byte_limit


def _decode_entry_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without setting the flag that says so, and Windows may write backslashes."""
    name = info.filename.replace("\\", "/")
    with suppress(UnicodeError):
        return name if info.flag_bits & 0x800 else name.encode("cp437").decode()
    return name


def _read_entry(archive: zipfile.ZipFile, info: zipfile.ZipInfo, source_name: str) -> bytes:
    with _translate_zip_errors(source_name), archive.open(info) as member:
        # Python bounds each step of decompression for deflate only.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed with bzip2 or LZMA; unpack it and give the directory")
        # No more than the stated size, which the limits have passed.
        return member.read(info.file_size)


@contextmanager
def _translate_zip_errors(source_name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise GramsldError(f"Cannot unpack {source_name}: {error}.") from None
