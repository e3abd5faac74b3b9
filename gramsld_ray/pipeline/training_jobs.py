"""The training jobs of a run: their tasks, schedules and step keys."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.pretrained import PretrainedWeights, fetch_pretrained
from gramsld_ray.engine.executor import Executor
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.tasks.embedding import ComputeEmbeddings
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.training.dataset import TrainingSet, sample_refiner_boxes
from gramsld_ray.training.loop import Schedule, TrainingJob, TrainingTask
from gramsld_ray.training.tasks.cross_validation import CrossValidationTrainingTask
from gramsld_ray.training.tasks.detector import DetectorTrainingTask, TrainingExample
from gramsld_ray.training.tasks.refiner import RefinerTrainingTask

_REFINER_BATCH_SIZE, _REFINER_RATE = 16, 4e-3
# For a given cost, many small steps at a low rate work best. Steps and rate are fractions of round 0's.
_FOLD_BATCH_SIZE, _FOLD_STEP_FRACTION, _FOLD_RATE_FRACTION = 2, 0.6, 0.6


@dataclass
class TrainingJobFactory:
    context: RunContext
    executor: Executor
    training_set: TrainingSet

    @property
    def detector_config(self) -> DetectorConfig:
        return self.context.build_detector_config(len(self.training_set.classes))

    def run_job(self, job: TrainingJob, *concurrent_jobs: TrainingJob | None) -> Location:
        """Return the weights of `job`. The `concurrent_jobs` that are not None may be trained at the same time."""
        requirements = self.context.requirements
        workers = requirements.train_workers and min(requirements.train_workers, job.schedule.batch_size)
        with self.executor.reporter.time_stage("training"):
            jobs = [job, *filter(None, concurrent_jobs)]
            self.executor.run_training(jobs, replace(requirements, train_workers=workers))
        return job.weights

    def train_detector(self, job: TrainingJob, *concurrent_jobs: TrainingJob | None) -> Model:
        """Run the detector's `job`, and return its model without a refiner."""
        thresholds = self.training_set.build_thresholds(self.context.settings)
        return Model(self.training_set.classes, self.detector_config, self.run_job(job, *concurrent_jobs), thresholds)

    def create_detector_job(
        self, number: int, pseudo_labelled: list[TrainingExample], previous: Location | None
    ) -> TrainingJob:
        settings, store, config = self.context.settings, self.context.store, self.detector_config
        start_from = previous if settings.warm_start else None
        options = settings.get_values("alpha", "normalise_gram", "flip")
        task = DetectorTrainingTask(store, config, start_from, self._human_examples, pseudo_labelled, **options)
        steps = self.training_set.scale_step_count(settings.round_steps if start_from else settings.steps)
        schedule = Schedule(steps, settings.batch_size, settings.learning_rate, settings.seed + number)
        examples = _compute_example_digests([*self._human_examples, *pseudo_labelled])
        inputs = (config.key, store.key, start_from and start_from.parent.name, options, examples)
        return self._create_job("training", f"Round {number}: training", task, schedule, inputs)

    @cached_property
    def refiner_backbone(self) -> PretrainedWeights:
        return fetch_pretrained(self.context.settings.refiner_backbone, self.context.run.weights)

    def create_refiner_job(
        self, first: PretrainedWeights | None, pseudo_labelled: dict[Sample, Detections]
    ) -> TrainingJob | None:
        """Continue from the `first` refiner or, if it is None, start from the backbone. None unless `refine`."""
        settings, training_set, is_continued = self.context.settings, self.training_set, first is not None
        if not settings.refine:
            return None
        start, seed = first or self.refiner_backbone, settings.seed + is_continued
        parts = [sample_refiner_boxes(images, seed) for images in (training_set.images, pseudo_labelled)]
        human, automatic = ({sample.name: boxes for sample, boxes in part.items()} for part in parts)
        context, class_count = self.context, len(training_set.classes)
        task = RefinerTrainingTask(
            context.store, start, class_count, is_continued, human, automatic, settings.flip, context.config
        )
        steps = training_set.scale_step_count(math.ceil(settings.refiner_steps / 2))
        schedule = Schedule(steps, _REFINER_BATCH_SIZE, _REFINER_RATE, seed)
        examples = [compute_digest(sample, boxes.to_lists()) for part in parts for sample, boxes in part.items()]
        inputs = start.key, start.file.parent.name, task.class_count, self.context.input_size, settings.flip, examples
        return self._create_job("refiner", "Training the refiner", task, schedule, inputs)

    def create_folds_job(self, held_out: list[set[str]]) -> TrainingJob | None:
        """Train one detector per set of names in `held_out`, without those images and on a short schedule."""
        if not held_out:
            return None
        context, settings = self.context, self.context.settings
        # The schedule is too short to benefit from flipped and rotated samples.
        examples = [example for example in self._human_examples if not example.sample.is_flipped]
        train_indices = [[row for row, e in enumerate(examples) if e.sample.name not in names] for names in held_out]
        task = DetectorTrainingTask(context.store, self.detector_config, None, examples, [], 0.0, False, settings.flip)
        steps = self.training_set.scale_step_count(math.ceil(_FOLD_STEP_FRACTION * settings.steps))
        schedule = Schedule(steps, _FOLD_BATCH_SIZE, _FOLD_RATE_FRACTION * settings.learning_rate, settings.seed)
        digests = _compute_example_digests(examples)
        inputs = self.detector_config.key, context.store.key, settings.flip, digests, train_indices
        folds_task = CrossValidationTrainingTask(task, train_indices)
        return self._create_job("folds", "Cross-validating", folds_task, schedule, inputs)

    def _create_job(self, kind: str, title: str, task: TrainingTask, schedule: Schedule, inputs: object) -> TrainingJob:
        step = self.context.get_step(kind, inputs, vars(schedule), self.context.settings.train_workers)
        return TrainingJob(title, step, task, schedule)

    @cached_property
    def _human_examples(self) -> list[TrainingExample]:
        # `embed_pool` has encoded the unaugmented images, unless the detector is end-to-end.
        is_encoded = self.context.store.backbone is not None
        samples = [*self.training_set.examples, *self.training_set.validation_views]
        views = [sample for sample in samples if sample.augmentation or not is_encoded]
        step = self.context.get_inference_step("views", views, self.context.store.key)
        if views:
            task = ComputeEmbeddings(self.context.store)
            self.context.run_inference(self.executor, "views", "Encoding labelled images", step, task, views)
        return [TrainingExample(sample, (boxes, boxes)) for sample, boxes in self.training_set.examples.items()]


def _compute_example_digests(examples: list[TrainingExample]) -> list[str]:
    return [compute_digest(example.sample, [boxes.to_lists() for boxes in example.targets]) for example in examples]
