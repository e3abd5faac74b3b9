"""The run directory: the outputs, and the finished steps that a later command can reuse."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.storage import Location, PathLike, resolve_output_location
from gramsld_ray.errors import GramsldError

FORMAT_VERSION = 2
"""Format 2 added the annotation store. Format 1 stays readable."""


def write_table(file: Location, table: pa.Table) -> None:
    with file.open_writer() as stream:
        pq.write_table(table.replace_schema_metadata({"gramsld_format": str(FORMAT_VERSION)}), stream)


def read_table(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    with pq.ParquetFile(file.path, filesystem=file.filesystem) as parquet:
        return parquet.read(columns)


def write_json(file: Location, value: Any) -> None:
    file.write(json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def read_versioned(file: Location) -> dict[str, Any]:
    """Read a JSON object with a `format` version that this release supports."""
    try:
        content = json.loads(file.read())
        version = int(content["format"])
    except (ValueError, KeyError, TypeError):
        raise GramsldError(f"{file} is damaged, or was not written by gramsld.") from None
    if version > FORMAT_VERSION:
        raise GramsldError(f"{file} has format {version}, from a newer gramsld; upgrade to open it.")
    return dict(content)


@dataclass(frozen=True)
class Step:
    """A directory named by the digest of all its inputs, so it cannot be stale."""

    directory: Location

    @property
    def is_done(self) -> bool:
        return (self.directory / "done.json").is_file()

    def finish(self, **metadata: Any) -> None:
        """Mark the step as done. Call this after all its files are written."""
        write_json(self.directory / "done.json", {"format": FORMAT_VERSION, **metadata})

    def reopen(self, part: int) -> None:
        (self.directory / "done.json").delete()
        self.get_part_file(part).delete()

    def get_part_file(self, number: int) -> Location:
        return self.directory / f"part-{number:06}.parquet"

    def list_part_numbers(self) -> list[int]:
        names = (entry.base_name for entry in self.directory.list_entries())
        return [int(name[5:-8]) for name in names if name.startswith("part-")]

    def iter_tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The rows of a pool pass, in the order of its images."""
        return (read_table(self.get_part_file(number), columns) for number in self.list_part_numbers())

    def read_columns(self, *columns: str) -> pa.Table:
        return pa.concat_tables(self.iter_tables(columns))

    def take(self, rows: NDArray[np.integer], *columns: str) -> Iterator[dict[str, Any]]:
        """The rows at the sorted indices `rows`, with one part in memory at a time."""
        start = 0
        for table in self.iter_tables(columns) if len(rows) else ():
            first, last = np.searchsorted(rows, [start, start + len(table)])
            yield from table.take(rows[first:last] - start).to_pylist()
            start += len(table)

    def iter_rows(self, *columns: str) -> Iterator[dict[str, Any]]:
        return (row for table in self.iter_tables(columns or None) for row in table.to_pylist())


@dataclass(frozen=True)
class _RunPath:
    """A `RunDirectory` attribute that resolves `relative_path` against the run's root."""

    relative_path: str

    def __get__(self, run: "RunDirectory", owner: type) -> Location:
        return run.root / self.relative_path


@dataclass(frozen=True)
class RunDirectory:
    root: Location

    annotation_store = _RunPath("annotation-store")
    cache = _RunPath("cache")
    classes = _RunPath("classes.txt")
    inbox = _RunPath("inbox")
    """The directory in which users save their labelling tool's exports."""
    labels = _RunPath("labels.json")
    model = _RunPath("model")
    package = _RunPath("package")
    settings = _RunPath("settings.yaml")
    summary = _RunPath("summary.json")
    to_label = _RunPath("to_label.txt")
    unreadable = _RunPath("unreadable.txt")
    weights = _RunPath("steps/pretrained")

    @classmethod
    def check(cls, path: PathLike | Location) -> "RunDirectory":
        """Check that `path` is a run directory or can become one, without writing to it."""
        root = resolve_output_location(path)
        if root.is_file():
            raise GramsldError(f"The run directory {root} is a file.")
        if (root / "run.json").is_file():
            read_versioned(root / "run.json")
        elif conflicts := {entry.base_name for entry in root.list_entries()} & _RESERVED_NAMES:
            raise GramsldError(
                f"{root} is not a run, and a run would replace its {min(conflicts)}; choose a new directory."
            )
        return cls(root)

    @classmethod
    def check_existing(cls, path: PathLike, hint: str = "run `gramsld select` or `gramsld label`") -> "RunDirectory":
        """Like `check`, but `path` must already hold a run. `hint` tells the user how to create one."""
        if not ((run := cls.check(path)).root / "run.json").is_file():
            raise GramsldError(f"There is no run in {run.root}; {hint} first.")
        return run

    def create(self) -> None:
        """Write run.json unless it exists, so that this call is safe before the run's lock is held."""
        if not (self.root / "run.json").is_file():
            self.write_format_version()

    def write_format_version(self) -> None:
        try:
            write_json(self.root / "run.json", {"format": FORMAT_VERSION})
        except OSError as error:
            raise GramsldError(f"Cannot write to the run directory {self.root}: {error}.") from None

    def get_step(self, kind: str, *inputs: Any) -> Step:
        return Step(self.root / f"steps/{kind}-{compute_digest(FORMAT_VERSION, *inputs)}")

    def is_reserved_path(self, location: Location) -> bool:
        """Whether a run may write to this file or directory."""
        relative = location.path.removeprefix(f"{self.root.path}/")
        return location == self.root or (relative != location.path and relative.partition("/")[0] in _RESERVED_NAMES)

    def request_labels(self, names: list[str]) -> None:
        """Record `names` as requested from the annotator, and list them in to_label.txt."""
        write_table(self.root / "asked.parquet", pa.table({"name": sorted({*self.read_requested_names(), *names})}))
        self.to_label.write("".join(f"{name}\n" for name in names).encode())

    def read_requested_names(self) -> set[str]:
        """The names from all `request_labels` calls on this run."""
        file = self.root / "asked.parquet"
        return set(read_table(file)["name"].to_pylist()) if file.is_file() else set()


_RESERVED_NAMES = {
    *("labels.json", "to_label.txt", "classes.txt", "settings.yaml", "summary.json", "unreadable.txt"),
    *("model", "cache", "steps", "ray.log", "asked.parquet", "run.json"),
    *("package", "report.html", "audit", "best.yaml", "search", "annotation-store"),
}
