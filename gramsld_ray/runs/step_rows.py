"""Random access to the rows of a pool pass, which are read on demand."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gramsld_ray.runs.directory import Step, read_table


@dataclass(frozen=True)
class ReadableRows:
    """The rows without an error, numbered from 0."""

    step: Step
    parts: list[int]
    starts: NDArray[np.intp]
    """Each part's first row, and then the number of rows."""
    unreadable: dict[str, str]
    """The cause, by image name."""

    @classmethod
    def from_step(cls, step: Step) -> "ReadableRows":
        parts, counts = step.list_part_numbers(), [0]
        unreadable: dict[str, str] = {}
        for number in parts:
            table = read_table(step.get_part_file(number), ["name", "error"])
            unreadable |= {row["name"]: row["error"] for row in table.drop_null().to_pylist()}
            counts.append(table["error"].null_count)
        return cls(step, parts, np.cumsum(counts), unreadable)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, rows: NDArray[np.intp], *columns: str) -> pa.Table:
        """The rows at the sorted, non-empty indices `rows`. Only the parts that hold them are read."""
        bounds, tables = np.searchsorted(rows, self.starts), []
        for index in np.flatnonzero(np.diff(bounds)):
            table = read_table(self.step.get_part_file(self.parts[index]), ["error", *columns])
            offsets = rows[bounds[index] : bounds[index + 1]] - self.starts[index]
            tables.append(table.select(columns).take(np.flatnonzero(table["error"].is_null())[offsets]))
        return pa.concat_tables(tables)


@dataclass(frozen=True)
class StoredVectors:
    """A column of lists of one length, to be indexed like a matrix."""

    rows: ReadableRows
    column: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        values = pc.list_flatten(self.rows.take(rows, self.column)[self.column])
        return np.asarray(values.to_numpy()).reshape(len(rows), -1)
