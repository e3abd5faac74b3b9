"""The refiner: it regresses the edges and the class of each box again, on image crops.

It shares no weights with the frozen backbone, so its errors differ, and its resolution is finer.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops

from gramsld_ray.config.model_config import DEFAULT_CONFIG, ModelConfig
from gramsld_ray.detectors import crops
from gramsld_ray.detectors.backbone import index_tensors, load_pretrained_tensors, set_trainable_parameters
from gramsld_ray.detectors.base import BoxTensors, apply_nms
from gramsld_ray.detectors.encoder import convert_normalisation
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers.chunking import map_chunks
from gramsld_ray.detectors.layers.pooling import expand_boxes
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.errors import GramsldError

_WIDTH = 32
_GRID = 3
_BATCH_SIZE = 64


def check_backbone(backbone: PretrainedWeights) -> None:
    if "patch_embed.proj.weight" in backbone.shapes or not any(len(shape) == 4 for shape in backbone.shapes.values()):
        raise GramsldError(f"The refiner_backbone {backbone.architecture} is not a convolutional network.")


class Refiner(nn.Module):
    """The first three stages of a convolutional network, a soft-argmax for each edge, and a linear classifier."""

    has_examples: Tensor
    """Whether each class was in the training set. No other class is predicted."""

    def __init__(
        self, backbone: PretrainedWeights, class_count: int, pretrained: bool, config: ModelConfig = DEFAULT_CONFIG
    ) -> None:
        super().__init__()
        self.config, self.normalisation = config, backbone.normalisation
        stages: Any = timm.create_model(backbone.architecture, features_only=True, out_indices=(1, 2, 3))
        if pretrained:
            load_pretrained_tensors(index_tensors(stages), backbone)
        # Freezing the first stage saves a third of a step. Some networks keep stages after the third,
        # and data-parallel workers would wait for those gradients.
        with torch.enable_grad():
            maps = stages.eval()(torch.zeros(1, 3, config.refiner.crop_side, config.refiner.crop_side))
            set_trainable_parameters(stages.train(), maps, maps[:1])
        self.stages, channels = stages, stages.feature_info.channels()
        self.lateral = nn.ModuleList(nn.Conv2d(c, _WIDTH, 1) for c in channels)
        self.edge_head = nn.Sequential(
            nn.ReLU(), nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1), nn.ReLU(), nn.Conv2d(_WIDTH, 4, 1)
        )
        self.appearance_head = nn.Linear(channels[-1] * _GRID**2, class_count)
        self.aspect_head = nn.Sequential(nn.Linear(1, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, class_count))
        self.register_buffer("has_examples", torch.ones(class_count, dtype=torch.bool))
        nn.init.zeros_(self.appearance_head.weight)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor, log_aspects: Tensor) -> tuple[Tensor, Tensor]:
        """Return xyxy (N, 4), from 0 to 1 in each crop of `pixels` (N, 3, side, side), and logits (N, classes)."""
        config, pixels = self.config.refiner, convert_normalisation(pixels, self.normalisation)
        with autocast():
            stages = self.stages(pixels.contiguous(memory_format=torch.channels_last))
            maps = [lateral(stage) for lateral, stage in zip(self.lateral, stages, strict=True)]
            merged = sum(F.interpolate(m, maps[0].shape[2:], mode="bilinear") for m in maps[1:]) + maps[0]
            heatmaps = self.edge_head(merged).float()
        left, top, right, bottom = heatmaps.unbind(dim=1)
        profiles = torch.stack([left.logsumexp(1), top.logsumexp(2), right.logsumexp(1), bottom.logsumexp(2)], dim=1)
        positions = torch.linspace(0, 1, profiles.shape[2], device=pixels.device)
        # A Gaussian prior keeps each edge near that of the input box.
        expected = 0.5 + (torch.arange(4, device=pixels.device)[:, None] // 2 - 0.5) / config.crop_context
        edges = (profiles - ((positions - expected) / config.edge_prior_width) ** 2).softmax(dim=2) @ positions

        appearance = F.interpolate(stages[-1].float(), _GRID, mode="bilinear").flatten(1)
        appearance = F.dropout(F.layer_norm(appearance, appearance.shape[1:]), 0.3, self.training)
        logits = config.appearance_logit_scale * self.appearance_head(appearance)
        logits = logits + self.aspect_head(config.log_aspect_scale * log_aspects[:, None])
        return edges, logits if self.training else logits.masked_fill(~self.has_examples, -1e4)

    @torch.no_grad()
    def refine(self, images: list[Tensor], boxes: list[BoxTensors], flip_pass: bool) -> list[BoxTensors]:
        """Relocalise and rescore `boxes` (normalised, on the CPU) in `images` from `prepare_padded_image`.

        With `flip_pass`, a horizontally flipped pass runs first, and the IoU of the two passes scales the score.
        """
        config = self.config
        selections = [_select_objects(image_boxes, len(self.has_examples), config) for image_boxes in boxes]
        selected, class_scores, unrefined = zip(*selections, strict=True)
        counts, start, scores = [xyxy.shape[0] for xyxy in selected], torch.cat(selected), torch.cat(class_scores)
        quality = scores.sum(dim=1).clamp(max=1)
        if flip_pass:
            start, _ = self._run_pass(images, start, counts, flip=True)
        xyxy, probabilities = self._run_pass(images, start, counts, flip=False)
        if flip_pass:
            iou = ops.box_iou(start[:, None], xyxy[:, None])[:, 0, 0]
            quality = (quality * iou) ** config.refiner.calibration_exponent
            xyxy = (start + xyxy) / 2
        scores = torch.lerp(F.normalize(scores, p=1, dim=1), probabilities, config.refiner.class_weight)
        by_image = zip(*(_split_by_image(column, counts) for column in (xyxy, quality, scores)), unrefined, strict=True)
        return [_build_candidates(config, *columns).concat(low_score) for *columns, low_score in by_image]

    def _run_pass(self, images: list[Tensor], unit_xyxy: Tensor, counts: list[int], flip: bool) -> tuple[Tensor, ...]:
        """Return new boxes and their class probabilities. Image i has the next `counts[i]` rows of `unit_xyxy`."""
        windows = expand_boxes(unit_xyxy, self.config.refiner.crop_context)
        batches = _iter_batches(images, windows, counts, self.config.refiner.crop_side)
        outputs = [self(pixels.flip(3) if flip else pixels, log_aspects) for pixels, log_aspects in batches]
        edges, logits = (torch.cat(column).cpu() for column in zip(*outputs, strict=True))
        if flip:
            edges = torch.stack([1 - edges[:, 2], edges[:, 1], 1 - edges[:, 0], edges[:, 3]], dim=1)
        xyxy = (windows[:, :2].repeat(1, 2) + edges * (windows[:, 2:] - windows[:, :2]).repeat(1, 2)).clamp(0, 1)
        is_box = (xyxy[:, 2:3] > xyxy[:, :1]) & (xyxy[:, 3:] > xyxy[:, 1:2])
        return torch.where(is_box, xyxy, unit_xyxy), logits.softmax(dim=1)


def _iter_batches(images: list[Tensor], windows: Tensor, counts: list[int], side: int) -> Iterator[list[Tensor]]:
    """The crops and their log aspects. Only one batch of pixels is in memory at a time."""
    by_image = zip(images, _split_by_image(windows, counts), strict=True)
    log_aspects = torch.cat([crops.compute_log_aspects(image, boxes) for image, boxes in by_image])
    windows, log_aspects = windows.to(images[0].device), log_aspects.to(images[0].device, non_blocking=True)
    if torch.compiler.is_exporting():
        # A traced graph has one image, and cannot have a varying number of batches.
        yield [crops.crop_regions(images[0], windows, side), log_aspects]
        return
    spans = list(pairwise([0, *accumulate(counts)]))
    for start in range(0, len(windows), _BATCH_SIZE):
        end = start + _BATCH_SIZE
        pixels = [
            crops.crop_regions(image, windows[max(first, start) : min(last, end)], side)
            for image, (first, last) in zip(images, spans, strict=True)
            if first < end and last > start
        ]
        yield [torch.cat(pixels), log_aspects[start:end]]


def _split_by_image(rows: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """Splitting by a traced count cannot be exported, and a graph has only one image."""
    return rows.split(counts) if len(counts) > 1 else [rows]


def _select_objects(boxes: BoxTensors, class_count: int, config: ModelConfig) -> tuple[Tensor, Tensor, BoxTensors]:
    """Return the boxes and class scores of the objects that reach `min_quality`, and the other candidates."""
    xyxy, scores = _merge_duplicates(boxes.append_placeholder(), class_count, config.refiner.nms_iou)
    # The top object is always refined, as some operators reject empty tensors.
    mask = (scores.sum(dim=1) >= config.refiner.min_quality) | (torch.arange(scores.shape[0]) == 0)
    selected = xyxy[mask]
    torch._check(selected.shape[0] >= 1)
    return selected, scores[mask], BoxTensors.from_class_scores(xyxy[~mask], scores[~mask], config.candidates)


def _build_candidates(config: ModelConfig, xyxy: Tensor, quality: Tensor, probabilities: Tensor) -> BoxTensors:
    kept = apply_nms(xyxy, quality, config.refiner.nms_iou)
    return BoxTensors.from_class_scores(xyxy[kept], (quality[:, None] * probabilities)[kept], config.candidates)


def _merge_duplicates(boxes: BoxTensors, class_count: int, nms_iou: float) -> tuple[Tensor, Tensor]:
    """Merge overlapping candidates into one box with a score for each class, by descending score."""
    xyxy = boxes.xyxy[apply_nms(boxes.xyxy, boxes.score, nms_iou)]
    class_scores = (boxes.class_id[:, None] == torch.arange(class_count)) * boxes.score[:, None]
    best_iou = map_chunks(lambda chunk: ops.box_iou(xyxy, chunk).amax(dim=0), boxes.xyxy, row_elements=xyxy.shape[0])

    def sum_scores(objects: Tensor) -> Tensor:
        iou: Tensor = ops.box_iou(objects, boxes.xyxy)
        return ((iou == best_iou) & (iou > nms_iou)).float() @ class_scores

    return xyxy, map_chunks(sum_scores, xyxy, row_elements=boxes.xyxy.shape[0])
