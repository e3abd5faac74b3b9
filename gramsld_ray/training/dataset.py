"""Derives training examples, validation examples and thresholds from the human labels."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.samples import Sample
from gramsld_ray.errors import GramsldError
from gramsld_ray.method.agreement import Thresholds
from gramsld_ray.method.cooccurrence import compute_paper_prior, compute_smoothed_prior, count_pairs
from gramsld_ray.method.pseudo_labels import sample_class_balanced

_MAX_AUGMENTATIONS_PER_IMAGE = 12
_VALIDATION_COUNT = 32
_MAX_REFINER_BOXES = 4000
_BASE_IMAGE_COUNT = 50


@dataclass(frozen=True)
class TrainingSet:
    """All boxes are normalised."""

    classes: list[str]
    examples: dict[Sample, Detections]
    """The labelled images and their augmentations."""
    validation_views: dict[Sample, Detections]
    """Augmentations that no round trains on."""

    @classmethod
    def from_labels(cls, labels: Labels, samples: list[Sample], settings: Settings) -> "TrainingSet":
        images = {
            sample: image.boxes.to_normalised(image.size_wh)
            for sample in samples
            if (image := labels.images.get(sample.name))
        }
        if not any(len(boxes.objects) for boxes in images.values()):
            raise GramsldError("None of the readable images has a labelled box to learn from.")

        def augment_images(originals: Iterable[Sample], indices: range) -> dict[Sample, Detections]:
            augmented = {}
            for original, index in product(originals, indices):
                sample = original.augment(index, settings.seed, settings.flip)
                assert sample.augmentation
                augmented[sample] = sample.augmentation.transform_boxes(images[original])
            return augmented

        train_count = min(math.ceil(settings.views / len(images)), _MAX_AUGMENTATIONS_PER_IMAGE)
        validation_images = list(images)[:: max(len(images) // _VALIDATION_COUNT, 1)]
        validation_count = min(math.ceil(_VALIDATION_COUNT / len(validation_images)), 2) if settings.keep_best else 0
        # Negative indices keep the validation augmentations apart from the training ones.
        validation = augment_images(validation_images, range(-1, -1 - validation_count, -1))
        return cls(labels.classes, images | augment_images(images, range(train_count)), validation)

    @property
    def images(self) -> dict[Sample, Detections]:
        return {sample: boxes for sample, boxes in self.examples.items() if not sample.augmentation}

    def split_folds(self, count: int, seed: int) -> list[set[str]]:
        """Split the labelled image names into at most `count` folds, stratified by each image's rarest class.

        The only image of a class is in no fold, so that every fold trains on that class.
        """
        classes = {sample.name: set(boxes.objects.class_id.tolist()) for sample, boxes in self.images.items()}
        frequency = Counter(class_id for ids in classes.values() for class_id in ids)
        rarest = {name: min(((frequency[c], c) for c in ids), default=(math.inf, 0)) for name, ids in classes.items()}
        shuffled = np.random.default_rng(seed).permutation(list(classes)).tolist()
        names = sorted((name for name in shuffled if rarest[name][0] > 1), key=rarest.__getitem__)
        return [set(names[fold::count]) for fold in range(min(count, len(names)))] if len(names) > 1 else []

    def hold_out(self, names: set[str]) -> "TrainingSet":
        """Return a training set in which the images `names` and their augmentations are the validation set."""
        held_out = {sample: boxes for sample, boxes in self.examples.items() if sample.name in names}
        remaining = {sample: boxes for sample, boxes in self.examples.items() if sample.name not in names}
        return TrainingSet(self.classes, remaining, held_out)

    def scale_step_count(self, steps: int) -> int:
        """Multiply `steps` by sqrt(labelled image count / 50), clipped to [1, 4]."""
        return round(steps * float(np.clip((len(self.images) / _BASE_IMAGE_COUNT) ** 0.5, 1, 4)))

    def build_thresholds(self, settings: Settings) -> Thresholds:
        prior = None
        if settings.cooccurrence != "off":
            counts = count_pairs(self.images.values(), len(self.classes))
            is_paper = settings.cooccurrence == "paper"
            prior = compute_paper_prior(counts) if is_paper else compute_smoothed_prior(counts, len(self.images))
            _override_prior(prior, settings.cooccurrence_matrix, self.classes)
        values = settings.get_values("delta_acc", "delta_iou", "rho", "rho_co", "ignore_doubtful")
        return Thresholds(prior=prior, **values)


def sample_refiner_boxes(images: Mapping[Sample, Detections], seed: int) -> dict[Sample, Detections]:
    """Select a class-balanced subset of `images` with about 4,000 objects, since a worker holds a crop of each."""
    objects = [(sample, boxes.objects) for sample, boxes in images.items() if len(boxes.objects)]
    rng, counts = np.random.default_rng(seed), np.array([len(boxes) for _, boxes in objects], dtype=np.intp)
    order, class_ids = rng.permutation(len(objects)), Detections.concat([boxes for _, boxes in objects]).class_id
    limit = max(_MAX_REFINER_BOXES * len(objects) // max(len(class_ids), 1), len(np.unique(class_ids)))
    kept = sample_class_balanced(np.repeat(np.arange(len(objects)), counts), class_ids, counts > 0, limit, rng)
    return dict(objects[row] for row in order[np.isin(order, kept)])


def _override_prior(prior: NDArray[np.float64], matrix: Mapping[str, Mapping[str, float]], classes: list[str]) -> None:
    for context, row in matrix.items():
        for name in (context, *row):
            if name not in classes:
                raise GramsldError(f"cooccurrence_matrix names {name!r}, which is not a class of the labels.")
        prior[classes.index(context), [*map(classes.index, row)]] = [*row.values()]
