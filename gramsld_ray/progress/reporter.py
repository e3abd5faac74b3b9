"""Messages, progress bars and stage timings."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gramsld_ray.progress.heartbeat import HEARTBEAT, Stage


def create_plain_console(stderr: bool = False, quiet: bool = False) -> Console:
    """A console without markup, whose stream is unaffected when Ray's output is later redirected to a file."""
    stream = sys.stderr if stderr else sys.stdout
    if stream is sys.__stderr__:
        stream = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="backslashreplace")
    return Console(file=stream, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def name_stage(title: str) -> Iterator[None]:
    """Name the work in progress lines, in code that has no `Reporter`. Also usable as a function decorator."""
    with HEARTBEAT.track_stage(Stage(title)):
        yield


class Reporter:
    def __init__(self, quiet: bool = False) -> None:
        self._console = create_plain_console(stderr=True, quiet=quiet)
        self.seconds: dict[str, float] = defaultdict(float)
        if not quiet:
            HEARTBEAT.start_timer()

    def log_info(self, text: str) -> None:
        self._print_line(text)

    def log_warning(self, text: str) -> None:
        self._print_line(f"Warning: {text}", style="yellow")

    def log_warnings(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.log_warning(text)

    def report_stage(self, title: str) -> AbstractContextManager[None]:
        """While the body runs, print the innermost stage's title after every `heartbeat.INTERVAL_S` of silence."""
        return HEARTBEAT.track_stage(self._create_stage(title))

    def _create_stage(self, title: str) -> Stage:
        return Stage(title, None if self._console.quiet else self.log_info)

    def _print_line(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)
        if not self._console.quiet:
            HEARTBEAT.record_output()

    @contextmanager
    def time_stage(self, stage: str, include_nested: bool = False) -> Iterator[None]:
        """Add the body's duration to `seconds[stage]`. Nested stages count separately, unless `include_nested`."""
        previous_seconds, start = self.seconds.copy(), time.perf_counter() - sum(self.seconds.values())
        with self.report_stage(stage[:1].upper() + stage[1:]):
            yield
        self.seconds = previous_seconds if include_nested else self.seconds
        self.seconds[stage] += time.perf_counter() - sum(self.seconds.values()) - start

    @contextmanager
    def show_progress(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a callback for the completed count out of `total`. Without a terminal, the heartbeat prints it."""
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("left")
        progress = Progress(
            TextColumn(title, markup=False),
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        task = progress.add_task(title, total=total)
        stage = self._create_stage(title)
        stage.total_count, stage.has_progress_bar = total, not progress.disable
        first_update: tuple[float, int] | None = None

        def update(done_count: int) -> None:
            nonlocal first_update
            progress.update(task, completed=done_count)
            stage.done_count = done_count
            # The rate is measured from the first update, which includes start-up time and resumed work.
            first_time, first_count = first_update = first_update or (time.monotonic(), done_count)
            if done_count > first_count:
                stage.remaining_s = (time.monotonic() - first_time) * (total - done_count) / (done_count - first_count)

        with HEARTBEAT.track_stage(stage), nullcontext() if progress.disable else progress:
            yield update
