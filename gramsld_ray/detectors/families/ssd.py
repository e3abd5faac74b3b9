"""SSD (Liu et al., 2016): the branches share maps of increasing stride, and each has a head on every map."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator

from gramsld_ray.detectors.base import DetectorConfig, Losses
from gramsld_ray.detectors.end_to_end import EndToEndDetector, Outputs
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers import heads
from gramsld_ray.detectors.layers.heads import BranchOutput
from gramsld_ray.detectors.layers.matching import PaddedTargets
from gramsld_ray.detectors.layers.pyramid import compute_anchor_sides, generate_anchors

_NEGATIVES_PER_POSITIVE = 3
# So that an image without objects has a loss too.
_MIN_NEGATIVES = 8


class _SsdBranch(nn.Module):
    def __init__(self, class_count: int, anchor_counts: list[int]) -> None:
        super().__init__()
        biases = [0.0] + [heads.PRIOR_LOGIT] * class_count
        self.towers = nn.ModuleList(heads.build_conv_block() for _ in anchor_counts)
        self.predictors = nn.ModuleList(heads.PredictionHead(heads.WIDTH, count, biases) for count in anchor_counts)

    def forward(self, levels: list[Tensor], anchors: Tensor) -> BranchOutput:
        with autocast():
            maps = [layer(level) for layer, level in zip(self.towers, levels, strict=True)]
        by_level = [head(heads.flatten_levels([level]).mT) for head, level in zip(self.predictors, maps, strict=True)]
        logits, deltas = (torch.cat(parts, dim=1) for parts in zip(*by_level, strict=True))
        return BranchOutput(heads.flatten_levels(maps), logits, deltas, anchors)


class Ssd(EndToEndDetector):
    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__(detector_config)
        scales = [side / detector_config.input_size for side in compute_anchor_sides(detector_config)]
        ratios = [list(self.config.ssd_anchor_ratios)] * len(scales)
        self.anchors = DefaultBoxGenerator(ratios, scales=[*scales, 2 * scales[-1]])
        self.lateral = nn.ModuleList(
            nn.Sequential(heads.build_conv_block(width, kernel=1), heads.build_conv_block())
            for width in self.backbone.channels
        )
        self.extras = nn.ModuleList(heads.build_conv_block(stride=2) for _ in scales[len(self.lateral) :])
        anchor_counts = self.anchors.num_anchors_per_location()
        self.branches = nn.ModuleList(_SsdBranch(self.class_count, anchor_counts) for _ in range(self.branch_count))

    def compute_outputs(self, maps: list[Tensor], images: Tensor, branch_targets: list[PaddedTargets]) -> Outputs:
        with autocast():
            levels = [layer(stage) for layer, stage in zip(self.lateral, maps, strict=True)]
            for extra in self.extras:
                levels.append(extra(levels[-1]))
        anchors = generate_anchors(self.anchors, images, levels)
        return [branch(levels, anchors) for branch in self.branches], {}

    def compute_branch_losses(self, output: BranchOutput, targets: PaddedTargets) -> Losses:
        match = targets.match_references(output.references, low=0.5, high=0.5)
        losses = F.cross_entropy(output.logits.mT, match.label, reduction="none")
        # Hard negative mining, per image. torchvision's would select ignored anchors too.
        negatives = (losses * match.negative).sort(dim=1, descending=True).values
        negative_counts = (_NEGATIVES_PER_POSITIVE * match.positive.sum(dim=1, keepdim=True)).clamp(min=_MIN_NEGATIVES)
        hardest = torch.arange(negatives.shape[1], device=negatives.device) < negative_counts
        class_loss = (losses * match.positive + negatives * hardest).sum() / match.positive_count
        return {"class": class_loss, "box": match.compute_box_loss(output.deltas, output.references, self.config)}
