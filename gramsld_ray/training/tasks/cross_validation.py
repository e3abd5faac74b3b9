"""Trains all cross-validation folds in one job, since starting a job costs as much as a short fold."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gramsld_ray.training.tasks.detector import DetectorTrainingTask


@dataclass
class CrossValidationTrainingTask:
    """Trains an independent detector for each fold."""

    task: DetectorTrainingTask
    train_indices: list[list[int]]
    """For each fold, the indices into `task.human` that it trains on."""

    def build_network(self) -> nn.ModuleList:
        subsets = ([self.task.human[index] for index in fold] for fold in self.train_indices)
        return nn.ModuleList(replace(self.task, human=subset).build_network() for subset in subsets)

    def sample_batch(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        """Return integers that select an example in every fold, modulo the fold's size."""
        return rng.integers(1 << 62, size=count)

    def compute_loss(self, network: Any, indices: list[int], rng: np.random.Generator) -> Tensor:
        losses = [
            self.task.compute_loss(detector, [fold[index % len(fold)] for index in indices], rng)
            for detector, fold in zip(network, self.train_indices, strict=True)
        ]
        return torch.stack(losses).mean()
