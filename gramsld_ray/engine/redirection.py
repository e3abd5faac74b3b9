"""Process-wide redirection of output, since Ray prints from background threads, native code and subprocesses."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from gramsld_ray.data.storage import Location


@contextmanager
def redirect_output(log: Location) -> Iterator[None]:
    """Append `sys.stdout`, `sys.stderr` and file descriptor 2 to `log`. An object store receives it on exit."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(log.path) if log.is_local else Path(directory, log.name)
        if not log.is_local and log.is_file():
            path.write_bytes(log.read())
        # The stream is never closed, because Ray's threads may keep a reference to it.
        stream, original_stderr = path.open("a", buffering=1, encoding="utf-8", errors="replace"), os.dup(2)
        os.dup2(stream.fileno(), 2)
        try:
            with redirect_stdout(stream), redirect_stderr(stream):
                yield
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
            with suppress(OSError):
                stream.flush()
                if not log.is_local:
                    log.write(path.read_bytes())
