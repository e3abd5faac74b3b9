"""Checks on a label source as a whole: files that contradict each other, and unedited suggestions."""

import numpy as np

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.messages import WarningCollector, truncate_text
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.dispatch import read_source
from gramsld_ray.datasets.name_matching import NameIndex
from gramsld_ray.errors import GramsldError

_TOLERANCE_PIXELS = 0.02
"""CVAT rounds coordinates to two decimals."""


class SourceImages:
    """The images of one directory or zip. Its files have no meaningful order, so none can override another."""

    def __init__(self) -> None:
        self.images: dict[str, LabelledImage] = {}
        self._files: dict[str, str] = {}

    def add(self, image: LabelledImage, file: str) -> None:
        previous = self.images.setdefault(image.name, image)
        previous_file = self._files.setdefault(image.name, file)
        if previous is not image and not _have_equal_boxes(previous.boxes, image.boxes):
            raise GramsldError(
                f"{previous_file} and {file} have different boxes for {truncate_text(image.name)}; "
                "remove the outdated file, or give the two separately with the correction last."
            )


def read_suggested_names(package: Location, index: NameIndex) -> set[str]:
    """The names in `index` of the images that have suggested boxes in `package`."""
    if not (file := package / "annotations.xml").is_file():
        return set()
    try:
        (suggestions,) = read_source(file, WarningCollector())
        matches = index.match([image.name for image in suggestions.images if len(image.boxes)], str(file))
    except GramsldError:
        return set()
    return {match.name for match in matches.values()}


def check_suggestions_edited(labels: Labels, package: Location, source: str) -> None:
    """Raise if `labels` repeat the suggestions for every image in `package`, as after an import and an export.

    One changed image is enough: an annotator leaves correct suggestions as they are.
    """
    file = package / "annotations.xml"
    if not labels.images or not file.is_file():
        return
    try:
        (suggestions,) = read_source(file, WarningCollector())
        matches = NameIndex(labels.images).match([image.name for image in suggestions.images], str(file))
    except GramsldError:
        # The user can edit or damage the package, and its suggestions are then unknown.
        return
    suggested = {matches[image.name].name: image.boxes for image in suggestions.images if image.name in matches}
    expected_count = sum(bool(len(image.boxes)) for image in suggestions.images)
    if suggested.keys() != labels.images.keys() or not 0 < expected_count == sum(map(bool, suggested.values())):
        return
    class_ids = np.array([labels.classes.index(name) if name in labels.classes else -1 for name in suggestions.classes])
    for name, boxes in suggested.items():
        expected = Detections.of(boxes.xyxy, class_ids[boxes.class_id], ignore=boxes.ignore)
        if not _have_equal_boxes(expected.clip(labels.images[name].size_wh), labels.images[name].boxes):
            return
    raise GramsldError(
        f"{source} repeats the automatic boxes of {package} in all {len(suggested)} images, so it holds no human "
        "labels. Export it after correcting them. If you checked every image and all are correct, confirm that by "
        "converting the file with `gramsld convert --to coco`, and give the result."
    )


def _have_equal_boxes(first: Detections, second: Detections) -> bool:
    """Compare without regard to order or scores."""
    if len(first) != len(second):
        return False
    unmatched = np.ones(len(second), np.bool_)
    for xyxy, class_id, ignore in zip(first.xyxy, first.class_id, first.ignore, strict=True):
        is_close = (np.abs(second.xyxy - xyxy) <= _TOLERANCE_PIXELS).all(axis=1)
        is_equal = unmatched & is_close & (second.class_id == class_id) & (second.ignore == ignore)
        if not is_equal.any():
            return False
        unmatched[is_equal.argmax()] = False
    return True
