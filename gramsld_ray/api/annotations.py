"""The sources and classes of a run's human labels. Changes reach labels.json at the next `label`."""

from collections.abc import Iterator
from contextlib import contextmanager

from gramsld_ray.data.messages import WarningCollector, format_names
from gramsld_ray.data.storage import Location, PathLike
from gramsld_ray.datasets.classes import unify_class_names
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.results import SourceSummary
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.entries import ClassEntry, LabelsEntry, ObjectEntry, WithdrawalEntry
from gramsld_ray.runs.history import parse_revision
from gramsld_ray.runs.lock import acquire_run_lock
from gramsld_ray.runs.store import AnnotationStore
from gramsld_ray.runs.transaction import Transaction


def list_sources(run: PathLike) -> list[SourceSummary]:
    """Every import, edit and class change in RUN's annotation store, the oldest first."""
    return _summarise_sources(_read_store(run))


def withdraw_source(run: PathLike, source: PathLike | int, *, quiet: bool = False) -> list[SourceSummary]:
    """Stop using `source`: a number from `list_sources`, or a path, which selects every import from that path.

    The labels that it replaced apply again. Giving the file to `label` again restores it.
    """
    with _open_transaction(run, quiet) as store:
        summaries = _summarise_sources(store)
        selected = [summary for summary in summaries if str(source) in (str(summary.number), summary.entry_id)]
        if len(selected) > 1:
            entry_names = format_names([summary.entry_id for summary in selected])
            raise GramsldError(f"Several sources have the number {source}; give one of {entry_names}.")
        if not selected and not isinstance(source, int):
            paths = (str(source), str(Location.parse(source)))
            selected = [summary for summary in summaries if summary.source in paths]
        if not selected:
            raise GramsldError(f"The run has no source {source}; `gramsld list-sources` gives their numbers and paths.")
        if not (entry_ids := [summary.entry_id for summary in selected if not summary.is_withdrawn]):
            raise GramsldError(f"The source {source} is already withdrawn.")
        store.stage(WithdrawalEntry(kind="withdraw", entry_ids=entry_ids))
        return [summary for summary in _summarise_sources(store) if summary.entry_id in entry_ids]


def list_classes(run: PathLike) -> list[str]:
    """The classes that the next `label` will use."""
    return _get_class_names(_read_store(run))


def add_class(run: PathLike, name: str, *, quiet: bool = False) -> list[str]:
    """Add the class `name`, or restore a removed one with its boxes. Returns the run's classes."""
    with _open_transaction(run, quiet) as store:
        store.stage(ClassEntry(operation="add", name=_validate_new_name(store, name)))
        return _get_class_names(store)


def remove_class(run: PathLike, name: str, *, quiet: bool = False) -> list[str]:
    """Exclude the class `name` and its boxes, also in later files. Returns the run's classes."""
    with _open_transaction(run, quiet) as store:
        store.stage(ClassEntry(operation="remove", name=_validate_existing_name(store, name)))
        return _get_class_names(store)


def rename_class(run: PathLike, name: str, new_name: str, *, quiet: bool = False) -> list[str]:
    """Rename the class `name`, also in audits and in files that still use it. Returns the run's classes."""
    with _open_transaction(run, quiet) as store:
        name, new_name = _validate_existing_name(store, name), _validate_new_name(store, new_name)
        store.stage(ClassEntry(operation="rename", name=name, target=new_name))
        return _get_class_names(store)


def merge_classes(run: PathLike, name: str, target: str, *, quiet: bool = False) -> list[str]:
    """Reassign every box of the class `name` to the class `target`. Returns the run's classes."""
    with _open_transaction(run, quiet) as store:
        name, target = _validate_existing_name(store, name), _validate_existing_name(store, target)
        if name == target:
            raise GramsldError(f"The class {name!r} cannot be merged into itself.")
        store.stage(ClassEntry(operation="merge", name=name, target=target))
        return _get_class_names(store)


def _read_store(run: PathLike) -> AnnotationStore:
    """The store of `run`, with the edits in labels.json staged but not committed."""
    transaction = Transaction(RunDirectory.check_existing(run), Reporter(quiet=True))
    transaction.stage_output_changes()
    return transaction.store


@contextmanager
def _open_transaction(run: PathLike, quiet: bool) -> Iterator[AnnotationStore]:
    run_directory, reporter = RunDirectory.check_existing(run), Reporter(quiet)
    with acquire_run_lock(run_directory.root, reporter):
        transaction = Transaction(run_directory, reporter)
        transaction.stage_output_changes()
        yield transaction.store
        transaction.commit()


def _summarise_sources(store: AnnotationStore) -> list[SourceSummary]:
    summaries = []
    for entry_id, entry in store.entries.items():
        if isinstance(entry, LabelsEntry):
            kind, source, image_count = str(entry.origin), entry.source, len(entry.images)
        elif isinstance(entry, ObjectEntry):
            kind, source, image_count = entry.kind, entry.source, 1
        elif isinstance(entry, ClassEntry):
            names = " to ".join(repr(name) for name in (entry.name, entry.target) if name)
            kind, source, image_count = entry.kind, f"{entry.operation} {names}", 0
        else:
            continue
        number, is_withdrawn = parse_revision(entry_id), entry_id in store.state.withdrawn
        summaries.append(SourceSummary(number, entry_id, kind, source, image_count, entry.created, is_withdrawn))
    return summaries


def _get_class_names(store: AnnotationStore) -> list[str]:
    return list(store.state.classes.list_classes().values())


def _normalise_name(name: str) -> str:
    (normalised,) = unify_class_names([name], WarningCollector())
    if not normalised:
        raise GramsldError("A class name cannot be empty.")
    return normalised


def _validate_existing_name(store: AnnotationStore, name: str) -> str:
    if (name := _normalise_name(name)) not in (class_names := _get_class_names(store)):
        available_names = format_names(class_names, 20) or "none"
        raise GramsldError(f"The run has no class {name!r}; its classes are: {available_names}.")
    return name


def _validate_new_name(store: AnnotationStore, name: str) -> str:
    if (name := _normalise_name(name)) in _get_class_names(store):
        raise GramsldError(f"The run already has the class {name!r}; `gramsld merge-classes` joins two classes.")
    return name
