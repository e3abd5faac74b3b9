"""Active selection: the images whose objects resemble many objects that the detector is uncertain about."""

import numpy as np
from sklearn.preprocessing import normalize

from gramsld_ray.method.arrays import Floats, Indices, Mask
from gramsld_ray.method.key_samples import allocate_quotas

_SIMILARITY_SCALE = 0.3
# The cost is quadratic in the size of a group, so a large pool is split.
_GROUP_IMAGES = 1500
_MAX_LABELLED_OBJECTS = 10_000
_CONFIDENT_SCORE = 0.87
_MIN_UNCERTAINTY = 0.02


def compute_object_uncertainties(presence: Floats, confidence: Floats) -> Floats:
    """High for an object with a high `presence` score whose best class has a low `confidence`; both are (N,)."""
    return np.minimum(presence / _CONFIDENT_SCORE, 1 - confidence / _CONFIDENT_SCORE).clip(min=_MIN_UNCERTAINTY)


def select_by_informativeness(
    descriptors: Floats, weights: Floats, images: Indices, is_labelled: Mask, budget: int
) -> Indices:
    """Return `budget` indices of images that are not `is_labelled`, by greedy weighted facility location.

    `descriptors`, `weights` and `images` have a row for each object. An object's coverage is its highest similarity to
    an object in a labelled or selected image.
    """
    points = normalize(descriptors - descriptors.mean(axis=0))
    unlabelled = np.flatnonzero(~is_labelled)
    count = -(-len(unlabelled) // _GROUP_IMAGES)
    groups = [unlabelled[start::count] for start in range(count)]
    is_selected = is_labelled.copy()
    for group, quota in zip(groups, allocate_quotas([len(group) for group in groups], budget), strict=True):
        rows = np.isin(images, group)
        objects, object_images, object_weights = points[rows], images[rows], weights[rows].astype(np.float32)
        covered = np.flatnonzero(is_selected[images])
        coverage = _compute_similarity(objects, points[covered[:: len(covered) // _MAX_LABELLED_OBJECTS + 1]])
        image_coverage = np.array([_compute_similarity(objects, objects[object_images == image]) for image in group])
        for _ in range(quota):
            best = np.where(is_selected[group], -1, (image_coverage - coverage).clip(min=0) @ object_weights).argmax()
            coverage, is_selected[group[best]] = np.maximum(coverage, image_coverage[best]), True
    return np.flatnonzero(is_selected & ~is_labelled)


def _compute_similarity(points: Floats, others: Floats) -> Floats:
    """The similarity, from 0 to 1, of each of `points` to the nearest of `others`."""
    return np.asarray(np.exp(((others @ points.T).max(axis=0, initial=-1) - 1) / _SIMILARITY_SCALE))
