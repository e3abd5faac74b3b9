"""The `select` and `label` commands."""

from collections.abc import Sequence

from gramsld_ray.api.inputs import Overrides, Sources, open_run, require_boxes
from gramsld_ray.config.settings import load_settings
from gramsld_ray.data.listing import ImageFile
from gramsld_ray.data.storage import PathLike
from gramsld_ray.datasets.labels import Labels
from gramsld_ray.engine.ray_executor import RayExecutor
from gramsld_ray.evaluation.results import LabelResult
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.pipeline.selection import export_annotation_batch, parse_budget, select_images
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.transaction import OutputRecorder


def select(
    images: PathLike,
    run: PathLike,
    budget: str | int = "5%",
    classes: Sequence[str] = (),
    labels: Sources = (),
    *,
    preset: str = "default",
    config: PathLike | None = None,
    settings: Overrides = None,
    address: str | None = None,
    quiet: bool = False,
) -> list[str]:
    """Choose `budget` images without human labels, list them in RUN/to_label.txt, and write RUN/package.

    `labels` are added to those that the run holds.
    """
    run_settings, reporter = load_settings(preset, config, settings), Reporter(quiet)

    def validate_budget(human_labels: Labels, files: list[ImageFile]) -> None:
        parse_budget(budget, len(files), len(files) - len(human_labels.images))

    with open_run(images, run, labels, run_settings, reporter, validate_budget) as opened:
        with RayExecutor(opened.run.root, reporter, address) as executor:
            context = RunContext.create(opened.run, opened.directory, opened.files, run_settings, opened.labels)
            names = select_images(context, executor, budget, opened.labels)
        if class_names := list(dict.fromkeys([*opened.labels.classes, *classes])):
            opened.run.classes.write("".join(f"{name}\n" for name in class_names).encode())
        class_table, prefill = opened.transaction.store.state.classes, bool(opened.labels.images)
        package = export_annotation_batch(opened.run, opened.directory, names, class_names, prefill, class_table)
    reporter.log_warnings(package.warnings)
    return package.names


def label(
    images: PathLike,
    run: PathLike,
    labels: Sources = (),
    *,
    preset: str = "default",
    config: PathLike | None = None,
    settings: Overrides = None,
    address: str | None = None,
    quiet: bool = False,
) -> LabelResult:
    """Add `labels` to those that the run holds, label every other image, and train a detector."""
    run_settings, reporter = load_settings(preset, config, settings), Reporter(quiet)
    with open_run(images, run, labels, run_settings, reporter, require_boxes) as opened:
        from gramsld_ray.pipeline.labelling import label_pool, train_model

        context = RunContext.create(opened.run, opened.directory, opened.files, run_settings, opened.labels)
        recorder = OutputRecorder(opened.transaction, images, opened.directory, dict(opened.files))
        with RayExecutor(opened.run.root, reporter, address) as executor:
            training_result = train_model(context, executor, opened.labels, opened.transaction.store.state.classes)
            return label_pool(training_result, opened.labels, recorder)
