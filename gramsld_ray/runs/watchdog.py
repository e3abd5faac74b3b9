"""A periodic check that runs in a background thread during a blocking call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gramsld_ray.errors import GramsldError


@contextmanager
def run_watchdog(
    check: Callable[[], None], interval_s: float, cancel: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Call `check` every `interval_s` while the body runs, ignoring any `OSError`.

    Once `check` raises `GramsldError`, `cancel` is called at that interval instead, and must make the body return
    or raise. The error of `check` is then raised in the calling thread, and replaces any `Exception` of the body.
    """
    stop_event = threading.Event()
    errors: list[GramsldError] = []

    def poll() -> None:
        while not stop_event.wait(interval_s):
            try:
                with suppress(OSError):
                    cancel() if errors else check()
            except GramsldError as error:
                errors.append(error)

    thread = threading.Thread(target=poll, name="gramsld-watchdog", daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        if not errors:
            raise
    finally:
        stop_event.set()
        thread.join()
    if errors:
        raise errors[0]
