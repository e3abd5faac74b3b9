"""An output path that must start empty, and whose partial contents are removed after a failure."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import IO

from gramsld_ray.data.storage import Location


def has_files(target: Location) -> bool:
    """Whether `target` is a file or a non-empty directory. An object store's directory markers do not count."""
    if target.is_file():
        return True
    if target.is_local:
        return bool(target.list_entries())
    return any(info.is_file for info in target.list_entries(recursive=True))


@contextmanager
def remove_output_on_failure(target: Location) -> Iterator[Location]:
    """Yield `target`. After an exception, delete the files written through it or its children, and no others."""
    written_paths: set[str] = set()

    class RecordingLocation(Location):
        def write(self, content: bytes) -> None:
            written_paths.add(self.path)
            super().write(content)

        @contextmanager
        def open_writer(self) -> Iterator[IO[bytes]]:
            written_paths.add(self.path)
            with super().open_writer() as stream:
                yield stream

    existed = target.is_directory()
    try:
        yield RecordingLocation(**{field.name: getattr(target, field.name) for field in fields(target)})
    except BaseException:
        for path in written_paths:
            with suppress(OSError):
                target.filesystem.delete_file(path)
        if target.is_local:
            root = Path(target.path)
            directories = {Path(path) for path in map(posixpath.dirname, written_paths)}
            directories |= {parent for directory in directories for parent in directory.parents}
            for directory in sorted(directories, reverse=True):
                if directory.is_relative_to(root) and not (existed and directory == root):
                    with suppress(OSError):  # It holds a file from another process.
                        directory.rmdir()
        raise
