"""Corrections to the behaviour of Arrow's S3 and GCS file systems."""

import posixpath
from typing import Any

from pyarrow import fs

# The delay starts at 50 ms and doubles, so a request is retried for about 25 s.
_S3_RETRY_COUNT = 10


class RetryingS3FileSystem(fs.S3FileSystem):
    """Keeps its retry strategy when it is pickled. Arrow's class falls back to three attempts in a worker."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(**options, retry_strategy=fs.AwsDefaultS3RetryStrategy(_S3_RETRY_COUNT))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), super().__reduce__()[1]


def open_filesystem(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `uri` and the path within it."""
    filesystem, path = fs.FileSystem.from_uri(uri)
    if isinstance(filesystem, fs.S3FileSystem):
        # The pickled state is Arrow's only accessor for the options that it parsed.
        filesystem = RetryingS3FileSystem(*filesystem.__reduce__()[1])
    return filesystem, path


def list_gcs_directory(filesystem: fs.FileSystem, path: str, recursive: bool) -> list[fs.FileInfo]:
    """List `path` with all its subdirectories. Arrow reports only those that have a marker object."""
    entries = {info.path: info for info in filesystem.get_file_info(fs.FileSelector(path, True, recursive=True))}
    for entry_path in list(entries):
        parent = posixpath.dirname(entry_path)
        while len(parent) > len(path) and parent not in entries:
            entries[parent] = fs.FileInfo(parent, fs.FileType.Directory)
            parent = posixpath.dirname(parent)
    return [info for info in entries.values() if recursive or posixpath.dirname(info.path) == path.rstrip("/")]
