"""Deformable R-FCN (Dai et al., 2017): the branches share proposals, and each has position-sensitive score maps."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from gramsld_ray.config.model_config import EndToEndConfig
from gramsld_ray.detectors.backbone import STRIDES
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.hardware import autocast
from gramsld_ray.detectors.layers.heads import WIDTH, BranchOutput, build_conv_block, compute_cell_centres
from gramsld_ray.detectors.layers.proposals import TwoStageDetector
from gramsld_ray.errors import GramsldError

_DEFORMED_LAYERS = 3
_LEVEL = 1
_BINS = 5


def _sample_bilinear(maps: Tensor, x: Tensor, y: Tensor, padding: str) -> Tensor:
    """Sample `maps` at `x` and `y`, in cells from the top left corner."""
    grid = torch.stack([x / maps.shape[3], y / maps.shape[2]], dim=-1) * 2 - 1
    return F.grid_sample(maps.float(), grid.nan_to_num(), padding_mode=padding, align_corners=False)


class DeformableConvolution(nn.Module):
    """A plain convolution whose taps move by learned offsets, which start at zero.

    It equals torchvision's `deform_conv2d`, which has no bfloat16 and takes four times as long on a CPU.
    """

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution
        geometry = {name: getattr(convolution, name) for name in ("kernel_size", "stride", "padding", "dilation")}
        self.offsets = nn.Conv2d(convolution.in_channels, 2 * math.prod(convolution.kernel_size), **geometry)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def _compute_tap_positions(self, axis: int, count: int, device: torch.device) -> Tensor:
        """Along `axis`, the undeformed kernel's positions for each of `count` outputs, flattened."""
        layer = self.convolution
        first = torch.arange(count, device=device) * layer.stride[axis] - int(layer.padding[axis]) + 0.5
        return (first[:, None] + torch.arange(layer.kernel_size[axis], device=device) * layer.dilation[axis]).flatten()

    def compute_offsets(self, maps: Tensor) -> Tensor:
        """Return the offsets in cells, divided by √fan-in to make an Adam step independent of the width."""
        return self.offsets(maps).float() / self.offsets.weight[0].numel() ** 0.5

    def forward(self, maps: Tensor) -> Tensor:
        layer, offsets = self.convolution, self.compute_offsets(maps)
        rows, columns = offsets.shape[2:]
        # Each output gets a separate patch of a larger map, so a convolution with stride = kernel size follows.
        dy, dx = offsets.unflatten(1, (*layer.kernel_size, 2)).permute(3, 0, 4, 1, 5, 2).flatten(4).flatten(2, 3)
        x = dx + self._compute_tap_positions(1, columns, maps.device)
        y = dy + self._compute_tap_positions(0, rows, maps.device)[:, None]
        patches = _sample_bilinear(maps, x, y, "zeros")
        return F.conv2d(patches, layer.weight, layer.bias, stride=layer.kernel_size, groups=layer.groups)


def pool_position_sensitive(maps: Tensor, rois: Tensor, offsets: Tensor | None = None, samples: int = 2) -> Tensor:
    """Pool `maps` (B, bins², C, H, W) in `rois` (B, R, 4), in cells, to (B, bins², C, R). Bin i reads map i.

    `offsets` (B, bins², 2, R) move each bin by a fraction of its region's size; torchvision's pooling has none.
    """
    bins = round(maps.shape[1] ** 0.5)
    in_bin = compute_cell_centres(samples, samples, maps.device) / samples - 0.5
    fractions = (compute_cell_centres(bins, bins, maps.device)[:, None, None] + in_bin) / bins
    if offsets is not None:
        fractions = fractions + offsets.mT[..., None, :]
    x, y = torch.lerp(rois[:, None, :, None, :2], rois[:, None, :, None, 2:], fractions).flatten(0, 1).unbind(dim=-1)
    return _sample_bilinear(maps.flatten(0, 1), x, y, "border").mean(dim=3).unflatten(0, maps.shape[:2])


class _RfcnBranch(nn.Module):
    def __init__(self, class_count: int, config: EndToEndConfig) -> None:
        super().__init__()
        self.config = config
        self.tower = build_conv_block()
        # For each bin: its offset, the background and the classes, and the box.
        self.score_maps = nn.Conv2d(WIDTH, _BINS**2 * (2 + 1 + class_count + 4), 1, bias=False)
        nn.init.zeros_(self.score_maps.weight)

    def forward(self, level: Tensor, rois: Tensor) -> BranchOutput:
        with autocast():
            features = self.tower(level)
        score_maps = self.score_maps(features.float()).unflatten(1, (_BINS**2, -1))
        in_cells, samples = rois / STRIDES[_LEVEL], self.config.roi_samples
        offsets = self.config.rfcn_offset_scale * pool_position_sensitive(score_maps[:, :, :2], in_cells, None, samples)
        bin_votes = pool_position_sensitive(score_maps[:, :, 2:], in_cells, offsets, samples)
        votes = self.config.rfcn_vote_scale * bin_votes.mean(dim=1).mT
        return BranchOutput(features, votes[..., :-4], votes[..., -4:], rois)


class DeformableRfcn(TwoStageDetector):
    """The pyramid brings the last stage to stride 16, where the paper dilates it: not every backbone can be dilated."""

    def __init__(self, detector_config: DetectorConfig) -> None:
        super().__init__(detector_config)
        # The backbone parametrises the layers that it trains.
        layers = [(name, layer) for name, layer in self.backbone.named_modules() if is_parametrized(layer)]
        convolutions = [(name, layer) for name, layer in layers if type_before_parametrizations(layer) is nn.Conv2d]
        spatial = [(name, layer) for name, layer in convolutions if min(layer.kernel_size) > 1]
        if not spatial:
            raise GramsldError(f"The backbone {self.backbone.weights.architecture} has no Conv2d to make deformable.")
        for name, layer in spatial[-_DEFORMED_LAYERS:]:
            self.backbone.set_submodule(name, DeformableConvolution(layer))
        self.branches = nn.ModuleList(_RfcnBranch(self.class_count, self.config) for _ in range(self.branch_count))

    def predict_regions(self, levels: list[Tensor], rois: Tensor) -> list[BranchOutput]:
        return [branch(levels[_LEVEL], rois) for branch in self.branches]
