"""The input size that the labelled boxes need."""

from collections.abc import Iterable

import numpy as np

from gramsld_ray.data.labelled_images import LabelledImage

DEFAULT_INPUT_SIZE = 291
"""The side of a square with the area of 336 × 252 pixels."""

_MAX_SIZE = 550
# Another size costs another pass over the pool, so the default applies unless boxes are clearly small.
_MIN_BOX_PIXELS = 24
_TARGET_BOX_PIXELS = 38


def choose_input_size(images: Iterable[LabelledImage]) -> int:
    """Return the input size, in pixels, at which √area of 75% of the boxes in `images` is large enough."""
    area_fractions = [image.boxes.objects.area / np.prod(image.size_wh) for image in images]
    if not any(map(len, area_fractions)):
        return DEFAULT_INPUT_SIZE
    quartile = np.sqrt(np.quantile(np.concatenate(area_fractions), 0.25))
    if quartile * DEFAULT_INPUT_SIZE >= _MIN_BOX_PIXELS:
        return DEFAULT_INPUT_SIZE
    # Coarse steps, so that a few more labels rarely change the size.
    return min(50 * round(_TARGET_BOX_PIXELS / quartile / 50), _MAX_SIZE)
