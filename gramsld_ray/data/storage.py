"""Files on a disk or in an object store, behind one path type."""

import hashlib
import io
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import pyarrow as pa
from pyarrow import fs

from gramsld_ray.data.object_stores import list_gcs_directory, open_filesystem
from gramsld_ray.errors import GramsldError

PathLike = str | os.PathLike[str]

_ATOMIC_UPLOAD_STORES = ("s3", "gcs")
"""Stores in which a file appears only when its upload ends, and where a move would be a copy."""
_BYTES_IN_MEMORY = 64 << 20
# The options that Arrow's `FromUri` functions accept and that hold no secret. Any other option may be a token.
_PUBLIC_OPTIONS = {
    *("region", "scheme", "endpoint_override", "smart_defaults"),
    *("allow_delayed_open", "allow_bucket_creation", "allow_bucket_deletion"),
    *("tls_ca_file_path", "tls_ca_dir_path", "tls_verify_certificates"),
    *("location", "project_id", "retry_limit_seconds"),
    *("enable_tls", "credential_kind", "background_writes", "blob_storage_authority", "dfs_storage_authority"),
    *("user", "replication", "buffer_size", "default_block_size", "kerb_ticket"),
}


def redact_credentials(text: str) -> str:
    """Remove the password and every option that may be a secret. Text that is not a URI is returned unchanged.

    The result names the same resource: it keeps a user name that has no password (`anonymous@` on GCS, the
    container on Azure) and the public options.
    """
    if "://" not in text:
        return text
    address, _, query = re.sub(r"://[^/@]*:[^/]*@", "://", text, count=1).partition("?")
    options = [(option.partition("=")[0], option) for option in query.split("&")]
    # On Azure, `client_id` selects a managed identity, unless it is part of a `client_secret` credential.
    public_names = _PUBLIC_OPTIONS if "client_secret" in dict(options) else _PUBLIC_OPTIONS | {"client_id"}
    public_query = "&".join(option for name, option in options if name in public_names)
    return f"{address}?{public_query}" if public_query else address


def is_ray_job() -> bool:
    """Whether this process is the driver of a job that was submitted to Ray's job server."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def resolve_output_location(path: "PathLike | Location") -> "Location":
    """`Location.parse` for a run, an output or any other path that a command writes to.

    In a Ray job, the working directory is a temporary copy that Ray deletes, so a path within it is refused.
    """
    location = Location.parse(path)
    if is_ray_job() and location.is_local:
        text = location.path if isinstance(path, Location) else os.fspath(path)
        is_relative = "://" not in text and not Path(text).expanduser().is_absolute()
        if is_relative or "/working_dir_files/_ray_pkg_" in location.path:
            raise GramsldError(
                f"In a Ray job, {text} is in the job's temporary working directory and would be lost; "
                "give a URI or an absolute path in shared storage."
            )
    return location


@dataclass(frozen=True)
class Location:
    """A file or directory. It can be sent to a worker, and prints without the credentials of its URI."""

    filesystem: fs.FileSystem = field(repr=False, hash=False)
    path: str

    @classmethod
    def parse(cls, source: "PathLike | Location") -> "Location":
        """From a local path or a `pyarrow.fs` URI."""
        if isinstance(source, Location):
            return source
        text = os.fspath(source)
        if "://" not in text:
            return cls(fs.LocalFileSystem(), Path(text).expanduser().resolve().as_posix())
        try:
            filesystem, path = open_filesystem(text)
        except (pa.ArrowException, OSError):
            # Arrow's message repeats the URI, with any password in it.
            scheme = text.partition("://")[0]
            raise GramsldError(f"Cannot open the {scheme}:// address: check its spelling and access.") from None
        return cls(filesystem, path.rstrip("/"))

    def __truediv__(self, relative: str) -> Self:
        return type(self)(self.filesystem, posixpath.join(self.path, relative))

    def __str__(self) -> str:
        scheme = "gs" if self.filesystem.type_name == "gcs" else self.filesystem.type_name
        return self.path if self.is_local else f"{scheme}://{self.path}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return type(self)(self.filesystem, posixpath.dirname(self.path))

    def is_file(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).is_file)

    def is_directory(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def list_entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """Files and directories in this directory, sorted by path; none if it does not exist."""
        if self.filesystem.type_name == "gcs":
            entries = list_gcs_directory(self.filesystem, self.path, recursive)
        else:
            selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
            entries = self.filesystem.get_file_info(selector)
        return sorted(entries, key=lambda info: info.path)

    def read(self, max_bytes: int | None = None) -> bytes:
        # A stream does not know its size, and would ask an object store for many small ranges.
        with self.filesystem.open_input_file(self.path) as stream:
            return bytes(stream.read(max_bytes))

    def compute_sha256(self) -> str:
        with self.filesystem.open_input_file(self.path) as stream:
            return hashlib.file_digest(io.BufferedReader(stream, 1 << 20), "sha256").hexdigest()

    def write(self, content: bytes) -> None:
        if self.filesystem.type_name in _ATOMIC_UPLOAD_STORES:
            self._upload(io.BytesIO(content))
            return
        with self.open_writer() as stream:
            stream.write(content)

    @contextmanager
    def open_writer(self) -> Iterator[IO[bytes]]:
        """A stream whose file is replaced atomically on success. Creates missing directories."""
        if self.filesystem.type_name in _ATOMIC_UPLOAD_STORES:
            with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as buffer:
                yield buffer
                buffer.seek(0)
                self._upload(buffer)
            return
        self.filesystem.create_dir(self.parent.path)
        partial = self.parent / f".{uuid.uuid4().hex}.partial"
        try:
            with self.filesystem.open_output_stream(partial.path, compression=None, buffer_size=1 << 20) as stream:
                yield stream
            self.filesystem.move(partial.path, self.path)
        except BaseException:
            with suppress(OSError):
                partial.delete()
            raise

    def copy_to(self, target: "Location") -> None:
        with self.filesystem.open_input_file(self.path) as reader, target.open_writer() as writer:
            shutil.copyfileobj(reader, writer, 8 << 20)

    def _upload(self, content: IO[bytes]) -> None:
        """Arrow cannot abort an upload: the bytes sent so far always become the file.

        So `content` is buffered first, and is sent from a thread that `KeyboardInterrupt` does not reach.
        """

        def send_chunks() -> None:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                while chunk := content.read(_BYTES_IN_MEMORY):
                    # Waits for the earlier chunks, which Arrow would otherwise queue in memory.
                    stream.flush()
                    stream.write(chunk)

        with ThreadPoolExecutor(1) as executor:
            executor.submit(send_chunks).result()

    def delete(self) -> None:
        """Remove this file or directory, if it exists."""
        file_type = self.filesystem.get_file_info(self.path).type
        # On GCS, `delete_dir` removes the contents and then fails if the directory has no marker object.
        with suppress(FileNotFoundError):
            if file_type == fs.FileType.Directory:
                self.filesystem.delete_dir(self.path)
            elif file_type == fs.FileType.File:
                self.filesystem.delete_file(self.path)
