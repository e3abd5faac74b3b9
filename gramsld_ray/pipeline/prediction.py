"""A stored model on new images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.listing import ImageFile
from gramsld_ray.data.messages import format_names
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.source_digest import compute_source_digest
from gramsld_ray.data.storage import Location
from gramsld_ray.data.visualisation import DrawingWriter
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.engine.executor import Executor, InferenceJob, Requirements
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.results import PredictResult
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.tasks.detection import Predict
from gramsld_ray.inference.tasks.visualisation import PredictAndDraw
from gramsld_ray.pipeline.inference_jobs import iter_readable_rows, parse_prediction_row, run_inference_job
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import Step
from gramsld_ray.runs.lock import acquire_run_lock


def predict_directory(
    model: Model,
    images: Location,
    files: Sequence[ImageFile],
    out: Location,
    min_score: float | None,
    drawings: DrawingWriter | None,
    create_executor: Callable[[Location], AbstractContextManager[Executor]],
    reporter: Reporter,
) -> PredictResult:
    """Write the predictions to `out`. Parts are stored in a sibling directory, so an interrupted call resumes."""
    # Import a custom detector now, so that its errors are raised before Ray starts.
    _ = model.detector_config.detector_class
    if drawings:
        drawings.create()
    scratch, config, samples = out.parent / f".{out.name}.parts", model.detector_config, [Sample(*f) for f in files]
    backbone = config.backbone if config.frozen_backbone else None
    store = FeatureStore(images, backbone, config.input_size, scratch / "cache", config.config.encoder)
    task = Predict(store, model, min_score)
    key = compute_digest(compute_source_digest(), samples, model.key, min_score, drawings and str(drawings.directory))
    step = Step(scratch / f"steps/predictions-{key}")
    job = InferenceJob("Finding objects", step, PredictAndDraw(task, drawings) if drawings else task, samples)
    requirements = Requirements([images / files[0].name, config.backbone.file])
    with acquire_run_lock(scratch, reporter), create_executor(scratch) as executor:
        run_inference_job(executor, "prediction", job, images, requirements)
    unreadable: dict[str, str] = {}
    box_counts = []

    def iter_images() -> Iterator[LabelledImage]:
        for image in map(parse_prediction_row, iter_readable_rows(step, unreadable)):
            box_counts.append(len(image.boxes))
            yield image
        if not box_counts:
            scratch.delete()
            raise GramsldError(f"No image in {images} can be read: {_format_causes(unreadable)}.")

    write_coco(out, model.classes, iter_images(), predicted=True)
    scratch.delete()
    if unreadable:
        reporter.log_warning(f"Skipped {len(unreadable)} unreadable: {_format_causes(unreadable)}.")
    return PredictResult(str(out), len(box_counts), sum(box_counts), unreadable)


def _format_causes(unreadable: dict[str, str]) -> str:
    return format_names([f"{name} ({cause})" for name, cause in unreadable.items()], limit=20)
