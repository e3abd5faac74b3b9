"""RetinaNet (Lin et al., 2017): the branches share the pyramid, and their Gram features are maps."""

import torch
from torch import Tensor, nn

from gramsld_ray.detectors.base import DetectorConfig, Losses
from gramsld_ray.detectors.end_to_end import EndToEndDetector, Outputs
from gramsld_ray.detectors.layers.heads import BranchOutput
from gramsld_ray.detectors.layers.matching import PaddedTargets, decode_deltas
from gramsld_ray.detectors.layers.pyramid import DenseHead, Pyramid, compute_focal_loss


class RetinaNet(EndToEndDetector):
    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__(detector_config)
        self.pyramid = Pyramid(self.backbone.channels, detector_config)
        self.branches = nn.ModuleList(DenseHead(self.class_count, 2, self.config) for _ in range(self.branch_count))

    def compute_outputs(self, maps: list[Tensor], images: Tensor, branch_targets: list[PaddedTargets]) -> Outputs:
        levels, anchors = self.pyramid(maps, images)
        return [branch(levels, anchors) for branch in self.branches], {}

    def compute_branch_losses(self, output: BranchOutput, targets: PaddedTargets) -> Losses:
        match = targets.match_references(output.references, low=0.4, high=0.5)
        labels = torch.arange(1, output.logits.shape[2] + 1, device=output.logits.device)
        class_loss = compute_focal_loss(output.logits, match.label[..., None] == labels, match)
        return {"class": class_loss, "box": match.compute_box_loss(output.deltas, output.references, self.config)}

    def decode_candidates(self, output: BranchOutput) -> tuple[Tensor, Tensor]:
        return decode_deltas(output.deltas, output.references, self.config), output.logits.sigmoid()
