"""Image crops around boxes: the refiner's input. `unit_*` coordinates are normalised to 0 to 1."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchvision import ops

from gramsld_ray.config.model_config import RefinerConfig
from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.encoder import normalised
from gramsld_ray.detectors.hardware import stack_on_device
from gramsld_ray.detectors.layers.pooling import expand_boxes

_PATCH_SIDE = 126
_PATCH_CONTEXT = 2.2
_JITTER = 0.08

CropBatch = tuple[Tensor, Tensor, Tensor]


def compute_required_pixels(unit_boxes: Detections, input_size: int, config: RefinerConfig) -> int:
    """Return the pixel count to decode an image at, so that the smallest of `unit_boxes` fills a crop."""
    required = config.crop_side**2 / max(float(unit_boxes.area.min(initial=1)), 1e-9)
    return round(max(min(required, config.max_decoded_pixels), input_size**2))


def prepare_padded_image(rgb: NDArray[np.uint8] | Tensor) -> Tensor:
    """Normalise `rgb` (H, W, 3) and zero-pad it to (1, 3, H + 2, W + 2).

    RoIAlign drops to zero at the border; the padding makes a crop continuous in its window.
    """
    return F.pad(normalised(stack_on_device([torch.as_tensor(rgb)])), (1, 1, 1, 1)).contiguous()


def crop_regions(image: Tensor, unit_windows: Tensor, side: int) -> Tensor:
    """Resample `unit_windows` (N, 4), which may exceed the padded `image`, to (N, 3, `side`, `side`)."""
    size = torch.stack([unit_windows.new_full((), image.shape[axis] - 2) for axis in (3, 2, 3, 2)])
    return ops.roi_align(image, [unit_windows * size + 1], side, aligned=True)


def compute_log_aspects(image: Tensor, unit_xyxy: Tensor) -> Tensor:
    """Return log(width / height) in pixels, (N,), of `unit_xyxy` (N, 4) in the padded `image`."""
    width, height = ((unit_xyxy[:, 2 + axis] - unit_xyxy[:, axis]) * (image.shape[3 - axis] - 2) for axis in (0, 1))
    return (width.clamp(min=1e-3) / height.clamp(min=1e-3)).log()


def extract_patches(rgb: NDArray[np.uint8], unit_boxes: Detections) -> tuple[Tensor, Tensor]:
    """Return a patch around each of `unit_boxes` that contains all its training crops, and its log aspect."""
    image = prepare_padded_image(rgb)
    xyxy = torch.tensor(unit_boxes.xyxy).float().to(image.device, non_blocking=True)
    return crop_regions(image, expand_boxes(xyxy, _PATCH_CONTEXT), _PATCH_SIDE).half(), compute_log_aspects(image, xyxy)


def sample_training_crops(patches: Tensor, log_aspects: Tensor, flip: bool, config: RefinerConfig) -> CropBatch:
    """Return a crop around a jittered box in each of `patches`, that box's log aspect, and the target box.

    The target is xyxy, from 0 to 1 in the crop. With `flip`, half the crops are flipped horizontally.
    """
    count, device = len(patches), patches.device
    target_xyxy = expand_boxes(torch.arange(4, device=device) // 2 * 1.0, 1 / _PATCH_CONTEXT)
    spread = _JITTER * (0.4 + 0.8 * torch.rand(count, 1, device=device))
    jitter = (spread * torch.randn(count, 4, device=device)).clamp(-0.22, 0.22) / _PATCH_CONTEXT
    windows = expand_boxes(target_xyxy + jitter, config.crop_context)
    size = windows[:, 2:] - windows[:, :2]
    edges = (target_xyxy - windows[:, :2].repeat(1, 2)) / size.repeat(1, 2)

    patches = patches.float()
    if flip:
        # The target box is centred, so the flip does not move it.
        patches = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, patches.flip(3), patches)
    regions = torch.column_stack([torch.arange(count, device=device), windows])
    crops = ops.roi_align(patches, regions, config.crop_side, _PATCH_SIDE, sampling_ratio=1, aligned=True)
    return _jitter_colour(crops), log_aspects + (size[:, 0] / size[:, 1]).log(), edges


def _jitter_colour(crops: Tensor) -> Tensor:
    """Jitter each crop separately, on normalised values, in which black is about -2."""
    gain, contrast, saturation = (0.5 * torch.rand(3, len(crops), 1, 1, 1, device=crops.device) - 0.25).exp()
    return ((torch.lerp(crops.mean(dim=1, keepdim=True), crops, saturation) * contrast + 2) * gain - 2).clamp(-2.1, 2.6)
