"""The `label` workflow: train on the human labels and the pool, then label the pool."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.detectors.pretrained import fetch_pretrained
from gramsld_ray.detectors.refiner import check_backbone
from gramsld_ray.engine.executor import Executor
from gramsld_ray.evaluation.assessment import QualitySignals, assess_quality
from gramsld_ray.evaluation.audit import Audit, Provenance, score_audits
from gramsld_ray.evaluation.cross_validation import estimate_from_folds
from gramsld_ray.evaluation.results import LabelResult, RoundResult
from gramsld_ray.evaluation.summary import write_summary
from gramsld_ray.evaluation.uncertainty import InstanceCountPrior
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.tasks.diagnostics import PredictWithDiagnostics
from gramsld_ray.method.pseudo_labels import sample_class_balanced
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.pipeline.cotraining import StopEvent, run_cotraining, select_best_round
from gramsld_ray.pipeline.inference_jobs import iter_readable_rows, parse_prediction_row
from gramsld_ray.pipeline.rounds import Round, RoundRunner
from gramsld_ray.pipeline.selection import sample_pool
from gramsld_ray.report.page import ReportData, write_report
from gramsld_ray.report.statistics import LabelStatistics
from gramsld_ray.runs.class_table import ClassTable
from gramsld_ray.runs.directory import Step
from gramsld_ray.runs.image_source import read_recorded_images
from gramsld_ray.runs.lock import check_run_lock
from gramsld_ray.runs.transaction import OutputRecorder
from gramsld_ray.training.dataset import TrainingSet

_GRAM_IMAGES = 8
_MAX_REFERENCE_IMAGES = 300
# An audit stays valid if only these settings change.
_AUDIT_NEUTRAL_SETTINGS = {"folds", "empty_images", "gpus", "cache_gb", "train_workers", "pool_workers"}


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    rounds: list[Round]
    best_round: int
    stop_reason: str
    round_runner: RoundRunner
    unreadable: dict[str, str]
    audits: list[Audit]
    pool: list[Sample]
    """The readable images without human labels."""


def train_model(
    context: RunContext, executor: Executor, labels: Labels, class_table: ClassTable | None = None
) -> TrainingResult:
    settings, reporter = context.settings, executor.reporter
    # Validate the settings and the weights before any long computation.
    training_set = TrainingSet.from_labels(labels, context.samples, settings)
    training_set.build_thresholds(settings)
    context.build_detector_config(len(labels.classes)).build().start(list(training_set.images.values()))
    if settings.refine:
        check_backbone(fetch_pretrained(settings.refiner_backbone, context.run.weights))
    if settings.train_workers:
        executor.check_training(settings.batch_size, context.requirements)
    if audits := score_audits(context.run, labels, class_table):
        reporter.log_info(str(audits[-1]))
    context.reserve_cache([*training_set.examples, *training_set.validation_views])

    pool_embeddings = context.embed_pool(executor)
    training_set = TrainingSet.from_labels(labels, pool_embeddings.samples, settings)
    with reporter.time_stage("clustering"):
        scored_pool, pool_clusters = sample_pool(pool_embeddings, labels, settings.round_pool, settings)
    runner = RoundRunner(context, executor, training_set, scored_pool, trains_final_model=True)
    finished, stop_reason = [], ""
    for event in run_cotraining(runner, pool_clusters):
        if isinstance(event, StopEvent):
            stop_reason = event.reason
        else:
            finished.append(event)
            reporter.log_info(_summarise_round(event).format_summary(len(scored_pool)))
    best = select_best_round(finished) if settings.keep_best else finished[-1]
    model = runner.finalise_model(finished, best)
    pool = [sample for sample in pool_embeddings.samples if sample.name not in labels.images]
    unreadable = pool_embeddings.rows.unreadable
    return TrainingResult(model, finished, best.number, stop_reason, runner, unreadable, audits, pool)


def label_pool(training_result: TrainingResult, labels: Labels, recorder: OutputRecorder | None = None) -> LabelResult:
    """Write the run's results. Without `recorder`, edits to labels.json and changes to images are not tracked."""
    runner, model = training_result.round_runner, training_result.model
    context, run, reporter = runner.context, runner.context.run, runner.executor.reporter
    step = _predict_pool(context, training_result)
    with reporter.time_stage("cross-validation", include_nested=True):
        held_out = runner.predict_held_out() if training_result.pool else []
        estimate = estimate_from_folds(held_out, model.thresholds) if held_out else None
    unreadable = dict(training_result.unreadable)
    human = [image for name, image in sorted(labels.images.items()) if name not in unreadable]
    with reporter.time_stage("writing"):
        check_run_lock(run.root)
        if recorder:
            recorder.prepare_write(Labels(labels.classes, {image.name: image for image in human}), step)
        model.save(run.model)
        run.settings.write(context.settings.to_yaml().encode())
        statistics = write_labels(run.labels, labels.classes, human, step, unreadable)
        if recorder:
            recorder.finish_write(labels)
    if unreadable != training_result.unreadable:
        context.report_unreadable(unreadable, reporter)

    setup = compute_digest(context.settings.model_dump(exclude=_AUDIT_NEUTRAL_SETTINGS), context.samples)
    human_box_counts = Counter(class_id for image in human for class_id in image.boxes.objects.class_id.tolist())
    revision = recorder.revision if recorder else 0
    signals = QualitySignals(
        provenance=Provenance(model.key[:8], len(human), setup, step.directory.name, revision),
        automatic=statistics.statuses.total(),
        labelled_boxes={name: human_box_counts[class_id] for class_id, name in enumerate(labels.classes)},
        automatic_boxes={name: statistics.boxes[class_id] for class_id, name in enumerate(labels.classes)},
        agreement=training_result.rounds[training_result.best_round].agreement,
        outlier_image_count=statistics.outlier_image_count,
        cross_validated=estimate,
        audits=training_result.audits,
    )
    result = LabelResult(
        run=str(run.root),
        human=len(human),
        confident=statistics.statuses["confident"],
        doubtful=statistics.statuses["doubtful"],
        unreadable=len(unreadable),
        boxes=signals.automatic_boxes,
        input_size=context.input_size,
        rounds=[_summarise_round(finished) for finished in training_result.rounds],
        best_round=training_result.best_round,
        stop_reason=training_result.stop_reason,
        seconds=dict(reporter.seconds),
        provenance=signals.provenance,
        verdict=assess_quality(signals),
        cross_validated=estimate,
        audits=training_result.audits,
        images=read_recorded_images(run) or str(context.images),
    )
    write_summary(run, result)
    grams = [row["gram"] for row in step.take(_select_gram_rows(training_result.pool), "gram") if row["gram"]]
    report_data = ReportData(result, signals.labelled_boxes, human, statistics, grams, unreadable)
    write_report(run.root / "report.html", context.images, report_data)
    return result


def write_labels(
    out: Location, classes: list[str], human: list[LabelledImage], step: Step, unreadable: dict[str, str]
) -> LabelStatistics:
    """Stream `human` and the predictions of `step` to `out`. The step's errors are added to `unreadable`."""
    statistics = LabelStatistics()

    def iter_automatic_images() -> Iterator[LabelledImage]:
        for row in iter_readable_rows(step, unreadable):
            image = parse_prediction_row(row)
            statistics.add(image, row["doubt"], Detections.of(**row["strangest"]))
            yield image

    write_coco(out, classes, heapq.merge(human, iter_automatic_images(), key=lambda image: image.name))
    return statistics


def _predict_pool(context: RunContext, training_result: TrainingResult) -> Step:
    """The model's key covers the training labels, and therefore all inputs of the task."""
    pool, training_set = training_result.pool, training_result.round_runner.training_set
    model, embedding_key = training_result.model, context.embedding_store and context.embedding_store.key
    columns = list(PredictWithDiagnostics.columns)
    step = context.get_inference_step("predictions", pool, model.key, embedding_key, columns)
    if not pool:
        return step
    samples, objects = list(training_set.images), [boxes.objects for boxes in training_set.images.values()]
    counts, rng = np.array([len(boxes) for boxes in objects]), np.random.default_rng(context.settings.seed)
    box_rows, class_ids = np.repeat(np.arange(len(samples)), counts), Detections.concat(objects).class_id
    reference_rows = sample_class_balanced(box_rows, class_ids, counts > 0, _MAX_REFERENCE_IMAGES, rng)
    task = PredictWithDiagnostics(
        context.store,
        model,
        embedding_store=context.embedding_store,
        labelled={samples[row]: objects[row] for row in reference_rows},
        count_prior=InstanceCountPrior.from_labels(objects, len(training_set.classes)),
        gram_samples=[pool[row] for row in _select_gram_rows(pool)] if context.settings.branches == 2 else [],
    )
    context.run_inference(training_result.round_runner.executor, "final labels", "Drawing boxes", step, task, pool)
    return step


def _select_gram_rows(pool: list[Sample]) -> NDArray[np.intp]:
    return np.arange(len(pool))[:: len(pool) // _GRAM_IMAGES + 1]


def _summarise_round(finished: Round) -> RoundResult:
    boxes, error_count = len(finished.agreed.rows), int(finished.error_counts.sum())
    return RoundResult(
        finished.number, finished.pseudo_labelled_count, finished.scored_count, boxes, finished.agreement, error_count
    )
