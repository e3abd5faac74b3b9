"""YOLOv2 (Redmon and Farhadi, 2017): one map at stride 32, and one positive anchor for each object."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor, nn

from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.backbone import STRIDES
from gramsld_ray.detectors.base import DetectorConfig, Losses
from gramsld_ray.detectors.end_to_end import EndToEndDetector, Outputs
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers import heads
from gramsld_ray.detectors.layers.heads import BranchOutput
from gramsld_ray.detectors.layers.matching import PaddedTargets, compute_centres, compute_paired_giou

_ANCHOR_COUNT = 5
_WIDTH = 256
_PASSED_CHANNELS = 64
_STRIDE = STRIDES[-1]
_IGNORE_IOU = 0.6


class _YoloBranch(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.tower = heads.build_conv_block(_WIDTH, _WIDTH)
        self.predictor = heads.PredictionHead(_WIDTH, _ANCHOR_COUNT, [heads.PRIOR_LOGIT] + [0.0] * class_count)

    def forward(self, shared: Tensor, anchors: Tensor) -> BranchOutput:
        with autocast():
            features = self.tower(shared)
        logits, deltas = self.predictor(heads.flatten_levels([features]).mT)
        return BranchOutput(features, logits, deltas, anchors)


class YoloV2(EndToEndDetector):
    """Its logits are the objectness, and then the classes."""

    anchor_wh: Tensor
    """As fractions of the image's sides."""

    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__(detector_config)
        _, fine, coarse = self.backbone.channels
        self.passthrough = nn.Sequential(heads.build_conv_block(fine, _PASSED_CHANNELS, kernel=1), nn.PixelUnshuffle(2))
        self.lateral = heads.build_conv_block(coarse, _WIDTH, kernel=1)
        self.shared = heads.build_conv_block(_WIDTH + 4 * _PASSED_CHANNELS, _WIDTH)
        self.branches = nn.ModuleList(_YoloBranch(self.class_count) for _ in range(self.branch_count))
        self.register_buffer("anchor_wh", torch.logspace(-4, -0.5, _ANCHOR_COUNT, base=2)[:, None].repeat(1, 2))

    def start(self, labelled: list[Detections]) -> None:
        """Fit the anchors by k-means on log sizes, which is scale-invariant like the paper's IoU distance."""
        super().start(labelled)
        objects = Detections.concat(labelled).objects
        sizes = np.log(objects[objects.area > 0].xywh[:, 2:])
        # With fewer distinct sizes than anchors, the other anchors keep their defaults.
        if count := min(_ANCHOR_COUNT, len(np.unique(sizes.round(2), axis=0))):
            means = KMeans(count, n_init=4, random_state=0).fit(sizes).cluster_centers_
            self.anchor_wh[:count].copy_(torch.from_numpy(np.exp(means)))

    def compute_outputs(self, maps: list[Tensor], images: Tensor, branch_targets: list[PaddedTargets]) -> Outputs:
        _, fine, coarse = maps
        rows, columns = (side // _STRIDE for side in images.shape[2:])
        with autocast():
            # A backbone without padding, such as Inception, gives slightly smaller maps.
            fine, coarse = F.interpolate(fine, (2 * rows, 2 * columns)), F.interpolate(coarse, (rows, columns))
            shared = self.shared(torch.cat([self.passthrough(fine), self.lateral(coarse)], dim=1))
        centres = heads.compute_cell_centres(rows, columns, images.device)[:, None]
        half = torch.stack([self.anchor_wh[:, 0] * columns, self.anchor_wh[:, 1] * rows], dim=1) / 2
        anchors = _STRIDE * torch.cat([centres - half, centres + half], dim=2).flatten(0, 1)
        return [branch(shared, anchors) for branch in self.branches], {}

    def compute_branch_losses(self, output: BranchOutput, targets: PaddedTargets) -> Losses:
        predicted = _decode_boxes(output, self.config.yolo_max_log_scale)
        # No IoU reaches 2, so only each object's best anchor is positive.
        match = targets.match_references(output.references, low=2, high=2)
        # An anchor whose predicted box overlaps an object or an ignore region is not negative.
        unmatched = targets.match_references(predicted.detach(), _IGNORE_IOU, _IGNORE_IOU, match_best=False).negative
        counted = match.positive | (match.negative & unmatched)
        objectness, class_logits = output.logits[..., 0], output.logits[..., 1:]
        object_loss = F.binary_cross_entropy_with_logits(objectness, match.positive.float(), reduction="none")
        class_loss = F.cross_entropy(class_logits.mT, match.class_id, reduction="none")
        weights = match.near / match.near.sum().clamp(min=1)
        return {
            "object": (object_loss * counted).sum() / match.positive_count,
            "class": (class_loss * weights).sum(),
            "box": 5 * ((1 - compute_paired_giou(predicted, match.xyxy)) * weights).sum(),
        }

    def decode_candidates(self, output: BranchOutput) -> tuple[Tensor, Tensor]:
        scores = output.logits[..., :1].sigmoid() * output.logits[..., 1:].softmax(dim=2)
        return _decode_boxes(output, self.config.yolo_max_log_scale), scores


def _decode_boxes(output: BranchOutput, max_log_scale: float) -> Tensor:
    """A centre may leave its cell by half a cell, so that the sigmoid need not saturate at the cell's edge."""
    anchors = output.references
    centres = compute_centres(anchors) + _STRIDE * (2 * output.deltas[..., :2].sigmoid() - 1)
    scale = (output.deltas[..., 2:] / 2).clamp(-max_log_scale, max_log_scale).exp()
    half = (anchors[:, 2:] - anchors[:, :2]) / 2 * scale
    return torch.cat([centres - half, centres + half], dim=2)
