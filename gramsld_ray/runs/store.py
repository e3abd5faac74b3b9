"""The annotation store: a directory of immutable entry files, whose replay gives a run's human labels."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor

from pydantic import ValidationError

from gramsld_ray.data.garbage_collection import pause_garbage_collection
from gramsld_ray.data.storage import Location
from gramsld_ray.errors import GramsldError
from gramsld_ray.runs.directory import FORMAT_VERSION, read_versioned
from gramsld_ray.runs.entries import ENTRY_ADAPTER, Entry, LabelsEntry, WithdrawalEntry
from gramsld_ray.runs.history import ReplayState, parse_revision

_ENTRY_FILE_NAME = re.compile(r"([0-9]{9}-[0-9a-f]{12})\.json")
_READ_THREAD_COUNT = 16


class AnnotationStore:
    """Writers need no lock: an entry id is the next revision plus a random suffix, and a file is written atomically.

    One instance is not thread-safe.
    """

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self.entries: dict[str, Entry] = {}
        """By entry id, in replay order; staged entries included."""
        self.state = ReplayState()
        self._staged_ids: list[str] = []
        self.refresh()

    @property
    def revision(self) -> int:
        return parse_revision(next(reversed(self.entries), "0"))

    @property
    def label_entries(self) -> dict[str, LabelsEntry]:
        return {entry_id: entry for entry_id, entry in self.entries.items() if isinstance(entry, LabelsEntry)}

    def refresh(self) -> None:
        """Read only the entry files that other writers have added since the last call."""
        matches = (_ENTRY_FILE_NAME.fullmatch(info.base_name) for info in self.directory.list_entries())
        new_ids = [match[1] for match in matches if match and match[1] not in self.entries]
        thread_count = 1 if self.directory.is_local else _READ_THREAD_COUNT
        with pause_garbage_collection(), ThreadPoolExecutor(thread_count) as executor:
            self._add_entries(dict(zip(new_ids, executor.map(self._read_entry, new_ids), strict=True)))

    def stage(self, entry: Entry) -> str:
        """Apply `entry` in memory and return its id. `commit` writes it."""
        entry_id = self._create_entry_id()
        self._add_entries({entry_id: entry})
        self._staged_ids.append(entry_id)
        return entry_id

    def commit(self) -> None:
        while self._staged_ids:
            self._write_entry(self._staged_ids[0], self.entries[self._staged_ids[0]])
            del self._staged_ids[0]

    def append(self, entry: Entry) -> str:
        """Write `entry` after all stored entries and return its id. If the write fails, the state is unchanged."""
        self.refresh()
        entry_id = self._create_entry_id()
        self._write_entry(entry_id, entry)
        self._add_entries({entry_id: entry})
        return entry_id

    def _create_entry_id(self) -> str:
        return f"{self.revision + 1:09}-{uuid.uuid4().hex[:12]}"

    def _write_entry(self, entry_id: str, entry: Entry) -> None:
        (self.directory / f"{entry_id}.json").write(entry.model_dump_json().encode())

    def _read_entry(self, entry_id: str) -> Entry:
        file = self.directory / f"{entry_id}.json"
        try:
            entry = ENTRY_ADAPTER.validate_json(file.read())
        except ValidationError:
            entry = None
        if entry is None or entry.format > FORMAT_VERSION:
            read_versioned(file)  # Raises for invalid JSON and for a newer format.
            raise GramsldError(f"The annotation store entry {file} is damaged; restore it from a backup or delete it.")
        return entry

    @pause_garbage_collection()
    def _add_entries(self, new_entries: dict[str, Entry]) -> None:
        if not new_entries:
            return
        is_in_order = min(new_entries) > next(reversed(self.entries), "")
        self.entries |= new_entries
        if not is_in_order or any(isinstance(entry, WithdrawalEntry) for entry in new_entries.values()):
            self.entries = new_entries = dict(sorted(self.entries.items()))
            self.state = ReplayState(withdrawn=self._find_withdrawn_ids())
        for entry_id, entry in new_entries.items():
            if entry_id not in self.state.withdrawn:
                self.state.apply_entry(entry_id, entry)

    def _find_withdrawn_ids(self) -> set[str]:
        withdrawals = (entry for entry in self.entries.values() if isinstance(entry, WithdrawalEntry))
        last_kinds = {entry_id: entry.kind for entry in withdrawals for entry_id in entry.entry_ids}
        return {entry_id for entry_id, kind in last_kinds.items() if kind == "withdraw"}
