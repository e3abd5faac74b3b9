"""Counts and example images of the automatic labels, in one pass and constant memory."""

import heapq
import random
from collections import Counter, defaultdict

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.evaluation.novelty import OUTLIER_THRESHOLD


class TopImages:
    """The `count` images with the highest keys."""

    def __init__(self, count: int = 4) -> None:
        self._count = count
        self._heap: list[tuple[float, str, LabelledImage]] = []

    def add(self, key: float, image: LabelledImage) -> None:
        push = heapq.heappush if len(self._heap) < self._count else heapq.heappushpop
        push(self._heap, (key, image.name, image))

    @property
    def images(self) -> list[LabelledImage]:
        return [image for *_, image in sorted(self._heap, reverse=True)]


class LabelStatistics:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.boxes: Counter[int] = Counter()
        self.outlier_image_count = 0
        """Images with an object that is dissimilar to all labelled ones."""
        self.typical, self.doubtful, self.outliers = TopImages(8), TopImages(8), TopImages()
        self.by_class: defaultdict[int, TopImages] = defaultdict(TopImages)
        self._rng = random.Random(0)

    def add(self, image: LabelledImage, uncertainty: float, outlier: Detections) -> None:
        class_ids = image.boxes.class_id.tolist()
        self.statuses[image.status] += 1
        self.boxes.update(class_ids)
        self.typical.add(self._rng.random(), image)
        self.doubtful.add(uncertainty, image)
        for class_id in dict.fromkeys(class_ids):
            self.by_class[class_id].add(self._rng.random(), image)
        if len(outlier) and outlier.score[0] >= OUTLIER_THRESHOLD:
            self.outlier_image_count += 1
            self.outliers.add(outlier.score[0], LabelledImage(image.name, image.size_wh, outlier, ""))
