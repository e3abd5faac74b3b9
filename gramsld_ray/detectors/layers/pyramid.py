"""A feature pyramid with anchors, and a dense head: RetinaNet's layers and the region proposal network."""

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from gramsld_ray.config.model_config import EndToEndConfig
from gramsld_ray.detectors.backbone import STRIDES
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers import heads
from gramsld_ray.detectors.layers.matching import AnchorMatch


def compute_anchor_sides(detector_config: DetectorConfig) -> list[int]:
    """Each level's smallest anchor, in pixels. Levels are added until one suits an object that fills the image."""
    sides = [detector_config.config.end_to_end.anchor_cells * stride for stride in STRIDES]
    while 2 * sides[-1] < detector_config.input_size:
        sides.append(2 * sides[-1])
    return sides


def generate_anchors(generator: nn.Module, images: Tensor, levels: list[Tensor]) -> Tensor:
    """Return (N, 4) anchors in pixels for `levels`, in the dtype of `images` and not the levels' low precision."""
    shapes = [images.new_empty(0, *level.shape[2:]) for level in levels]
    anchors: Tensor = generator(ImageList(images, [(images.shape[2], images.shape[3])]), shapes)[0]
    return anchors


class Pyramid(nn.Module):
    def __init__(self, channels: list[int], detector_config: DetectorConfig) -> None:
        super().__init__()
        # torchvision's pyramid has plain convolutions, which learn too slowly under group norm.
        self.lateral = nn.ModuleList(heads.build_conv_block(count, kernel=1) for count in channels)
        self.smooth = nn.ModuleList(heads.build_conv_block() for _ in channels)
        config = detector_config.config.end_to_end
        sizes = [[side * scale for scale in config.anchor_scales] for side in compute_anchor_sides(detector_config)]
        self.anchors = AnchorGenerator(sizes, config.anchor_ratios)

    def forward(self, maps: list[Tensor], images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the levels, from stride 8 up, and their anchors, for the backbone's `maps` of `images`."""
        with autocast():
            merged = [layer(stage) for layer, stage in zip(self.lateral, maps, strict=True)]
            for index in reversed(range(len(merged) - 1)):
                merged[index] = merged[index] + F.interpolate(merged[index + 1], merged[index].shape[2:])
            levels = [layer(level) for layer, level in zip(self.smooth, merged, strict=True)]
        while len(levels) < len(self.anchors.sizes):
            levels.append(F.max_pool2d(levels[-1], 3, stride=2, padding=1))
        return levels, generate_anchors(self.anchors, images, levels)


class DenseHead(nn.Module):
    """Shared by all levels. The output of `stem` is the branch's features for the Gram loss."""

    def __init__(self, class_count: int, depth: int, config: EndToEndConfig) -> None:
        super().__init__()
        self.stem = heads.build_conv_block()
        self.tower = nn.Sequential(*(heads.build_conv_block() for _ in range(depth - 1)))
        anchor_count = len(config.anchor_scales) * len(config.anchor_ratios)
        self.predictor = heads.PredictionHead(heads.WIDTH, anchor_count, [heads.PRIOR_LOGIT] * class_count)

    def forward(self, levels: list[Tensor], anchors: Tensor) -> heads.BranchOutput:
        with autocast():
            stem_maps = [self.stem(level) for level in levels]
            features = [self.tower(stem_map) for stem_map in stem_maps]
        logits, deltas = self.predictor(heads.flatten_levels(features).mT)
        return heads.BranchOutput(heads.flatten_levels(stem_maps), logits, deltas, anchors)


def compute_focal_loss(logits: Tensor, targets: Tensor, match: AnchorMatch) -> Tensor:
    """Focal loss of `logits` and `targets` (B, N, K), without the usual α of 0.25, which lowers true scores."""
    losses = ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha=-1).sum(dim=2)
    return (losses * (match.positive | match.negative)).sum() / match.positive_count
