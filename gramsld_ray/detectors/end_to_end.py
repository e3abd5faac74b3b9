"""The base class of the families that train a backbone on pixels, and their post-processing."""

from abc import abstractmethod

import torch
from torch import Tensor
from torchvision import ops

from gramsld_ray.config.model_config import EndToEndConfig, RankLimit
from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.backbone import Backbone
from gramsld_ray.detectors.base import BoxTensors, BranchDetections, Detector, DetectorConfig, Losses
from gramsld_ray.detectors.encoder import normalised
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers.heads import BranchOutput
from gramsld_ray.detectors.layers.matching import PaddedTargets, decode_deltas, pad_targets

Outputs = tuple[list[BranchOutput], Losses]
"""Each branch's output, and the losses of the shared layers."""


class EndToEndDetector(Detector):
    """A family implements its branches' outputs, their losses and their decoding."""

    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__()
        self.branch_count, self.config = detector_config.branches, detector_config.config.end_to_end
        self.class_count = detector_config.class_count
        self.backbone = Backbone(detector_config.backbone)

    @abstractmethod
    def compute_outputs(self, maps: list[Tensor], images: Tensor, branch_targets: list[PaddedTargets]) -> Outputs:
        """Run the heads on the backbone's `maps` of `images` (B, 3, H, W). `branch_targets` is empty in inference."""

    @abstractmethod
    def compute_branch_losses(self, output: BranchOutput, targets: PaddedTargets) -> Losses: ...

    def decode_candidates(self, output: BranchOutput) -> tuple[Tensor, Tensor]:
        """Return xyxy (B, N, 4) in pixels and scores (B, N, classes). By default, logit 0 is the background's."""
        return decode_deltas(output.deltas, output.references, self.config), output.logits.softmax(dim=2)[..., 1:]

    def start(self, labelled: list[Detections]) -> None:
        self.backbone.load_pretrained()

    def _run_network(self, inputs: Tensor, branch_targets: list[PaddedTargets]) -> Outputs:
        images = normalised(inputs)
        with autocast():
            maps = self.backbone(images)
        return self.compute_outputs(maps, images, branch_targets)

    def losses(self, inputs: Tensor, targets: list[BranchDetections]) -> tuple[Losses, tuple[Tensor, Tensor]]:
        branch_targets = [pad_targets([pair[i] for pair in targets], inputs) for i in range(self.branch_count)]
        outputs, losses = self._run_network(inputs, branch_targets)
        for number, pair in enumerate(zip(outputs, branch_targets, strict=True), start=1):
            losses |= {f"{name}{number}": loss for name, loss in self.compute_branch_losses(*pair).items()}
        return losses, (outputs[0].features, outputs[-1].features)

    @torch.no_grad()
    def detect(self, inputs: Tensor) -> list[BranchDetections]:
        outputs, _ = self._run_network(inputs, [])
        size_wh = inputs.shape[2], inputs.shape[1]
        results = [_postprocess(*self.decode_candidates(output), size_wh, self.config) for output in outputs]
        return list(zip(results[0], results[-1], strict=True))


def count_kept(scores: Tensor, limit: RankLimit) -> Tensor:
    """Return how many of the top `scores` the `limit` keeps, along the last axis."""
    return (scores >= limit.exempt_score).sum(dim=-1).clamp(min=limit.count).clamp(max=scores.shape[-1])


def _postprocess(xyxy: Tensor, scores: Tensor, size_wh: tuple[int, int], config: EndToEndConfig) -> list[Detections]:
    class_count, flat_scores = scores.shape[2], scores.flatten(1)
    counts = count_kept(flat_scores, config.before_nms).tolist()
    top_scores, index = flat_scores.topk(max(counts), dim=1)
    xyxy = xyxy.take_along_dim(index[..., None] // class_count, dim=1).cpu()
    unit_xyxy = (xyxy / torch.tensor(size_wh * 2)).clamp(0, 1)
    results = []
    # These small operations run on the CPU: on a GPU, launch latency would dominate.
    for count, *columns in zip(counts, unit_xyxy, index.cpu() % class_count, top_scores.cpu(), strict=True):
        boxes = BoxTensors(*columns)
        is_candidate = (boxes.score > config.min_score) & boxes.has_area & (torch.arange(max(counts)) < count)
        top = boxes.select_rows(is_candidate)
        kept = ops.batched_nms(top.xyxy, top.score, top.class_id, config.nms_iou)
        results.append(top.select_rows(kept[: count_kept(top.score[kept], config.after_nms)]).to_detections())
    return results
