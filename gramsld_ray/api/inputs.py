"""Opening and validation of a command's images, run directory and labels."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.listing import ImageFile, locate_images
from gramsld_ray.data.messages import format_names
from gramsld_ray.data.storage import Location, PathLike
from gramsld_ray.datasets.labels import Labels
from gramsld_ray.errors import GramsldError
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.image_source import read_recorded_images, record_images
from gramsld_ray.runs.importing import import_sources
from gramsld_ray.runs.lock import acquire_run_lock
from gramsld_ray.runs.sources import read_sources
from gramsld_ray.runs.transaction import Transaction

Sources = PathLike | Sequence[PathLike]
Overrides = Mapping[str, Any] | None
Validator = Callable[[Labels, list[ImageFile]], object]


def parse_locations(sources: Sources) -> list[Location]:
    return [Location.parse(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]


@dataclass(frozen=True)
class OpenRun:
    """A locked run with its pool and human labels."""

    run: RunDirectory
    directory: Location
    files: list[ImageFile]
    labels: Labels
    transaction: Transaction


@contextmanager
def open_run(
    images: PathLike, run: PathLike, labels: Sources, settings: Settings, reporter: Reporter, validate: Validator
) -> Iterator[OpenRun]:
    """Lock `run` and add `labels` to its store. If the lock or `validate` raises, the run is unchanged."""
    with reporter.report_stage("Listing images"):
        run_directory = RunDirectory.check(run)
        directory, files = locate_images(Location.parse(images), run_directory.root, settings.frames_per_second)
    with ExitStack() as stack:
        # A new run is created only after validation; an existing one is locked before it is read.
        if is_existing := (run_directory.root / "run.json").is_file():
            stack.enter_context(acquire_run_lock(run_directory.root, reporter))
        with reporter.report_stage("Reading labels"):
            transaction, locations = Transaction(run_directory, reporter), parse_locations(labels)
            sources = read_sources(locations, run_directory, transaction.store, directory, files, settings.empty_images)
            transaction.stage_output_changes(directory)
            human_labels = import_sources(transaction, sources, directory, dict(files))
        validate(human_labels, files)
        if not is_existing:
            run_directory.create()
            stack.enter_context(acquire_run_lock(run_directory.root, reporter))
        transaction.commit()
        if read_recorded_images(run_directory) is None or not run_directory.labels.is_file():
            record_images(run_directory, images)
        reporter.log_warnings(human_labels.warnings)
        yield OpenRun(run_directory, directory, files, human_labels, transaction)


def require_boxes(labels: Labels, files: list[ImageFile]) -> None:
    if not any(len(image.boxes.objects) for image in labels.images.values()):
        examples = format_names([file.name for file in files], 3)
        problem = f"There are no boxes to learn from for the images {examples}; give a label file with --labels."
        raise GramsldError(" ".join([problem, *labels.warnings]))
