"""Project the time of `select` and `label` with `--preset paper` from a few measured steps and images.

Usage: python benchmarks/paper_recipe.py SET

SET has train/ and train.json (COCO). One worker is measured, and scaling over workers is assumed to be linear.
All seven rounds are counted. Ray's fixed costs, gradient synchronisation, clustering and the last round's scoring
are not.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import psutil
import torch
from measuring import Row

from gramsld_ray.config.settings import load_settings
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.detectors.pretrained import fetch_pretrained
from gramsld_ray.engine.resources import plan_inference_workers, plan_training_workers
from gramsld_ray.engine.threads import set_thread_count
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.model import Model, save_weights
from gramsld_ray.inference.tasks.detection import ScoreAgreement
from gramsld_ray.inference.tasks.embedding import ComputeAppearance
from gramsld_ray.pipeline.selection import parse_budget
from gramsld_ray.training.dataset import TrainingSet
from gramsld_ray.training.tasks.detector import DetectorTrainingTask, TrainingExample


class Projection(NamedTuple):
    steps: int
    step_seconds: float
    passes: int
    pass_seconds: float
    embedding_seconds: float

    @property
    def seconds(self) -> float:
        return self.embedding_seconds + self.steps * self.step_seconds + self.passes * self.pass_seconds


def measure_median_seconds(work: Callable[[], object], repeats: int) -> float:
    """Time `repeats` calls of `work`, after one warm-up call."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def project_time(dataset: Path) -> Projection:
    settings, rng, directory = load_settings("paper"), np.random.default_rng(0), Location.parse(dataset / "train")
    ground_truth, samples = read_dataset(dataset / "train.json"), [Sample(*file) for file in list_images(directory)]
    rng.shuffle(samples)
    selected = samples[: parse_budget("5%", len(samples), len(samples))]
    labels = Labels(ground_truth.classes, {sample.name: ground_truth.images[sample.name] for sample in selected})
    training_set, pool = TrainingSet.from_labels(labels, samples, settings), samples[len(selected) :]
    gpus = torch.cuda.device_count()
    nodes = [{"CPU": joblib.cpu_count(), "GPU": gpus, "memory": psutil.virtual_memory().available}]
    training_plan = plan_training_workers(nodes, None, settings.batch_size)
    inference_plan = plan_inference_workers(nodes, None, len(pool))
    repeats, timed_samples = (30, pool[:64]) if gpus else (5, pool[:4])

    with tempfile.TemporaryDirectory() as scratch:
        run = Location.parse(scratch)
        assert settings.input_size is not None
        store = FeatureStore(directory, None, settings.input_size, run / "cache")
        detector_config = DetectorConfig(
            settings.detector, len(ground_truth.classes), fetch_pretrained(settings.backbone, run), store.input_size
        )
        examples = [TrainingExample(sample, (boxes, boxes)) for sample, boxes in training_set.examples.items()]
        task = DetectorTrainingTask(
            store, detector_config, None, examples, [], **settings.get_values("alpha", "normalise_gram", "flip")
        )
        network = task.build_network().to(get_device())
        # The learning rate changes the weights, but not the time.
        optimiser = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)

        def run_step() -> None:
            loss = task.compute_loss(
                network, task.sample_batch(rng, settings.batch_size)[:: training_plan.workers].tolist(), rng
            )
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 5.0).item()
            optimiser.step()

        set_thread_count(training_plan.threads)
        step_seconds = measure_median_seconds(run_step, repeats)
        save_weights(network, run / "trained.safetensors")
        agreement_task = ScoreAgreement(
            store,
            Model(
                ground_truth.classes,
                detector_config,
                run / "trained.safetensors",
                training_set.build_thresholds(settings),
            ),
        )
        set_thread_count(inference_plan.threads)
        pass_seconds, embedding_seconds = (
            measure_median_seconds(partial(inference_task, timed_samples, timed_samples), 3)
            / len(timed_samples)
            * len(pool)
            / inference_plan.workers
            for inference_task in (agreement_task, ComputeAppearance(directory))
        )
    round_steps = training_set.scale_step_count(settings.round_steps)
    steps = training_set.scale_step_count(settings.steps) + settings.max_rounds * round_steps
    # A pass before each round, and one for the labels.
    return Projection(steps, step_seconds, settings.max_rounds + 1, pass_seconds, embedding_seconds)


def measure_rows(dataset: Path, default_seconds: float) -> list[Row]:
    seconds = project_time(dataset).seconds
    title = f"`select` and `label` on `{dataset.name}`"
    speed_up = f"{seconds / default_seconds:.1f}× as fast"
    return [(title, f"{default_seconds:.0f} s", f"`--preset paper`: {seconds:.0f} s, projected", speed_up)]


if __name__ == "__main__":
    projection = project_time(Path(sys.argv[1]))
    print(
        f"Projected: {projection.seconds:.0f} s, from {projection.steps} steps of {projection.step_seconds:.3f} s, "
        f"{projection.passes} passes of {projection.pass_seconds:.1f} s "
        f"and an embedding pass of {projection.embedding_seconds:.1f} s"
    )
