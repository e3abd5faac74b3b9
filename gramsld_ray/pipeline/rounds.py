"""A round's training and scoring, the final refiner, and the cross-validation predictions."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.samples import Sample
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.engine.executor import Executor
from gramsld_ray.errors import DivergenceError
from gramsld_ray.evaluation.comparison import count_errors
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.tasks.cross_validation import PredictHeldOut
from gramsld_ray.inference.tasks.detection import ScoreAgreement
from gramsld_ray.method.pseudo_labels import sample_class_balanced
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.pipeline.training_jobs import TrainingJobFactory
from gramsld_ray.runs.directory import Step
from gramsld_ray.training.dataset import TrainingSet
from gramsld_ray.training.loop import TrainingJob
from gramsld_ray.training.tasks.detector import TrainingExample

_REFINER_IMAGES = 400
_MAX_HELD_OUT = 300
# No pseudo-labels are selected after the last round, so a sample suffices to measure the agreement.
_LAST_ROUND_IMAGES = 200


class AgreedBoxes(NamedTuple):
    """One entry per box on which both branches agree. `rows` are pool indices."""

    rows: NDArray[np.intp]
    class_ids: NDArray[np.int64]
    confidences: NDArray[np.float64]


@dataclass(frozen=True)
class Round:
    number: int
    """Round 0 trains on human labels only."""
    model: Model
    pseudo_labelled_count: int
    """Pool images in the training sets."""
    scored_count: int
    """Pool images that `agreement_step` holds: all, or in the last round a sample."""
    agreement_step: Step
    scores: NDArray[np.int64]
    agreed: AgreedBoxes
    disputed_count: int
    error_counts: NDArray[np.int64]
    """Per labelled image that has validation views."""

    @property
    def agreement(self) -> float:
        """The agreed fraction of the boxes that either branch keeps."""
        return len(self.agreed.rows) / max(len(self.agreed.rows) + self.disputed_count, 1)


@dataclass
class RoundRunner:
    context: RunContext
    executor: Executor
    training_set: TrainingSet
    pool: list[Sample]
    """The images that the rounds score and pseudo-label."""
    trains_final_model: bool = False
    """Whether `finalise_model` and `predict_held_out` will follow; their jobs then run concurrently with round 1."""

    def train_model(self, finished: list[Round], source_rounds: NDArray[np.intp]) -> Model:
        """Train the next round. `source_rounds` (pool size,) is the round of each image's pseudo-labels, or -1."""
        factory, previous = self._job_factory, finished[-1].model.weights if finished else None
        job = factory.create_detector_job(len(finished), self._sample_pseudo_labels(finished, source_rounds), previous)
        return replace(factory.train_detector(job, *self._create_concurrent_jobs(finished)), refiner=self._refiner)

    def score_pool(self, number: int, model: Model, pseudo_labelled_count: int) -> Round:
        """Run both branches of `model` on the pool and the validation views."""
        stride = math.ceil(len(self.pool) / _LAST_ROUND_IMAGES) if number == self.context.settings.max_rounds else 1
        rows = np.arange(len(self.pool))[:: max(stride, 1)]
        samples = [*(self.pool[row] for row in rows), *self.training_set.validation_views]
        agreement_step = self.context.get_inference_step("verdicts", samples, model.key)
        title = f"Round {number}: scoring the pool"
        task = ScoreAgreement(self.context.store, model)
        self.context.run_inference(self.executor, "scoring", title, agreement_step, task, samples)

        table = agreement_step.read_columns("score", "disputed", "agreed").slice(0, len(rows))
        class_ids, confidences = (pc.struct_field(table["agreed"], name) for name in ("class_id", "score"))
        flat = (pc.list_flatten(column).to_numpy() for column in (class_ids, confidences))
        scores = np.zeros(len(self.pool), dtype=np.int64)
        scores[rows] = table["score"].fill_null(0).to_numpy()
        return Round(
            number,
            model,
            pseudo_labelled_count=pseudo_labelled_count,
            scored_count=len(rows),
            agreement_step=agreement_step,
            scores=scores,
            agreed=AgreedBoxes(rows[pc.list_parent_indices(class_ids).to_numpy()], *flat),
            disputed_count=pc.sum(table["disputed"], min_count=0).as_py(),
            error_counts=self._count_validation_errors(agreement_step, len(rows)),
        )

    def finalise_model(self, finished: list[Round], best_round: Round) -> Model:
        """Return the model of `best_round` with a further-trained refiner, which after round 0 uses pseudo-labels."""
        job = self._create_final_refiner_job(finished[0] if best_round.number else None)
        return replace(best_round.model, refiner=self._train_refiner(job))

    def predict_held_out(self) -> list[tuple[Detections, Detections]]:
        """Return (predictions, ground truth) per labelled image, from a fold's detector that did not train on it."""
        context, ground_truth = self.context, self.training_set.images
        job = self._job_factory.create_folds_job(self._folds)
        if not job:
            return []
        try:
            weights = self._job_factory.run_job(job)
        except DivergenceError as error:
            self.executor.reporter.log_warning(str(error))
            return []
        samples = [sample for sample in ground_truth if any(sample.name in names for names in self._folds)]
        samples = samples[:: math.ceil(len(samples) / _MAX_HELD_OUT)]
        step = context.get_inference_step("held-out", samples, weights.parent.name)
        task = PredictHeldOut(context.store, self._job_factory.detector_config, weights, self._folds)
        context.run_inference(self.executor, "held-out", "Cross-validating: scoring", step, task, samples)
        rows = zip(samples, step.iter_rows("boxes"), strict=True)
        return [(Detections.of(**row["boxes"]), ground_truth[sample]) for sample, row in rows if row["boxes"]]

    @cached_property
    def _job_factory(self) -> TrainingJobFactory:
        return TrainingJobFactory(self.context, self.executor, self.training_set)

    @cached_property
    def _folds(self) -> list[set[str]]:
        settings = self.context.settings
        return self.training_set.split_folds(settings.folds, settings.seed) if settings.folds > 1 and self.pool else []

    def _create_concurrent_jobs(self, finished: list[Round]) -> list[TrainingJob | None]:
        if not finished:
            return [self._job_factory.create_refiner_job(None, {})]
        if len(finished) == 1 and self.trains_final_model:
            return [self._create_final_refiner_job(finished[0]), self._job_factory.create_folds_job(self._folds)]
        return []

    @cached_property
    def _refiner(self) -> PretrainedWeights | None:
        """Trained once on human labels only, so that pseudo-label errors cannot affect it."""
        return self._train_refiner(self._job_factory.create_refiner_job(None, {}))

    def _train_refiner(self, job: TrainingJob | None) -> PretrainedWeights | None:
        return replace(self._job_factory.refiner_backbone, file=self._job_factory.run_job(job)) if job else None

    def _create_final_refiner_job(self, teacher: Round | None) -> TrainingJob | None:
        pseudo_labelled = {}
        if teacher and self._refiner:
            rng = np.random.default_rng(self.context.settings.seed)
            rows = sample_class_balanced(*teacher.agreed[:2], teacher.scores > 0, _REFINER_IMAGES, rng)
            pairs = zip(rows, teacher.agreement_step.take(rows, "for_first"), strict=True)
            pseudo_labelled = {self.pool[row]: Detections.of(**result["for_first"]) for row, result in pairs}
        return self._job_factory.create_refiner_job(self._refiner, pseudo_labelled)

    def _sample_pseudo_labels(self, finished: list[Round], source_rounds: NDArray[np.intp]) -> list[TrainingExample]:
        """Sample at most `round_images` examples, so that a round's cost does not grow with the pool."""
        if not finished:
            return []
        settings = self.context.settings
        rng = np.random.default_rng([settings.seed, len(finished)])
        rows = sample_class_balanced(*finished[-1].agreed[:2], source_rounds >= 0, settings.round_images, rng)
        examples = []
        for source in finished:
            source_rows = rows[source_rounds[rows] == source.number]
            results = source.agreement_step.take(source_rows, "error", "for_first", "for_second")
            examples += [
                TrainingExample(self.pool[row], (Detections.of(**r["for_first"]), Detections.of(**r["for_second"])))
                for row, r in zip(source_rows, results, strict=True)
                if not r["error"]
            ]
        return examples

    def _count_validation_errors(self, agreement_step: Step, first_row: int) -> NDArray[np.int64]:
        views = self.training_set.validation_views
        rows = agreement_step.take(first_row + np.arange(len(views)), "best_guess")
        counts = dict.fromkeys((sample.name for sample in views), 0)
        for (sample, ground_truth), row in zip(views.items(), rows, strict=True):
            counts[sample.name] += count_errors(Detections.of(**row["best_guess"] or {}), ground_truth)
        return np.array(list(counts.values()), dtype=np.int64)
