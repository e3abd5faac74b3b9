"""The two measures by which Wang et al. (section 3.1) choose key samples. Images are uint8 RGB."""

import cv2
import numpy as np
from numpy.typing import NDArray

# The paper gives the numbers of bins but not their edges. These hues part red, orange, yellow, green, cyan,
# blue, violet and magenta; red wraps around 0°.
HUE_EDGES_DEGREES = (20, 40, 75, 155, 190, 270, 295, 330)
SATURATION_EDGES = (0.15, 0.4, 0.75)
VALUE_EDGES = (0.15, 0.4, 0.75)

# Enough pixels for 256 bins; it bounds the cost of a large image.
_SAMPLE_SIDE = 256

_LEVELS = np.arange(256)
# For each 8-bit level of H (in steps of 2°), S and V, its part of the bin number 16·h + 4·s + v.
_HUE_BINS = np.digitize(_LEVELS * 2, HUE_EDGES_DEGREES) % 8
_SATURATION_BINS, _VALUE_BINS = (np.digitize(_LEVELS / 255, edges) for edges in (SATURATION_EDGES, VALUE_EDGES))
_BIN_PARTS = np.dstack([16 * _HUE_BINS, 4 * _SATURATION_BINS, _VALUE_BINS]).astype(np.uint8)


def compute_hsv_histogram(rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the fraction of `rgb` (H, W, 3) in each of 8 hue × 4 saturation × 4 value bins, shape (128,)."""
    parts = cv2.LUT(cv2.cvtColor(_subsample(rgb), cv2.COLOR_RGB2HSV), _BIN_PARTS)
    bins = parts[..., 0] + parts[..., 1] + parts[..., 2]
    return (np.bincount(bins.ravel().astype(np.intp), minlength=128) / bins.size).astype(np.float32)


def compute_grey_entropy(rgb: NDArray[np.uint8]) -> float:
    """Eq. 2: −Σ p_j log p_j over the 256 grey levels of `rgb` (H, W, 3), in bits."""
    grey = cv2.cvtColor(_subsample(rgb), cv2.COLOR_RGB2GRAY)
    counts = np.bincount(grey.ravel().astype(np.intp))
    fractions = counts[counts > 0] / grey.size
    return float(fractions @ np.log2(1 / fractions))


def _subsample(rgb: NDArray[np.uint8]) -> cv2.typing.MatLike:
    # Nearest neighbour, as averaging would create new colours and lower the entropy.
    size_wh = min(rgb.shape[1], _SAMPLE_SIDE), min(rgb.shape[0], _SAMPLE_SIDE)
    return cv2.resize(rgb, size_wh, interpolation=cv2.INTER_NEAREST)
