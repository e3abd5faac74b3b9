"""The Gram loss, which pushes the two branches' features apart (Wang et al., section 3.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-3


def compute_gram_matrix(features: Tensor, normalise: bool = False) -> Tensor:
    """Algorithm 1: (B, C, C) from `features`, maps (B, C, H, W) or vectors (B, C), in float32.

    With `normalise` it is scale-invariant: a map gives its channels' correlations, and a vector is scaled to a mean
    square of 1.
    """
    channels = features.float().flatten(2) if features.dim() > 2 else features.float()[..., None]
    with torch.autocast(features.device.type, enabled=False):
        if normalise and features.dim() > 2:
            channels = F.normalize(channels - channels.mean(dim=2, keepdim=True), dim=2, eps=1e-3)
        elif normalise:
            channels = F.normalize(channels, dim=1) * channels.shape[1] ** 0.5
        return channels @ channels.mT


def compute_gram_loss(first: Tensor, second: Tensor, normalise: bool) -> Tensor:
    """Eq. 4: 1 / MSE(G1, G2) of the features `first` and `second`, with an ε that keeps it finite."""
    return 1 / (F.mse_loss(compute_gram_matrix(first, normalise), compute_gram_matrix(second, normalise)) + EPSILON)


def compute_total_loss(losses: dict[str, Tensor], alpha: float) -> Tensor:
    """Eqs. 3 and 5: each branch's classification and location losses, plus α × the loss named "gram"."""
    return torch.stack([alpha * loss if name == "gram" else loss for name, loss in losses.items()]).sum()
