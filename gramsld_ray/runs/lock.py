"""The single-writer lock of a run: a file lock on a local disk, a lease in an object store."""

import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass

import filelock

from gramsld_ray.data.storage import Location
from gramsld_ray.errors import GramsldError
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.watchdog import run_watchdog

# Google Cloud Storage allows one write per second to an object.
LEASE_RENEWAL_S = 2.0
LEASE_EXPIRY_S = 15.0


@dataclass
class _Lease:
    run: Location
    file: Location
    renewal_time: float = 0.0

    def write_token(self) -> None:
        self.file.write(uuid.uuid4().bytes)
        self.renewal_time = time.time()

    def check_ownership(self) -> None:
        if not self.file.is_file():
            raise GramsldError(f"Another command took over {self.run} while this one was stalled.")

    def renew(self) -> None:
        self.check_ownership()
        self.write_token()


_HELD_LEASES: dict[Location, _Lease] = {}


@contextmanager
def acquire_run_lock(run: Location, reporter: Reporter) -> Iterator[None]:
    """Lock `run`, or raise `GramsldError` if it is locked. The lock is not reentrant, and needs no Ray.

    A killed holder needs no cleanup. A stalled holder can lose its lease: see `check_run_lock`.
    """
    with reporter.report_stage(f"Working on {run}"), _acquire_lock(run, reporter):
        yield


def check_run_lock(run: Location) -> None:
    """Raise `GramsldError` if this process has lost its lease on `run`. Call it, from any thread, before writing.

    It makes a request only if a renewal is overdue.
    """
    lease = _HELD_LEASES.get(run)
    if lease and time.time() - lease.renewal_time > 2 * LEASE_RENEWAL_S:
        lease.check_ownership()


def _create_locked_error(run: Location) -> GramsldError:
    return GramsldError(f"Another command is writing to {run}; wait for it to end, or stop it.")


def _acquire_lock(run: Location, reporter: Reporter) -> AbstractContextManager[object]:
    if not run.is_local:
        return _acquire_lease(run, reporter)
    try:
        return filelock.FileLock((run / "steps/lock").path, blocking=False).acquire()
    except filelock.Timeout:
        raise _create_locked_error(run) from None
    except OSError as error:
        raise GramsldError(f"Cannot write to the directory {run}: {error}.") from None


@contextmanager
def _acquire_lease(run: Location, reporter: Reporter) -> Iterator[None]:
    """Each writer creates its lease file before it lists the others, so at least one of two sees the conflict."""
    lease = _Lease(run, run / f"steps/writers/{uuid.uuid4().hex}")
    with ExitStack() as stack:
        stack.callback(_delete_lease, lease)
        lease.write_token()
        stack.enter_context(run_watchdog(lease.renew, LEASE_RENEWAL_S))
        _wait_for_expiry(lease, reporter)
        _HELD_LEASES[run] = lease
        stack.callback(_HELD_LEASES.pop, run, None)
        yield


def _delete_lease(lease: _Lease) -> None:
    with suppress(OSError):
        lease.file.delete()


def _wait_for_expiry(lease: _Lease, reporter: Reporter) -> None:
    """Delete the other leases once they expire. Tokens are compared, since clocks and object times are unreliable."""
    files = [lease.file.parent / entry.base_name for entry in lease.file.parent.list_entries()]
    # A hidden file is an unfinished write.
    tokens = {file: _read_token(file) for file in files if file != lease.file and not file.name.startswith(".")}
    if tokens:
        reporter.log_info(f"Waiting up to {LEASE_EXPIRY_S:.0f} s for an earlier lease on {lease.run} to expire.")
    deadline = time.monotonic() + LEASE_EXPIRY_S
    while tokens and time.monotonic() < deadline:
        time.sleep(LEASE_RENEWAL_S / 2)
        tokens = {file: token for file, token in tokens.items() if file.is_file()}
        if any(_read_token(file) not in (token, None) for file, token in tokens.items()):
            raise _create_locked_error(lease.run)
    for file in tokens:
        file.delete()


def _read_token(file: Location) -> bytes | None:
    with suppress(FileNotFoundError):
        return file.read()
    return None
