"""Optuna's record of a run's searches, as one file in any storage. The search writes it; dashboards read it."""

import json
from collections.abc import Iterable
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from gramsld_ray.data.storage import Location
from gramsld_ray.runs.directory import FORMAT_VERSION, RunDirectory, read_versioned


def get_journal_file(run: RunDirectory) -> Location:
    return run.root / "search/journal.json"


def open_journal(run: RunDirectory, writable: bool) -> JournalStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return JournalStorage(_Backend(get_journal_file(run), writable))


class _Backend(BaseJournalBackend):
    """Optuna's file backend appends, which an object store cannot."""

    def __init__(self, file: Location, writable: bool) -> None:
        self._file, self._writable = file, writable
        self._logs = self._read_stored_logs()

    def _read_stored_logs(self) -> list[dict[str, Any]]:
        return read_versioned(self._file)["logs"] if self._file.is_file() else []

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return (self._logs if self._writable else self._read_stored_logs())[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        if not self._writable:
            raise PermissionError("The dashboard only shows a search.")
        self._file.write(json.dumps({"format": FORMAT_VERSION, "logs": self._logs + logs}).encode())
        self._logs += logs
