"""A background thread that prints the current stage whenever a command has been silent for too long."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

# Half of the documented 30 s, since a native call that holds the GIL delays the thread.
INTERVAL_S = 15.0


@dataclass(eq=False)
class Stage:
    title: str
    print_line: Callable[[str], None] | None = None
    """None for a stage that only names the work, and is printed by an enclosing stage."""
    total_count: int | None = None
    done_count: int = 0
    remaining_s: float | None = None
    has_progress_bar: bool = False
    start_time: float = field(default_factory=time.monotonic)

    def format_status(self) -> str:
        if self.total_count is None:
            return f"{self.title}: running for {time.monotonic() - self.start_time:.0f} s"
        estimate = "" if self.remaining_s is None else f", about {self.remaining_s:.0f} s left"
        return f"{self.title}: {self.done_count}/{self.total_count}{estimate}"


class Heartbeat:
    """The thread exists only while a stage that can print is open."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._stages: list[Stage] = []
        self._is_running = False
        self._last_output_time = 0.0

    def start_timer(self) -> None:
        """Mark the start of a command, unless one is already running. Consecutive stages share the timer."""
        if not self._get_printers():
            self.record_output()

    def record_output(self) -> None:
        self._last_output_time = time.monotonic()

    @contextmanager
    def track_stage(self, stage: Stage) -> Iterator[None]:
        with self._condition:
            self._stages.append(stage)
            if stage.print_line and not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run_loop, name="gramsld-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            with self._condition:
                self._stages.remove(stage)
                self._condition.notify()

    def _get_printers(self) -> list[Callable[[str], None]]:
        return [stage.print_line for stage in self._stages if stage.print_line]

    def _run_loop(self) -> None:
        with self._condition:
            while printers := self._get_printers():
                delay_s = self._last_output_time + INTERVAL_S - time.monotonic()
                if delay_s > 0:
                    self._condition.wait(delay_s)
                    continue
                if not any(stage.has_progress_bar for stage in self._stages):
                    # The reader of a pipe may have exited.
                    with suppress(OSError):
                        printers[-1](self._stages[-1].format_status())
                self.record_output()
            self._is_running = False


HEARTBEAT = Heartbeat()
