"""Warnings about input, which stay short however many images they concern."""

from collections.abc import Collection
from itertools import islice


def truncate_text(text: str, limit: int = 120) -> str:
    """The last `limit` characters of `text`, since paths differ at the end, as one printable line."""
    text = text if len(text) <= limit else "…" + text[-limit:]
    return text if text.isprintable() else repr(text)[1:-1]


def format_names(names: Collection[str], limit: int = 5) -> str:
    text = ", ".join(truncate_text(name) for name in islice(names, limit))
    return text if len(names) <= limit else f"{text} and {len(names) - limit} more"


class WarningCollector:
    """Collects names under each warning, and formats one message per warning."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, warning: str, *names: str) -> None:
        for name in names:
            self._names.setdefault(warning, {})[name] = None

    def format_messages(self) -> list[str]:
        return [f"{warning}: {format_names(names)}." for warning, names in self._names.items()]
