"""Reads the `--labels` arguments of a command, without changing the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.listing import ImageFile, is_hidden
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_labels
from gramsld_ray.errors import GramsldError
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.store import AnnotationStore

_INBOX_README = "README.txt"
_INBOX_INSTRUCTIONS = """\
Save your labelling tool's exports here, and give this directory to `gramsld label` as --labels.
Each file, archive or subdirectory is one export; the one modified last takes precedence.
Put the files of a format with one file per image (YOLO, VOC, LabelMe) in a subdirectory.
"""


@dataclass(frozen=True)
class LabelSource:
    path: str
    modified_ns: int
    labels: Labels
    is_explicit: bool = True
    """False for an export that was found in RUN/inbox; it does not restore a withdrawn source."""


def create_inbox(run: RunDirectory) -> None:
    if not (run.inbox / _INBOX_README).is_file():
        (run.inbox / _INBOX_README).write(_INBOX_INSTRUCTIONS.encode())


def read_modified_ns(location: Location) -> int:
    """The modification time of a file, or the latest one of the files in a directory."""
    info = location.filesystem.get_file_info(location.path)
    infos = [info] if info.is_file else location.list_entries(recursive=True)
    return max((info.mtime_ns or 0 for info in infos if info.is_file), default=0)


def read_sources(
    locations: Sequence[Location],
    run: RunDirectory,
    store: AnnotationStore,
    directory: Location,
    files: Sequence[ImageFile],
    empty_images: Literal["auto", "empty", "unlabelled"],
) -> list[LabelSource]:
    """One source per location, in order. RUN/inbox stands for its exports that `store` has not imported."""
    expanded = []
    for location in locations:
        if run.is_reserved_path(location):
            raise GramsldError(f"The run writes to {location}, so it cannot hold your labels; copy them elsewhere.")
        expanded += _list_new_exports(run, store) if location.path == run.inbox.path else [location]
    requested_names, sources = run.read_requested_names() if expanded else set(), []
    for location in expanded:
        modified_ns = read_modified_ns(location)
        labels = read_labels(
            [location], directory, files, empty_images, requested_names, package=run.package, require_boxes=False
        )
        sources.append(LabelSource(str(location), modified_ns, labels, location in locations))
    return sources


def _list_new_exports(run: RunDirectory, store: AnnotationStore) -> list[Location]:
    names = [info.base_name for info in run.inbox.list_entries()]
    exports = [run.inbox / name for name in names if name != _INBOX_README and not is_hidden(name)]
    if not exports:
        raise GramsldError(f"{run.inbox} holds no export; save your labelling tool's export there first.")
    # Keyed by base name, so that a run that was moved does not import its exports again.
    entries = store.label_entries.items()
    entry_ids = {(entry.source.rpartition("/")[2], entry.source_modified_ns): entry_id for entry_id, entry in entries}
    *earlier_keys, latest_key = sorted(((e.name, read_modified_ns(e)) for e in exports), key=lambda key: key[1])
    keys = [key for key in earlier_keys if key not in entry_ids]
    # The latest export is read again, since the user may have changed `empty_images` to confirm its blank images.
    if entry_ids.get(latest_key) not in store.state.withdrawn:
        keys.append(latest_key)
    return [run.inbox / name for name, _ in keys]
