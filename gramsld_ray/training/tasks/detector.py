"""The task that trains one round's detector."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.base import BranchDetections, Detector, DetectorConfig
from gramsld_ray.detectors.gram import compute_gram_loss, compute_total_loss
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.features import FeatureReader, group_by
from gramsld_ray.inference.model import load_weights
from gramsld_ray.training.augmentation import augment_batch

_FEATURE_CACHE_BYTES = 1 << 30


class TrainingExample(NamedTuple):
    sample: Sample
    targets: BranchDetections
    """The normalised boxes for each branch: the paper's φ1 and φ2."""


@dataclass
class DetectorTrainingTask:
    """Half of each batch is drawn from `human`, regardless of the size of `pseudo_labelled`."""

    store: FeatureStore
    detector_config: DetectorConfig
    start_from: Location | None
    human: list[TrainingExample]
    pseudo_labelled: list[TrainingExample]
    alpha: float
    normalise_gram: bool
    flip: bool

    def build_network(self) -> Detector:
        detector = self.detector_config.build()
        if self.start_from:
            load_weights(detector, self.start_from).go_on()
        else:
            detector.start([example.targets[0] for example in self.human if not example.sample.augmentation])
        return detector

    def sample_batch(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        pseudo_count = count // 2 if self.pseudo_labelled else 0
        human = rng.integers(len(self.human), size=count - pseudo_count)
        pseudo = len(self.human) + rng.integers(len(self.pseudo_labelled) or 1, size=pseudo_count)
        return np.concatenate([human, pseudo])

    @cached_property
    def _load_example(self) -> Callable[[int], tuple[Tensor, BranchDetections]]:
        reader, examples = FeatureReader(self.store), self.human + self.pseudo_labelled

        @lru_cache(max(_FEATURE_CACHE_BYTES // self.store.slot_bytes, 1))
        def load_example(index: int) -> tuple[Tensor, BranchDetections]:
            # Building the backbone on a cache miss must not advance torch's random stream.
            with torch.random.fork_rng(devices=[]):
                return reader.read_one(examples[index].sample).maps, examples[index].targets

        return load_example

    def compute_loss(self, network: Detector, indices: list[int], rng: np.random.Generator) -> Tensor:
        batch, group_losses = [self._load_example(index) for index in indices], []
        if network.reads_pixels:
            batch = augment_batch(batch, self.flip, rng)
        for group in group_by(batch, lambda example: example[0].shape):
            losses, features = network.losses(torch.stack([maps for maps, _ in group]), [pair for _, pair in group])
            if self.alpha and self.detector_config.branches == 2:
                losses["gram"] = compute_gram_loss(*features, self.normalise_gram)
            group_losses.append(compute_total_loss(losses, self.alpha) * len(group) / len(indices))
        return torch.stack(group_losses).sum()
