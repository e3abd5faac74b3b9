"""Measure a command's time and memory, and print result tables. Linux only."""

import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import psutil

Row = tuple[str, str, str, str]
"""The measurement, gramsld's result, the baseline's result and their comparison."""

_POLL_INTERVAL_S = 0.05
# Reading PSS is slow enough to disturb the command, so it is sampled less often than RSS.
_POLLS_PER_PSS_SAMPLE = 40


@dataclass
class Usage:
    seconds: float = 0.0
    driver_gb: float = 0.0
    """The peak resident memory of the driver process."""
    all_gb: float = 0.0
    """The peak of all its processes, with shared pages counted once (PSS). Sampled every two seconds."""


def measure_command(*arguments: object, quiet: bool = False) -> Usage:
    """Run `gramsld ARGUMENTS`."""
    return measure_python("-m", "gramsld_ray", *arguments, quiet=quiet)


def measure_python(*arguments: object, quiet: bool = False) -> Usage:
    """Run `python ARGUMENTS`. Its output goes to standard error, or is discarded if `quiet`."""
    usage, has_exited, start = Usage(), threading.Event(), time.perf_counter()
    command = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL if quiet else sys.stderr
    )
    sampler = threading.Thread(target=_sample_memory, args=(command.pid, usage, has_exited), daemon=True)
    sampler.start()
    command.wait()
    usage.seconds = time.perf_counter() - start
    has_exited.set()
    sampler.join()
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    return usage


def read_peak_rss_gb(pid: int | str = "self") -> float:
    """Return the peak RSS of `pid`. `getrusage` would count its parent and children too."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else 0.0


def print_rows(rows: Iterable[Row]) -> None:
    """Print `rows` as a Markdown table."""
    for row in chain([("Measurement", "`gramsld`", "Baseline", "Comparison"), ("---",) * 4], rows):
        print(f"| {' | '.join(row)} |", flush=True)


def _sample_memory(pid: int, usage: Usage, has_exited: threading.Event) -> None:
    poll_count = 0
    while not has_exited.wait(_POLL_INTERVAL_S):
        poll_count += 1
        with suppress(psutil.Error, OSError):
            usage.driver_gb = max(usage.driver_gb, read_peak_rss_gb(pid))
            if poll_count % _POLLS_PER_PSS_SAMPLE == 0:
                processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
                usage.all_gb = max(usage.all_gb, sum(process.memory_full_info().pss for process in processes) / 1e9)
