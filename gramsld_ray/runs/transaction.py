"""One command's changes to a run's human labels. They are staged in memory, so a refused command writes nothing."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from gramsld_ray.data.headers import read_headers
from gramsld_ray.data.images import ImageHeader
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.messages import format_names
from gramsld_ray.data.storage import Location, PathLike
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.errors import GramsldError
from gramsld_ray.progress.reporter import Reporter, name_stage
from gramsld_ray.runs.content import ContentHasher, hash_file, read_fingerprints
from gramsld_ray.runs.directory import RunDirectory, Step, read_versioned
from gramsld_ray.runs.entries import ClassEntry, LabelsEntry, Origin
from gramsld_ray.runs.image_changes import find_image_changes, record_image_fingerprints
from gramsld_ray.runs.image_source import record_images, resolve_images_directory
from gramsld_ray.runs.lock import check_run_lock
from gramsld_ray.runs.output_record import OutputRecord, find_output_edits, read_baseline, read_output_record
from gramsld_ray.runs.sources import read_modified_ns
from gramsld_ray.runs.store import AnnotationStore


class Transaction:
    """The caller holds the run's lock from `stage_output_changes` to `commit`."""

    def __init__(self, run: RunDirectory, reporter: Reporter) -> None:
        self.run, self.reporter = run, reporter
        self.store, self.hasher = AnnotationStore(run.annotation_store), ContentHasher(run, reporter)
        self._commit_actions: list[Callable[[], None]] = []

    def defer_message(self, text: str, is_warning: bool = False) -> None:
        """Print `text` on commit, since it describes a staged change."""
        self._commit_actions.append(lambda: (self.reporter.log_warning if is_warning else self.reporter.log_info)(text))

    def commit(self) -> None:
        check_run_lock(self.run.root)
        self.run.write_format_version()
        self.store.commit()
        self.hasher.save_cache()
        while self._commit_actions:
            self._commit_actions.pop(0)()

    @name_stage("Checking labels.json for edits")
    def stage_output_changes(self, fallback_directory: Location | None = None) -> None:
        """Stage what only labels.json holds: a format 1 run's human labels, and a user's edits.

        `fallback_directory` is where the images are, if not at their recorded location.
        """
        self.store.refresh()
        run, stored_record = self.run, read_output_record(self.run)
        checksum = hash_file(run.labels) if run.labels.is_file() else ""
        if not checksum or (stored_record and stored_record.checksum == checksum):
            return
        record, directory = stored_record or OutputRecord.from_format_1(run), fallback_directory
        with suppress(GramsldError):
            directory = resolve_images_directory(run)
        backup = run.annotation_store / f"backups/labels-{checksum[:12]}.json"
        self._commit_actions.append(lambda: run.labels.copy_to(backup))
        try:
            current = read_dataset(run.labels)
        except GramsldError as error:
            if not self.store.entries:
                raise GramsldError(f"{error} It holds the run's human labels; repair it, or move it away.") from None
            self.defer_message(f"{error} Its changes are not used; a copy is in {backup}.", is_warning=True)
            updated_record = record.model_copy(update={"checksum": checksum})
            self._commit_actions.append(lambda: updated_record.write(run))
            return

        if stored_record:
            baseline = read_baseline(run)
        else:
            baseline = Labels(current.classes, {k: v for k, v in current.images.items() if v.status == "human"})
            record = record.model_copy(update={"classes": record.classes or current.classes})
        edits = find_output_edits(run, record, baseline, current)
        if not stored_record and (not self.store.entries or read_versioned(run.root / "run.json")["format"] == 1):
            original_names = {new_name: name for name, new_name in edits.renamed_classes.items()}
            classes = [original_names.get(name, name) for name in current.classes]
            self._stage_labels("migration", Labels(classes, baseline.images), directory)
            self.defer_message(
                f"Added the {len(baseline.images)} human images of {run.labels} to the annotation store; "
                f"a copy of the file is in {backup}."
            )
        for name, new_name in edits.renamed_classes.items():
            if present_name := self.store.state.classes.translate_name(name, record.revision):
                self.store.stage(ClassEntry(operation="rename", name=present_name, target=new_name))
                self.defer_message(f"Renamed the class {present_name!r} to {new_name!r}, as in {run.labels}.")
        if edits.images:
            translate_name = self.store.state.classes.translate_name
            classes = [translate_name(name, record.revision) or name for name in current.classes]
            self._stage_labels("edit", Labels(classes, {image.name: image for image in edits.images}), directory)
        if edits.images or edits.rejected_count or stored_record:
            self.defer_message(self._describe_edits(edits.images, edits.rejected_count, backup), is_warning=True)

        # The file as it is now becomes the baseline, so that each edit is imported once.
        names = sorted((baseline.images.keys() & current.images.keys()) | {image.name for image in edits.images})
        baseline = Labels(current.classes, {name: current.images[name] for name in names})
        renamed = [edits.renamed_classes.get(name, name) for name in record.classes]
        updated_record = record.model_copy(update={"checksum": checksum, "classes": renamed})
        self._commit_actions.append(lambda: updated_record.write(run, baseline))

    def _describe_edits(self, images: list[LabelledImage], rejected_count: int, backup: Location) -> str:
        text = f"{self.run.labels} was edited; a copy is in {backup}."
        if images:
            names = [image.name for image in images]
            text += f" The boxes of {len(names)} edited images are now human labels: {format_names(names)}."
        if rejected_count:
            text += (
                f" {rejected_count} automatic images differ, too many for manual edits, and stay automatic; to use"
                " them, copy the file out of the run, set their `status` to `human` and give it as --labels."
            )
        return text

    def _stage_labels(self, origin: Origin, labels: Labels, directory: Location | None) -> None:
        images, fingerprints = list(labels.images.values()), dict[str, str]()
        if directory is not None:
            if changed_names := find_image_changes(self.run, directory, labels.images).replaced:
                text = "Edits of images that were replaced after `label` are not used"
                self.defer_message(f"{text}: {format_names(sorted(changed_names))}.", is_warning=True)
            headers = read_headers(directory, labels.images)
            images = [image for image in images if image.name not in changed_names]
            sizes = {name: header.size_wh for name, header in headers.items() if isinstance(header, ImageHeader)}
            same_size_names = [image.name for image in images if sizes.get(image.name) == image.size_wh]
            fingerprints = read_fingerprints(directory, same_size_names)
        usable_images = [_clip_boxes(image) for image in images if min(image.size_wh) > 0]
        entry = LabelsEntry(
            source=str(self.run.labels),
            origin=origin,
            source_modified_ns=read_modified_ns(self.run.labels),
            classes=labels.classes,
            images=self.hasher.encode_images(directory or self.run.root, fingerprints, usable_images),
        )
        self.store.stage(entry)


@dataclass
class OutputRecorder:
    """Keeps a run's records consistent with the labels.json that `label` is about to write."""

    transaction: Transaction
    images: PathLike
    directory: Location
    fingerprints: Mapping[str, str]

    def __post_init__(self) -> None:
        self.revision = self.transaction.store.revision

    def prepare_write(self, labels: Labels, step: Step) -> None:
        """Also saves edits made while the command ran. After a crash, the old file is recognised by its checksum."""
        run = self.transaction.run
        self.transaction.stage_output_changes(self.directory)
        self.transaction.commit()
        previous = read_output_record(run)
        checksum = previous.checksum if previous else ""
        self._record = OutputRecord(
            checksum=checksum, step=step.directory.name, classes=labels.classes, revision=self.revision
        )
        self._record.write(run, labels)

    def finish_write(self, labels: Labels) -> None:
        run, hasher = self.transaction.run, self.transaction.hasher
        record_images(run, self.images)
        hashes = hasher.hash_images(self.directory, {name: self.fingerprints[name] for name in labels.images})
        record_image_fingerprints(run, self.fingerprints, hashes)
        self._record.model_copy(update={"checksum": hash_file(run.labels)}).write(run)


def _clip_boxes(image: LabelledImage) -> LabelledImage:
    boxes = image.boxes.clip(image.size_wh)
    return replace(image, boxes=boxes[boxes.area > 0])
