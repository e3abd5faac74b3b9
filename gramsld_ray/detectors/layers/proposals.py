"""The base class of two-stage detectors: one region proposal network (RPN), shared by both branches."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops

from gramsld_ray.config.model_config import EndToEndConfig
from gramsld_ray.detectors.base import DetectorConfig, Losses
from gramsld_ray.detectors.end_to_end import EndToEndDetector, Outputs, count_kept
from gramsld_ray.detectors.layers.heads import BranchOutput
from gramsld_ray.detectors.layers.matching import PaddedTargets, decode_deltas
from gramsld_ray.detectors.layers.pyramid import DenseHead, Pyramid, compute_focal_loss

_ROI_CHUNK = 256
_JITTERED_ROI_COUNT = 16
_TOP_ROI_COUNT = 24
_RANDOM_ROI_COUNT = 24
_JITTER = 0.1


class TwoStageDetector(EndToEndDetector):
    """In training every image has the same number of regions, so a step's shapes do not depend on its boxes."""

    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__(detector_config)
        self.pyramid = Pyramid(self.backbone.channels, detector_config)
        self.rpn = DenseHead(class_count=1, depth=1, config=self.config)

    @abstractmethod
    def predict_regions(self, levels: list[Tensor], rois: Tensor) -> list[BranchOutput]:
        """Return each branch's output for `rois` (B, R, 4), in pixels. Logit 0 is the background's."""

    def compute_outputs(self, maps: list[Tensor], images: Tensor, branch_targets: list[PaddedTargets]) -> Outputs:
        size_hw = images.shape[2], images.shape[3]
        levels, anchors = self.pyramid(maps, images)
        rpn = self.rpn(levels, anchors)
        rois = _select_proposals(rpn, size_hw, self.config, training=bool(branch_targets))
        if not branch_targets:
            by_chunk = [self.predict_regions(levels, chunk) for chunk in rois.split(_ROI_CHUNK, dim=1)]
            return [_concatenate_outputs(chunks) for chunks in zip(*by_chunk, strict=True)], {}
        rois = _clip_rois(_sample_training_rois(rois, branch_targets), size_hw)
        # The RPN serves both branches, so it trains on the targets of both.
        matches = [targets.match_references(anchors, low=0.4, high=0.5) for targets in branch_targets]
        object_losses = [compute_focal_loss(rpn.logits, match.positive[..., None], match) for match in matches]
        box_losses = [match.compute_box_loss(rpn.deltas, anchors, self.config) for match in matches]
        losses = {"proposal_object": torch.stack(object_losses).mean(), "proposal_box": torch.stack(box_losses).mean()}
        return self.predict_regions(levels, rois), losses

    def compute_branch_losses(self, output: BranchOutput, targets: PaddedTargets) -> Losses:
        match = targets.match_references(output.references, low=0.5, high=0.5, match_best=False)
        counted = match.positive | match.negative
        losses = F.cross_entropy(output.logits.mT, match.label, reduction="none")
        class_loss = (losses * counted).sum() / counted.sum().clamp(min=1)
        return {"class": class_loss, "box": match.compute_box_loss(output.deltas, output.references, self.config)}


def _concatenate_outputs(chunks: tuple[BranchOutput, ...]) -> BranchOutput:
    """Concatenate one branch's outputs along the regions. Only training reads `features`."""
    features, *columns = zip(*chunks, strict=True)
    return BranchOutput(features[0], *(torch.cat(column, dim=1) for column in columns))


def _clip_rois(xyxy: Tensor, size_hw: tuple[int, int]) -> Tensor:
    """Clip to the image, at least one pixel wide, even after divergence: RoI pooling does not check."""
    xyxy = ops.clip_boxes_to_image(xyxy.nan_to_num(), size_hw)
    return torch.cat([xyxy[..., :2], xyxy[..., 2:].maximum(xyxy[..., :2] + 1)], dim=-1)


@torch.no_grad()
def _select_proposals(rpn: BranchOutput, size_hw: tuple[int, int], config: EndToEndConfig, training: bool) -> Tensor:
    """(B, R, 4), the best first. If NMS leaves too few, boxes that it removed fill the rows.

    Without `training`, R grows with the most crowded image, and the other images repeat their best proposal.
    """
    before_nms, after_nms = config.proposals_before_nms, config.proposals_after_nms
    scores = rpn.logits[..., 0].sigmoid()
    candidate_count = before_nms.count if training else int(count_kept(scores, before_nms).max())
    scores, index = scores.topk(min(candidate_count, scores.shape[1]), dim=1)
    deltas = rpn.deltas.take_along_dim(index[..., None], dim=1)
    xyxy = _clip_rois(decode_deltas(deltas, rpn.references[index], config), size_hw)
    image = torch.arange(len(index), device=index.device)[:, None].expand_as(index)
    kept = ops.batched_nms(xyxy.flatten(0, 1), scores.flatten(), image.flatten(), config.proposal_nms_iou)
    rank = (scores - 2).flatten().index_copy(0, kept, scores.flatten()[kept]).view_as(scores)
    if training:
        return xyxy.take_along_dim(rank.topk(after_nms.count, dim=1).indices[..., None], dim=1)
    # Mask the candidates that are present only because another image has more.
    positions = torch.arange(scores.shape[1], device=scores.device)
    rank = rank.masked_fill(positions >= count_kept(scores, before_nms)[:, None], -torch.inf)
    counts = count_kept(rank, after_nms)
    best = rank.topk(int(counts.max()), dim=1).indices
    best = best.where(positions[: best.shape[1]] < counts[:, None], best[:, :1])
    return xyxy.take_along_dim(best[..., None], dim=1)


def _sample_training_rois(proposals: Tensor, branch_targets: list[PaddedTargets]) -> Tensor:
    """Sample jittered target boxes, the top proposals, and random other proposals.

    The jittered boxes train the branches before the RPN converges. In an image without objects they are proposals too.
    """
    proposal_count = proposals.shape[1]
    candidates = torch.cat([*(targets.xyxy for targets in branch_targets), proposals], dim=1)
    is_object = F.pad(torch.cat([targets.is_object for targets in branch_targets], dim=1), (0, proposal_count))
    # Not `multinomial`, which validates its weights on the host.
    priority = torch.rand(len(candidates), _JITTERED_ROI_COUNT, candidates.shape[1], device=proposals.device)
    priority += 2 * is_object[:, None]
    priority[..., -proposal_count:] += 1
    objects = candidates.take_along_dim(priority.argmax(dim=2)[..., None], dim=1)
    jittered = objects + _JITTER * torch.randn_like(objects) * (objects[..., 2:] - objects[..., :2]).repeat(1, 1, 2)
    random_rows = torch.randperm(proposal_count - _TOP_ROI_COUNT, device=proposals.device)[:_RANDOM_ROI_COUNT]
    return torch.cat([jittered, proposals[:, :_TOP_ROI_COUNT], proposals[:, _TOP_ROI_COUNT + random_rows]], dim=1)
