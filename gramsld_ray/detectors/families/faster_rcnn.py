"""Faster R-CNN (Ren et al., 2015): the branches share proposals and RoI features; their Gram features are vectors."""

import torch
from torch import Tensor, nn
from torchvision import ops

from gramsld_ray.detectors.backbone import STRIDES
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers.heads import WIDTH, BranchOutput, PredictionHead, build_conv_block
from gramsld_ray.detectors.layers.proposals import TwoStageDetector

_BINS = 5
_VECTOR = 128
# A region's Gram matrix has _VECTOR² entries, so only each image's first regions, its objects, enter the loss.
_GRAM_ROI_COUNT = 8


class _FasterRcnnBranch(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.tower = nn.Sequential(
            build_conv_block(), nn.Flatten(), nn.Linear(WIDTH * _BINS**2, _VECTOR), nn.LayerNorm(_VECTOR), nn.ReLU()
        )
        self.predictor = PredictionHead(_VECTOR, 1, [0.0] * (1 + class_count))

    def forward(self, pooled: Tensor, rois: Tensor) -> BranchOutput:
        with autocast():
            vectors = self.tower(pooled).unflatten(0, rois.shape[:2])
        logits, deltas = self.predictor(vectors)
        return BranchOutput(vectors[:, :_GRAM_ROI_COUNT].flatten(0, 1), logits, deltas, rois)


class FasterRcnn(TwoStageDetector):
    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__(detector_config)
        self.branches = nn.ModuleList(_FasterRcnnBranch(self.class_count) for _ in range(self.branch_count))

    def predict_regions(self, levels: list[Tensor], rois: Tensor) -> list[BranchOutput]:
        # The finest level merges all three stages.
        finest, samples = levels[0].float(), self.config.roi_samples
        pooled = ops.roi_align(finest, list(rois), _BINS, 1 / STRIDES[0], sampling_ratio=samples, aligned=True)
        pooled = pooled.contiguous(memory_format=torch.channels_last)
        return [branch(pooled, rois) for branch in self.branches]
