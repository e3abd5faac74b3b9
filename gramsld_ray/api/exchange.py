"""Import and export of labels. Only the export of a model loads torch, and nothing starts Ray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gramsld_ray.api.inputs import Overrides, Sources, parse_locations
from gramsld_ray.config.families import FAMILIES
from gramsld_ray.config.settings import load_settings
from gramsld_ray.data.listing import locate_images
from gramsld_ray.data.output import has_files, remove_output_on_failure
from gramsld_ray.data.storage import Location, PathLike, resolve_output_location
from gramsld_ray.datasets.export import FORMATS, DatasetResult, write_dataset
from gramsld_ray.datasets.formats.coco_stream import open_coco_stream
from gramsld_ray.datasets.labels import read_labels
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.results import RescoreResult
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.image_changes import find_image_changes
from gramsld_ray.runs.image_source import resolve_images_directory


@dataclass(frozen=True)
class Written:
    out: str
    images: int
    boxes: int
    """Both counts are 0 for a model."""


def convert(
    labels: Sources,
    images: PathLike,
    to: str,
    out: PathLike,
    *,
    labels_only: bool = False,
    config: PathLike | None = None,
    settings: Overrides = None,
    quiet: bool = False,
) -> Written:
    """Read `labels` exactly as `label` would, and write them as coco (a file), yolo, voc, cvat or label-studio."""
    options, reporter = load_settings("default", config, settings), Reporter(quiet)
    target = _check_output_path(out, to, FORMATS)
    with reporter.report_stage("Reading labels"):
        directory, files = locate_images(Location.parse(images), None, options.frames_per_second)
        dataset = read_labels(parse_locations(labels), directory, files, options.empty_images, assumed_empty_status="")
    reporter.log_warnings(dataset.warnings)
    items, source = list(dataset.images.values()), None if labels_only else directory
    return _write_output(target, lambda output: write_dataset(output, to, dataset.classes, items, source), reporter)


def export(
    run: PathLike,
    to: str,
    out: PathLike,
    *,
    confident: bool = False,
    images: PathLike | None = None,
    labels_only: bool = False,
    quiet: bool = False,
) -> Written:
    """Write RUN's labels in a format of `convert`'s, or its detector as onnx.

    `confident` leaves out the doubtful images. `images` is needed only if they have moved since the run.
    """
    target, run_directory = _check_output_path(out, to, (*FORMATS, "onnx")), RunDirectory.check(run)
    if run_directory.is_reserved_path(target):
        raise GramsldError(f"The run writes to {target}; choose another name.")
    if not (run_directory.model / "model.json" if to == "onnx" else run_directory.labels).is_file():
        raise GramsldError(f"There is nothing to export in {run_directory.root}; run `gramsld label` first.")
    reporter = Reporter(quiet)
    with reporter.report_stage("Exporting"):
        if to == "onnx":
            return _export_model(run_directory, target)
        labels_only = labels_only or to == "coco"
        try:
            directory = resolve_images_directory(run_directory, images)
        except GramsldError:
            if images is not None or not labels_only:
                raise
            directory = None
        with open_coco_stream(run_directory.labels) as stream:
            included = (image for image in stream.images if not confident or image.status in ("human", "confident"))
            listed = {image.name: image for image in included}
            if not listed:
                raise GramsldError(f"{run_directory.labels} holds no {'confident ' if confident else ''}images.")
            if directory is not None:
                changes = find_image_changes(run_directory, directory, listed)
                for name in changes.replaced if labels_only else changes.excluded:
                    del listed[name]
                if not listed:
                    raise GramsldError(" ".join([f"No image in {directory} can be exported.", *changes.warnings]))
                reporter.log_warnings(changes.warnings)
            read_boxes = partial(stream.iter_images, lambda image: image.name in listed)
            items, source = list(listed.values()), None if labels_only else directory
            write = partial(write_dataset, to=to, classes=stream.classes, listed=items, images=source)
            return _write_output(target, partial(write, read_boxes=read_boxes), reporter)


def _export_model(run: RunDirectory, target: Location) -> Written:
    from gramsld_ray.inference.model import Model
    from gramsld_ray.inference.onnx.export import export_onnx

    model = Model.read(run.model)
    if (name := model.detector_config.family) not in FAMILIES or FAMILIES[name].reads_pixels:
        raise GramsldError(f"A {name} model cannot be exported to ONNX; run it with `predict` or `load`.")
    export_onnx(model, target)
    return Written(str(target), 0, 0)


def rescore(
    found: PathLike,
    labels: Sources,
    out: PathLike,
    ids: PathLike | None = None,
    *,
    preset: str = "cooccurrence",
    config: PathLike | None = None,
    settings: Overrides = None,
    quiet: bool = False,
) -> RescoreResult:
    """Copy any detector's COCO predictions without the boxes that fail ρ and ρ_co, by the prior of `labels`.

    `found` is a dataset file, or a results list with the ids of the dataset file `ids`. Classes match by name.
    """
    options, target = load_settings(preset, config, settings), _check_output_path(out, "coco", FORMATS)
    from gramsld_ray.pipeline.rescoring import rescore_file

    dataset, reporter = None if ids is None else Location.parse(ids), Reporter(quiet)
    with reporter.report_stage("Rescoring"):
        return rescore_file(Location.parse(found), dataset, parse_locations(labels), target, options, reporter)


def _check_output_path(out: PathLike, to: str, formats: Sequence[str]) -> Location:
    """Validate the format `to` and return the location `out`. An earlier export is refused: it may have edits."""
    if to not in formats:
        raise GramsldError(f"The format must be one of {', '.join(formats)}, not {to!r}.")
    target = resolve_output_location(out)
    if to in ("coco", "onnx") and target.is_directory():
        raise GramsldError(f"The output {target} is a directory, but {to} is one file; give that file's name.")
    if has_files(target):
        raise GramsldError(f"The output {target} already exists; delete it or choose another name.")
    return target


def _write_output(target: Location, write: Callable[[Location], DatasetResult], reporter: Reporter) -> Written:
    """Call `write` on `target`, log its warnings, and remove its output if it fails."""
    with reporter.report_stage("Writing the dataset"), remove_output_on_failure(target) as output:
        result = write(output)
    reporter.log_warnings(result.warnings)
    return Written(str(target), result.image_count, result.box_count)
