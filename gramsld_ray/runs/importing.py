"""Adds label sources to the store, and reports their effect on a pool."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.messages import WarningCollector, format_names
from gramsld_ray.data.storage import Location
from gramsld_ray.runs.binding import PoolAnnotations, bind_annotations
from gramsld_ray.runs.entries import Box, ClassEntry, ImageLabel, LabelsEntry, Origin, WithdrawalEntry
from gramsld_ray.runs.history import ReplayState, Version, are_boxes_equal, resolve_boxes
from gramsld_ray.runs.sources import LabelSource
from gramsld_ray.runs.transaction import Transaction

_MIN_RENAMED_BOX_COUNT = 3
"""Fewer boxes that change class are more likely a correction than a rename."""


def import_sources(
    transaction: Transaction, sources: Sequence[LabelSource], directory: Location, fingerprints: Mapping[str, str]
) -> Labels:
    """Stage `sources`, and return all of the store's labels for the pool. The caller prints their `warnings`."""
    importer = _SourceImporter(transaction, directory, fingerprints)
    store, warnings = transaction.store, importer.warnings
    annotations = previous = bind_annotations(store.state, directory, fingerprints, transaction.hasher)
    migrations = (entry for entry in store.label_entries.values() if entry.origin == "migration")
    migration_ns, entry_ids, predates_migration = max((e.source_modified_ns for e in migrations), default=0), [], True
    stored_files = {(entry.source, entry.source_modified_ns) for entry in store.label_entries.values()}
    for index, source in enumerate(sources):
        # A stored source keeps its position, so an older file that is listed before it must not replace its labels.
        stored = (later for later in sources[index + 1 :] if (later.path, later.modified_ns) in stored_files)
        corrected_names = {name for s in stored if s.modified_ns >= source.modified_ns for name in s.labels.images}
        # Within one command, a later source takes precedence whatever its modification time.
        predates_migration &= source.modified_ns < migration_ns
        entry_ids.append(importer.stage_source(source, "file", predates_migration, corrected_names))
    if sources:
        annotations = bind_annotations(store.state, directory, fingerprints, transaction.hasher)
        if renames := _detect_renames(previous, annotations, sources[-1].labels.classes):
            for name, target in renames.items():
                store.stage(ClassEntry(operation="merge", name=name, target=target))
                transaction.defer_message(f"Every box of {name!r} is now {target!r}, so the class was renamed.")
            annotations = bind_annotations(store.state, directory, fingerprints, transaction.hasher)
        importer.report_changes(previous, annotations, entry_ids)
        importer.report_classes(previous, annotations, [name for source in sources for name in source.labels.classes])

    labels = annotations.build_labels()
    warnings.add("Images that were replaced after they were labelled count as unlabelled", *annotations.replaced)
    warnings.add(f"The run keeps labels for images that are missing from {directory}", *annotations.missing)
    used_keys = {box[4] for boxes in annotations.labels.values() for box in boxes if not box[5]}
    unused_classes = [name for key, name in annotations.classes.items() if key not in used_keys]
    warnings.add("Listed classes that have no boxes cannot be learnt", *(unused_classes if used_keys else ()))
    names_by_case = defaultdict(list)
    for name in labels.classes:
        names_by_case[name.casefold()].append(repr(name))
    similar_names = [" and ".join(names) for names in names_by_case.values() if len(names) > 1]
    warnings.add("Class names that differ only in letter case stay separate classes", *similar_names)
    if annotations.moved:
        moves = [f"{name} to {target}" for name, target in annotations.moved.items()]
        transaction.defer_message(f"Found {len(moves)} labelled images that were moved: {format_names(moves, 3)}.")
    source_warnings = [warning for source in sources for warning in source.labels.warnings]
    labels.warnings = list(dict.fromkeys(source_warnings + warnings.format_messages()))
    return labels


def replace_benchmark_labels(
    transaction: Transaction, labels: Labels, directory: Location, fingerprints: Mapping[str, str]
) -> None:
    """Stage the simulated annotator's `labels`, and withdraw those of any earlier benchmark."""
    store = transaction.store
    if earlier_ids := [key for key, entry in store.label_entries.items() if entry.origin == "benchmark"]:
        store.stage(WithdrawalEntry(kind="withdraw", entry_ids=earlier_ids))
    source = LabelSource(str(directory), 0, labels)
    _SourceImporter(transaction, directory, fingerprints).stage_source(source, "benchmark")


@dataclass
class _SourceImporter:
    """Stages sources for the pool in `directory`, and reports their effect."""

    transaction: Transaction
    directory: Location
    fingerprints: Mapping[str, str]
    warnings: WarningCollector = field(default_factory=WarningCollector)

    def stage_source(
        self,
        source: LabelSource,
        origin: Origin,
        predates_migration: bool = False,
        corrected_names: Collection[str] = (),
    ) -> str:
        """The id of the entry that holds `source`. Known content keeps its entry, and with it its position."""
        store, classes = self.transaction.store, source.labels.classes
        images = self.transaction.hasher.encode_images(self.directory, self.fingerprints, source.labels.images.values())
        stale_names = _find_stale_labels(store.state, images, classes)
        warning = "Labels that were drawn on an earlier image of the same name were left out"
        self.warnings.add(warning, *sorted(stale_names))
        images = [image for image in images if image.name not in stale_names]
        contents = [(image.name, image.content_hash, image.boxes) for image in images]
        content_digest = compute_digest(origin, classes, contents)
        first_import_id = None
        for entry_id, entry in store.label_entries.items():
            if (entry.source, entry.source_modified_ns) == (source.path, source.modified_ns) and origin == "file":
                first_import_id = first_import_id or entry_id
            if entry.digest == content_digest:
                if entry_id in store.state.withdrawn and source.is_explicit:
                    store.stage(WithdrawalEntry(kind="restore", entry_ids=[entry_id]))
                    if origin == "file":
                        self.transaction.defer_message(f"Restored the withdrawn source {source.path}.")
                return entry_id
        if first_import_id and first_import_id not in store.state.withdrawn:
            # An unmodified file yields more images under other settings; they must not replace later labels.
            histories = store.state.histories.items()
            later_keys = {key for key, versions in histories if versions[-1].entry_id > first_import_id}
            images = [image for image in images if (image.content_hash, image.name) not in later_keys]
        entry = LabelsEntry(
            source=source.path,
            origin=origin,
            digest=content_digest,
            source_modified_ns=source.modified_ns,
            predates_migration=predates_migration,
            classes=classes,
            images=[image for image in images if image.name not in corrected_names],
        )
        return store.stage(entry)

    def report_changes(self, previous: PoolAnnotations, current: PoolAnnotations, entry_ids: list[str]) -> None:
        classes = self.transaction.store.state.classes
        positions = {entry_id: index for index, entry_id in enumerate(entry_ids)}
        added_count, replaced_count = 0, 0
        for name, boxes in current.labels.items():
            if not (given := [version for version in current.histories[name] if version.entry_id in positions]):
                continue
            last_imported = max(given, key=lambda version: positions[version.entry_id])
            if not are_boxes_equal(boxes, resolve_boxes(last_imported.boxes, classes)):
                self.warnings.add("Older labels were given again, and the later corrections were kept, for", name)
            if name not in previous.labels:
                added_count += 1
            elif not are_boxes_equal(boxes, resolve_boxes(previous.labels[name], classes)):
                replaced_count += 1
            if not boxes and previous.labels.get(name, any(version.boxes for version in given)):
                self.warnings.add("A later file removed every box from", name)
        if added_count or replaced_count:
            self.transaction.defer_message(
                f"Added labels for {added_count} images and replaced those of {replaced_count}; "
                f"the run now has {len(current.labels)} labelled images."
            )

    def report_classes(self, previous: PoolAnnotations, current: PoolAnnotations, names: list[str]) -> None:
        table = self.transaction.store.state.classes
        declared_names = {name: table.translate_name(name) for name in names}
        removed_names = [name for name, present_name in declared_names.items() if not present_name]
        self.warnings.add("The boxes of removed classes were left out", *removed_names)
        new_names = [name for key, name in current.classes.items() if key not in previous.classes]
        retained_names = [name for key, name in current.classes.items() if key in previous.classes]
        absent_names = [name for name in retained_names if name not in declared_names.values()]
        if new_names and absent_names:
            run = str(self.transaction.run.root)
            command = shlex.join(["gramsld", "merge-classes", run, absent_names[0], new_names[0]])
            self.transaction.defer_message(
                f"The new labels add the classes {format_names(new_names)} and do not list "
                f"{format_names(absent_names)}. If a class was renamed, the audit is wrong until you merge the old "
                f"name into the new one, as in `{command}`.",
                is_warning=True,
            )


def _find_stale_labels(state: ReplayState, images: list[ImageLabel], classes: list[str]) -> set[str]:
    """The names of `images` whose boxes were stored for other content, and never for the present content."""
    by_name, keys = {image.name: image for image in images}, [state.classes.find_key(name) for name in classes]
    stale_names = set()
    for (content_hash, name), versions in state.histories.items():
        if content_hash and (image := by_name.get(name)) and image.content_hash != content_hash:
            boxes = [(*box[:4], -2 if (key := keys[box[4]]) is None else key, box[5]) for box in image.boxes]
            present_versions = state.histories.get((image.content_hash, name), [])
            if _has_version(versions, boxes, state) and not _has_version(present_versions, boxes, state):
                stale_names.add(name)
    return stale_names


def _has_version(versions: list[Version], boxes: list[Box], state: ReplayState) -> bool:
    return any(are_boxes_equal(boxes, resolve_boxes(version.boxes, state.classes)) for version in versions)


def _detect_renames(previous: PoolAnnotations, current: PoolAnnotations, declared_names: list[str]) -> dict[str, str]:
    """Classes that lost all their boxes to one new class, at the same coordinates: a rename in the labelling tool."""
    new_keys = current.classes.keys() - previous.classes.keys()
    if not new_keys:
        return {}
    used_keys = {box[4] for boxes in current.labels.values() for box in boxes}
    box_counts = Counter(box[4] for boxes in previous.labels.values() for box in boxes)
    targets: dict[int, set[int]] = defaultdict(set)
    for name, boxes in previous.labels.items():
        for box in (box for box in boxes if box[4] not in used_keys):
            others = (other for other in current.labels.get(name, ()) if other[4] in new_keys)
            targets[box[4]].update(other[4] for other in others if are_boxes_equal([(*box[:4], *other[4:])], [other]))
    return {
        previous.classes[key]: current.classes[min(keys)]
        for key, keys in targets.items()
        if len(keys) == 1 and key in previous.classes and key in current.classes
        if box_counts[key] >= _MIN_RENAMED_BOX_COUNT and previous.classes[key] not in declared_names
    }
