"""The status of each image in a YOLO export, for which the format has no field.

Each label directory has a status file, so any part of an export carries it. A digest ties an entry to the
label file's content: a file that a user has edited since is no longer automatic.
"""

import hashlib
import json
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from pydantic import BaseModel

from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.schema import validate_model
from gramsld_ray.datasets.formats.sources import SourceFile
from gramsld_ray.errors import GramsldError

STATUS_FILE = "gramsld-status.yaml"
"""Its content is JSON, the subset of YAML that parses quickly. Tools would take a .json file for labels."""

_FORMAT_VERSION = 1


class _StatusFile(BaseModel):
    format: int
    files: dict[str, tuple[str, str]]
    """The status and content digest, by file name."""
    directory: str = ""
    """The path of the label directory under `labels/`, which begins with the split."""


class StatusIndex:
    def __init__(self, files: Iterable[SourceFile] = ()) -> None:
        self._directories: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        self._export_directories: dict[str, str] = {}
        for file in files:
            content = validate_model(_StatusFile, file.read_json(), file.path)
            if content.format > _FORMAT_VERSION:
                raise GramsldError(f"{file.path} has format {content.format}; upgrade gramsld to read it.")
            self._directories[file.directory] = content.files
            self._export_directories[file.directory] = content.directory

    def get_export_path(self, path: str) -> str:
        """Return the path under `labels/` at which the label file `path` was exported, without its suffix, or ""."""
        directory, file_name = posixpath.split(path)
        export_directory = _get_key(path) in self._directories[directory] and self._export_directories[directory]
        return f"{export_directory}/{posixpath.splitext(file_name)[0]}" if export_directory else ""

    def get_status(self, path: str, text: str) -> str | None:
        """The recorded status of the label file `path`, unless its content `text` has changed."""
        entry = self._directories[posixpath.dirname(path)].get(_get_key(path))
        return entry[0] if entry and entry[1] == _compute_digest(text) else None

    def set_status(self, path: str, text: str, status: str) -> None:
        self._directories[posixpath.dirname(path)][_get_key(path)] = status, _compute_digest(text)

    def write(self, root: Location) -> None:
        for directory, files in self._directories.items():
            content = {"format": _FORMAT_VERSION, "files": files, "directory": directory.removeprefix("labels/")}
            (root / directory / STATUS_FILE).write(json.dumps(content).encode())


def _get_key(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.basename(path))


def _compute_digest(text: str) -> str:
    """Independent of line endings and spacing, which version control and editors change."""
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:16]
