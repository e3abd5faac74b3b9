"""The detector interface, its configuration, and boxes as tensors."""

import hashlib
import os
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn
from torchvision import ops

from gramsld_ray.config.families import FAMILIES
from gramsld_ray.config.model_config import DEFAULT_CONFIG, CandidateConfig, ModelConfig
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.source_digest import compute_source_digest
from gramsld_ray.detectors.plugins import import_plugin, read_class_source
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.errors import GramsldError

Losses = dict[str, Tensor]
BranchDetections = tuple[Detections, Detections]
"""One image's boxes for branch 1 and branch 2, in normalised coordinates (0 to 1)."""


def apply_nms(xyxy: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices that NMS keeps of `xyxy` (N, 4), by descending `scores` (N,). Exportable to ONNX."""
    kept: Tensor = ops.nms(xyxy, scores, iou_threshold)
    # The exporter multiplies upper bounds of sizes, and without a finite one they overflow int64.
    torch._check(kept.shape[0] < 1 << 31)
    return kept


class BoxTensors(NamedTuple):
    """`Detections` as traceable tensors: `xyxy` (N, 4), `class_id` (N,) and `score` (N,)."""

    xyxy: Tensor
    class_id: Tensor
    score: Tensor

    @classmethod
    def from_detections(cls, boxes: Detections) -> "BoxTensors":
        columns = boxes.xyxy.astype("float32"), boxes.class_id, boxes.score.astype("float32")
        return cls(*map(torch.from_numpy, columns))

    @classmethod
    def from_class_scores(cls, xyxy: Tensor, scores: Tensor, config: CandidateConfig) -> "BoxTensors":
        """Expand `xyxy` (N, 4) to one row for each of a box's top classes in `scores` (N, classes)."""
        scores, class_ids = scores.topk(min(config.class_count, scores.shape[1]), dim=1)
        rows, ranks = (scores > config.min_score).nonzero().unbind(dim=1)
        boxes = cls(xyxy[rows], class_ids[rows, ranks], scores[rows, ranks])
        return boxes.select_rows(boxes.has_area)

    def concat(self, other: "BoxTensors") -> "BoxTensors":
        return BoxTensors(*(torch.cat(columns) for columns in zip(self, other, strict=True)))

    def append_placeholder(self) -> "BoxTensors":
        """Append a box with a score of 0, as some operators reject empty tensors."""
        xyxy = self.xyxy.new_tensor([[0, 0, 1e-3, 1e-3]])
        return self.concat(BoxTensors(xyxy, self.class_id.new_zeros(1), self.score.new_zeros(1)))

    def select_rows(self, rows: Tensor) -> "BoxTensors":
        return BoxTensors(*(column[rows] for column in self))

    @property
    def has_area(self) -> Tensor:
        return (self.xyxy[:, 2] > self.xyxy[:, 0]) & (self.xyxy[:, 3] > self.xyxy[:, 1])

    def to_detections(self) -> Detections:
        return Detections.of(*(column.cpu().numpy() for column in self))


@dataclass(frozen=True)
class DetectorConfig:
    """All that is needed to build a detector and to prepare its inputs."""

    family: str
    """A family's name, or an import path `module:Class`."""
    class_count: int
    backbone: PretrainedWeights
    input_size: int
    branches: int = 2
    directory: str = field(default_factory=os.getcwd, compare=False)
    """The search path for a plug-in's module. Workers have another working directory."""
    config: ModelConfig = DEFAULT_CONFIG

    @property
    def detector_class(self) -> type["Detector"]:
        if self.family in FAMILIES:
            return cast(type[Detector], pkgutil.resolve_name(FAMILIES[self.family].path))
        return import_plugin(self.family, Detector, self.directory)  # type: ignore[type-abstract]

    @property
    def frozen_backbone(self) -> PretrainedWeights | None:
        """The encoder's weights, unless the detector reads pixels."""
        return None if self.detector_class.reads_pixels else self.backbone

    @property
    def key(self) -> str:
        """A digest of the network's configuration, the package's source and a plug-in's source file."""
        code = "" if self.family in FAMILIES else hashlib.sha256(read_class_source(self.detector_class)).hexdigest()
        network = self.family, self.class_count, self.backbone.key, self.input_size, self.branches
        return compute_digest(network, self.config.model_dump(), compute_source_digest(), code)

    def build(self) -> "Detector":
        """Build the detector, with random weights."""
        return self.detector_class(self)


class Detector(nn.Module, ABC):
    """A network with two branches, its loss and its decoder. It is built as `Class(detector_config)`.

    `inputs` is a batch on the device. A detector with one branch trains on the first target of each pair, and returns
    its boxes and its features twice.
    """

    reads_pixels: ClassVar[bool] = True
    """True if `inputs` is uint8 RGB, (B, H, W, 3) with sides that are multiples of 32; False for encoder maps."""

    def start(self, labelled: list[Detections]) -> None:
        """Called once before a new network is trained. `labelled` holds the human labels, normalised to 0 to 1."""

    def go_on(self) -> None:
        """Called on a trained network before each round that resumes from it."""

    @abstractmethod
    def losses(self, inputs: Tensor, targets: list[BranchDetections]) -> tuple[Losses, tuple[Tensor, Tensor]]:
        """Return the losses by name, and the branch features D1 and D2 for the Gram loss. One target per image."""

    @abstractmethod
    def detect(self, inputs: Tensor) -> list[BranchDetections]:
        """Return both branches' boxes for each image, down to a low score."""

    def trace(self, inputs: Tensor) -> list[BoxTensors]:
        """`detect` for a batch of one image, without data-dependent control flow."""
        raise GramsldError("This detector family cannot be exported to ONNX.")
