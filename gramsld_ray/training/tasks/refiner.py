"""The task that trains the refiner on crops around labelled boxes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gramsld_ray.config.model_config import DEFAULT_CONFIG, ModelConfig
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.detectors import crops
from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.detectors.refiner import Refiner
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.model import load_weights

_PSEUDO_LABEL_FRACTION = 0.4
_PSEUDO_LABEL_EDGE_WEIGHT = 0.5
_EDGE_WEIGHT, _CLASS_WEIGHT = 10.0, 0.3


@dataclass
class RefinerTrainingTask:
    """`human` and `pseudo_labelled` map image names to normalised boxes."""

    store: FeatureStore
    backbone: PretrainedWeights
    class_count: int
    trained: bool
    """Whether `backbone` holds a trained refiner to fine-tune."""
    human: dict[str, Detections]
    pseudo_labelled: dict[str, Detections]
    flip: bool
    config: ModelConfig = DEFAULT_CONFIG

    def build_network(self) -> Refiner:
        refiner = Refiner(self.backbone, self.class_count, pretrained=not self.trained, config=self.config)
        if self.trained:
            return load_weights(refiner, self.backbone.file)
        refiner.has_examples[:] = torch.from_numpy(np.isin(np.arange(self.class_count), self._boxes.class_id))
        return refiner

    @cached_property
    def _boxes(self) -> Detections:
        return Detections.concat([*self.human.values(), *self.pseudo_labelled.values()])

    @cached_property
    def _is_human(self) -> NDArray[np.bool_]:
        return np.arange(len(self._boxes)) < sum(map(len, self.human.values()))

    @cached_property
    def _probabilities(self) -> NDArray[np.float64]:
        """Within the human and the pseudo-labels, each class is sampled in proportion to sqrt(its box count)."""
        probabilities = np.zeros(len(self._boxes))
        for rows, fraction in ((self._is_human, 1 - _PSEUDO_LABEL_FRACTION), (~self._is_human, _PSEUDO_LABEL_FRACTION)):
            _, inverse, counts = np.unique(self._boxes.class_id[rows], return_inverse=True, return_counts=True)
            probabilities[rows] = fraction * counts[inverse] ** -0.5 / np.sum(counts**0.5)
        return probabilities / probabilities.sum()

    @cached_property
    def _patches(self) -> list[Tensor]:
        """The pixels, log aspect ratios, class ids and edge loss weights of all boxes, on the device."""

        def read_rgb(name: str) -> NDArray[np.uint8]:
            min_pixels = crops.compute_required_pixels(boxes[name], self.store.input_size, self.config.refiner)
            return read_image(self.store.images / name, min_pixels).rgb

        boxes, threads = self.human | self.pseudo_labelled, torch.get_num_threads()
        parts: list[tuple[Tensor, Tensor]] = []
        with ThreadPoolExecutor(threads) as pool:
            # Chunks bound the number of decoded images in memory.
            for names in batched(boxes, threads):
                parts += map(crops.extract_patches, pool.map(read_rgb, names), [boxes[name] for name in names])
        class_ids = self._boxes.class_id
        weights = np.where(self._is_human, 1, _PSEUDO_LABEL_EDGE_WEIGHT).astype(np.float32)
        columns = (*map(torch.cat, zip(*parts, strict=True)), torch.from_numpy(class_ids), torch.from_numpy(weights))
        return [column.to(get_device()) for column in columns]

    def sample_batch(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        return rng.choice(len(self._boxes), count, p=self._probabilities)

    def compute_loss(self, network: Refiner, indices: list[int], rng: np.random.Generator) -> Tensor:
        rows = torch.tensor(indices).to(get_device(), non_blocking=True)
        pixels, log_aspects, class_ids, edge_weights = (column[rows] for column in self._patches)
        pixels, log_aspects, edges = crops.sample_training_crops(pixels, log_aspects, self.flip, self.config.refiner)
        predicted_edges, logits = network(pixels, log_aspects)
        edge_loss = F.smooth_l1_loss(predicted_edges, edges, beta=0.005, reduction="none").mean(dim=1) * edge_weights
        class_loss = F.cross_entropy(logits, class_ids, reduction="none", label_smoothing=0.02)
        return (_EDGE_WEIGHT * edge_loss + _CLASS_WEIGHT * class_loss).mean()
