"""Selection of a later batch of key images by the uncertainty of a briefly trained detector."""

import math
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.samples import Sample
from gramsld_ray.engine.executor import Executor
from gramsld_ray.inference.tasks.uncertainty import ScoreUncertainty
from gramsld_ray.method.chunking import sample_rows
from gramsld_ray.method.informativeness import select_by_informativeness
from gramsld_ray.method.key_samples import allocate_quotas
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.pipeline.training_jobs import TrainingJobFactory
from gramsld_ray.runs.step_rows import ReadableRows
from gramsld_ray.training.dataset import TrainingSet

_FRACTION = 0.5
"""Of the `steps` and `views` of a full training job."""
_MAX_LABELLED = 300
_MIN_CANDIDATES, _CANDIDATES_PER_CHOICE = 4500, 4


def select_next_batch(
    context: RunContext, executor: Executor, labels: Labels, samples: list[Sample], count: int
) -> list[str] | None:
    """Return `count` names among the readable `samples`, or None if fewer unlabelled images have detections."""
    settings, rng = context.settings, np.random.default_rng(context.settings.seed)
    # These views are a prefix of those that `label` uses, so their cached features are reused.
    schedule = {name: math.ceil(_FRACTION * value) for name, value in settings.get_values("steps", "views").items()}
    overrides = {**schedule, "keep_best": False, "alpha": 0.0, "branches": 2}
    context = replace(context, settings=settings.model_copy(update=overrides))
    factory = TrainingJobFactory(context, executor, TrainingSet.from_labels(labels, samples, context.settings))
    context.reserve_cache(list(factory.training_set.examples))
    model = factory.train_detector(factory.create_detector_job(0, [], None))

    def sample_images(is_labelled: bool, max_count: int) -> list[Sample]:
        matches = [sample for sample in samples if (sample.name in labels.images) == is_labelled]
        return [matches[row] for row in np.sort(rng.permutation(len(matches))[:max_count])]

    candidate_count = max(_MIN_CANDIDATES, _CANDIDATES_PER_CHOICE * count)
    scored = sample_images(True, _MAX_LABELLED) + sample_images(False, candidate_count)
    step = context.get_inference_step("scouting", scored, model.weights.parent.name)
    task = ScoreUncertainty(context.store, model)
    context.run_inference(executor, "selection", "Scoring uncertainty", step, task, scored)
    scores = ReadableRows.from_step(step)
    names = [sample.name for sample in scored if sample.name not in scores.unreadable]
    rows = select_most_informative(scores, np.array([name in labels.images for name in names]), count, settings.seed)
    return None if rows is None else sorted(names[row] for row in rows)


def select_most_informative(
    scores: ReadableRows, is_labelled: NDArray[np.bool_], count: int, seed: int
) -> NDArray[np.intp] | None:
    """Return `count` rows of a `ScoreUncertainty` step, or None if fewer unlabelled images have detections.

    Candidates are compared in chunks, each with a sample of the labelled and already selected images.
    """
    unlabelled_rows, is_selected = np.flatnonzero(~is_labelled), is_labelled.copy()
    if len(unlabelled_rows) < count:
        return None
    chunks, nonempty_count = np.array_split(unlabelled_rows, -(-len(unlabelled_rows) // _MIN_CANDIDATES)), 0
    for chunk, quota in zip(chunks, allocate_quotas(list(map(len, chunks)), count), strict=True):
        rows = np.union1d(sample_rows(np.flatnonzero(is_selected), _MAX_LABELLED, seed), chunk)
        table = scores.take(rows, "doubts", "descriptors")
        images = pc.list_parent_indices(table["doubts"]).to_numpy()
        nonempty_count += int(np.sum(~is_selected[rows[np.unique(images)]]))
        weights, values = (pc.list_flatten(table[column]).to_numpy() for column in ("doubts", "descriptors"))
        if len(weights):
            descriptors = values.reshape(len(weights), -1)
            is_selected[rows[select_by_informativeness(descriptors, weights, images, is_selected[rows], quota)]] = True
        else:
            is_selected[sample_rows(chunk, quota, seed)] = True
    return np.flatnonzero(is_selected & ~is_labelled) if nonempty_count >= count else None
