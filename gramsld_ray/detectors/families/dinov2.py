"""The default detector: on frozen features, each branch has a class-agnostic box head and a separate classifier.

All boxes train the box head, so two or three examples suffice for a class. The branches share no layer, and only the
first reads the earliest map, so that their errors differ.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops

from gramsld_ray.config.families import FAMILIES
from gramsld_ray.config.model_config import BranchConfig, ModelConfig
from gramsld_ray.detectors.base import BoxTensors, BranchDetections, Detector, DetectorConfig, Losses
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers import dense
from gramsld_ray.detectors.layers.chunking import map_chunks
from gramsld_ray.detectors.layers.matching import pad_targets
from gramsld_ray.detectors.layers.pooling import expand_boxes, pool_strips

_WIDTH = 64
_JITTER = 0.08
_INITIAL_FRACTION = 2 / 3


def _build_conv_block(channels: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, _WIDTH, kernel, padding=kernel // 2), nn.GroupNorm(8, _WIDTH), nn.SiLU())


class _BoxClassifier(nn.Module):
    """A class-balanced linear classifier on the last block's features, pooled inside a box.

    Pseudo-labels reinforce its errors, and a similar class soon absorbs one with a single example. So its weights after
    training on human labels are saved, and have an ensemble weight of 2/3.
    """

    class_counts: Tensor
    feature_sum: Tensor
    initial_weight: Tensor
    initial_fraction: Tensor

    def __init__(self, channels: int, class_count: int, config: BranchConfig, logit_scale: float) -> None:
        super().__init__()
        self.config, self.logit_scale, strips = config, logit_scale, config.strip_count
        self.weight = nn.Parameter(torch.zeros(class_count, channels * strips))
        self.register_buffer("class_counts", torch.zeros(class_count))
        self.register_buffer("feature_sum", torch.zeros(channels * strips))
        self.register_buffer("initial_weight", torch.zeros(class_count, channels * strips))
        self.register_buffer("initial_fraction", torch.zeros(()))

    def save_initial_weight(self) -> None:
        if not self.initial_fraction:
            self.initial_weight.copy_(self.weight.detach())
            self.initial_fraction.fill_(_INITIAL_FRACTION)

    def pool(self, maps: Tensor, xyxy: Tensor) -> Tensor:
        return pool_strips(maps, expand_boxes(xyxy, self.config.box_scale), self.config.strip_count).flatten(0, 1)

    def _compute_logits(self, features: Tensor, weight: Tensor) -> Tensor:
        centred = F.normalize(features - self.feature_sum / self.class_counts.sum().clamp(min=1), dim=1)
        return self.logit_scale * F.linear(F.dropout(centred, 0.3, self.training), weight)

    def compute_loss(self, features: Tensor, class_ids: Tensor, is_object: Tensor) -> Tensor:
        """Cross-entropy of `features` (N, C). `is_object` (N,) is 1 for an object, and 0 for any other row."""
        self.class_counts.index_add_(0, class_ids, is_object)
        self.feature_sum += is_object @ features
        # Logit adjustment: with the class frequencies added in training, the weights favour no class.
        logits = self._compute_logits(features, self.weight) + (self.class_counts + 1).log()
        return F.cross_entropy(logits, class_ids, reduction="none") @ is_object / is_object.sum().clamp(min=1)

    def predict(self, features: Tensor) -> Tensor:
        """Return probabilities (N, classes). A class without training examples has probability 0."""
        logits = (self._compute_logits(features, weight) for weight in (self.weight, self.initial_weight))
        latest, initial = (values.masked_fill(self.class_counts == 0, -1e4).softmax(dim=1) for values in logits)
        return latest + self.initial_fraction * (initial - latest)


class _Dinov2Branch(nn.Module):
    def __init__(self, detector_config: DetectorConfig, branch: BranchConfig) -> None:
        super().__init__()
        width, self.config = detector_config.backbone.width_and_patch[0], detector_config.config
        self.channels = branch.map_count * width
        layers = _build_conv_block(self.channels, 1), *(_build_conv_block(_WIDTH, 3) for _ in range(3))
        self.tower = nn.Sequential(nn.Dropout2d(0.15), *layers)
        self.box_head = nn.Linear(_WIDTH, dense.OUTPUTS)
        self.class_head = _BoxClassifier(width, detector_config.class_count, branch, self.config.dense.logit_scale)
        nn.init.normal_(self.box_head.weight, std=0.01)
        self.box_head.bias.data = torch.tensor([-3.0, 0, 0, 0, 0]).repeat(dense.SPLIT**2)

    def forward(self, maps: Tensor) -> Tensor:
        """Return the branch's features, D1 or D2."""
        return cast(Tensor, self.tower(maps[..., -self.channels :].contiguous().permute(0, 3, 1, 2)))

    def locate(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return dense.decode_points(self.box_head(features.permute(0, 2, 3, 1).float()), self.config.dense)

    def detect(self, maps: Tensor, features: Tensor) -> list[BoxTensors]:
        """Return each image's normalised boxes. Decoding runs on the CPU: on a GPU, launch latency would dominate."""
        logits, predicted = (output.cpu() for output in self.locate(features))
        decoded = (dense.decode_boxes(logits[i], predicted[i], self.config.dense) for i in range(len(maps)))
        boxes, qualities = zip(*decoded, strict=True)
        padded = nn.utils.rnn.pad_sequence(list(boxes), batch_first=True) if len(boxes) > 1 else boxes[0][None]
        scores = self.class_head.predict(self.class_head.pool(maps, padded.to(maps.device))).cpu()
        cells = torch.stack([padded.new_full((), maps.shape[axis]) for axis in (2, 1, 2, 1)])
        return [
            _build_candidates(xyxy / cells, quality, scores.narrow(0, i * padded.shape[1], xyxy.shape[0]), self.config)
            for i, (xyxy, quality) in enumerate(zip(boxes, qualities, strict=True))
        ]


def _build_candidates(xyxy: Tensor, quality: Tensor, probabilities: Tensor, config: ModelConfig) -> BoxTensors:
    """`xyxy` is sorted by quality. A box that overlaps a better one of its class is penalised as a likely part."""
    ranks = torch.arange(xyxy.shape[0])

    def compute_max_overlap(boxes: Tensor, box_probabilities: Tensor, box_ranks: Tensor) -> Tensor:
        overlap = ops.box_iou(boxes, xyxy) * (box_ranks[:, None] > ranks) * (box_probabilities @ probabilities.T)
        # The padding gives an image without boxes a maximum too.
        return F.pad(overlap, (0, 1)).amax(dim=1)

    overlap = map_chunks(compute_max_overlap, xyxy, probabilities, ranks, row_elements=xyxy.shape[0])
    quality = quality * (1 - config.dense.overlap_penalty * (overlap - config.dense.free_overlap).clamp(min=0))
    return BoxTensors.from_class_scores(xyxy.clamp(0, 1), quality[:, None] * probabilities, config.candidates)


class FrozenDinov2(Detector):
    """Its inputs are the encoder's maps, (B, rows, columns, 3C)."""

    reads_pixels = FAMILIES["dinov2"].reads_pixels

    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__()
        branch_configs = detector_config.config.dense.branches[: detector_config.branches]
        self.branches = nn.ModuleList(_Dinov2Branch(detector_config, branch) for branch in branch_configs)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def go_on(self) -> None:
        for branch in self.branches:
            cast(_Dinov2Branch, branch).class_head.save_initial_weight()

    def _run_towers(self, inputs: Tensor) -> list[tuple[_Dinov2Branch, Tensor]]:
        with autocast():
            maps = inputs[..., : 2 * inputs.shape[3] // 3]
            maps = maps if torch.is_autocast_enabled(inputs.device.type) else maps.float()
            return [(branch, branch(maps)) for branch in self.branches if isinstance(branch, _Dinov2Branch)]

    def losses(self, inputs: Tensor, targets: list[BranchDetections]) -> tuple[Losses, tuple[Tensor, Tensor]]:
        outputs, losses = self._run_towers(inputs), Losses()
        row_count = max(len(boxes) for pair in targets for boxes in pair)
        for number, (branch, features) in enumerate(outputs, start=1):
            padded = pad_targets([pair[number - 1] for pair in targets], inputs, row_count)
            object_loss, box_loss = dense.compute_dense_losses(*branch.locate(features), padded)
            # In inference the classifier gets predicted boxes, which are inexact.
            xyxy = padded.xyxy + _JITTER * torch.randn_like(padded.xyxy) * (padded.xyxy - padded.xyxy.roll(2, dims=2))
            pooled = branch.class_head.pool(inputs, xyxy)
            class_ids, is_object = padded.class_id.flatten(), padded.is_object.flatten().float()
            class_loss = branch.class_head.compute_loss(pooled, class_ids, is_object)
            losses |= {f"object{number}": object_loss, f"box{number}": box_loss, f"class{number}": class_loss}
        return losses, (outputs[0][1], outputs[-1][1])

    @torch.no_grad()
    def detect(self, inputs: Tensor) -> list[BranchDetections]:
        results = [branch.detect(inputs, features) for branch, features in self._run_towers(inputs)]
        return [(a.to_detections(), b.to_detections()) for a, b in zip(results[0], results[-1], strict=True)]

    def trace(self, inputs: Tensor) -> list[BoxTensors]:
        results = [branch.detect(inputs, features)[0] for branch, features in self._run_towers(inputs)]
        return [results[0], results[-1]]
