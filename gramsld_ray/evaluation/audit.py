"""Audits: random samples of automatic labels, saved by `review` and scored against the annotator's corrections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.storage import Location
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.comparison import count_matches
from gramsld_ray.evaluation.intervals import Estimate
from gramsld_ray.runs.class_table import ClassTable
from gramsld_ray.runs.directory import FORMAT_VERSION, RunDirectory, read_versioned, write_json

_MIN_RETURNED_FRACTION = 0.9
# The stored key of each `Provenance` attribute, in summary.json and in audit files.
_PROVENANCE_KEYS = {
    "model": "model",
    "labelled_count": "labelled",
    "setup_digest": "setup",
    "step": "step",
    "revision": "revision",
}


@dataclass(frozen=True)
class Provenance:
    """The model and the inputs that produced a set of automatic labels."""

    model: str
    """A short digest of the weights and the thresholds."""
    labelled_count: int
    """The number of human-labelled training images."""
    setup_digest: str
    """A digest of the images and the settings."""
    step: str
    """The stored pool pass that holds the labels."""
    revision: int = 0
    """The annotation store's revision at which the model's class names were current."""

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `serialise`. Format 1 has no `revision`."""
        return cls(**{name: stored[key] for name, key in _PROVENANCE_KEYS.items() if key in stored})

    def serialise(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _PROVENANCE_KEYS.items()}


@dataclass(frozen=True)
class Audit:
    provenance: Provenance
    estimate: Estimate
    sample_size: int
    """The number of sampled images; `estimate` covers those that were returned."""
    requested_count: int
    """The number of images in the review: the sample and the most uncertain images."""

    @property
    def is_complete(self) -> bool:
        """Whether enough of the sample was returned. Omitted images may be the hard ones."""
        return self.estimate.images >= _MIN_RETURNED_FRACTION * self.sample_size

    def applies_to(self, provenance: Provenance) -> bool:
        """Whether `provenance` differs from the audited one only by the labels that this review requested."""
        added_count = provenance.labelled_count - self.provenance.labelled_count
        has_same_setup = provenance.setup_digest == self.provenance.setup_digest
        return self.is_complete and has_same_setup and 0 <= added_count <= self.requested_count

    def __str__(self) -> str:
        returned = "" if self.estimate.images == self.sample_size else f"{self.estimate.images} of "
        return (
            f"Audit of {returned}{self.sample_size} random images: {self.estimate}. It describes the labels of model "
            f"{self.provenance.model}, which had learnt from {self.provenance.labelled_count} labelled images "
            "and none of these."
        )


def sample_review_rows(
    uncertainties: NDArray[np.float64], audit: int, doubtful: int, seed: int
) -> tuple[NDArray[np.intp], ...]:
    """Sorted row indices of `audit` random images, and of the `doubtful` most uncertain other images.

    The audit is sampled first, or it would exclude the hard images.
    """
    shuffled = np.random.default_rng(seed).permutation(len(uncertainties))
    rest = shuffled[audit:]
    return np.sort(shuffled[:audit]), np.sort(rest[np.argsort(-uncertainties[rest], kind="stable")[:doubtful]])


def save_audit(
    run: RunDirectory, provenance: Provenance, classes: list[str], images: Sequence[LabelledImage], requested_count: int
) -> None:
    """Store the automatic labels of `images`, in normalised coordinates. Replaces an audit of the same step."""
    files = _list_audit_files(run)
    new_file = run.root / f"audit/{len(files) + 1:04}-{provenance.step}.json"
    header = {"format": FORMAT_VERSION, "origin": provenance.serialise(), "handed_out": requested_count}
    unit_boxes = {image.name: image.boxes.to_normalised(image.size_wh).to_lists() for image in images}
    target = next((file for file in files if provenance.step in file.name), new_file)
    write_json(target, header | {"classes": classes, "unit_boxes": unit_boxes})


def score_audits(run: RunDirectory, labels: Labels, class_table: ClassTable | None = None) -> list[Audit]:
    """Every audit of which any image is in `labels`, the oldest first. `class_table` gives later class changes."""
    audits = (_score_audit(file, labels, class_table or ClassTable()) for file in _list_audit_files(run))
    return [audit for audit in audits if audit.estimate.images]


def _list_audit_files(run: RunDirectory) -> list[Location]:
    directory = run.root / "audit"
    return [directory / entry.base_name for entry in directory.list_entries() if entry.extension == "json"]


def _score_audit(file: Location, labels: Labels, class_table: ClassTable) -> Audit:
    stored, counts = read_versioned(file), []
    try:
        provenance = Provenance.parse(stored["origin"])
        classes = class_table.extend_names(labels.classes, stored["classes"], provenance.revision)
        for name, lists in stored["unit_boxes"].items():
            if image := labels.images.get(name):
                boxes = Detections.of(**lists)
                boxes = class_table.translate_boxes(boxes, stored["classes"], provenance.revision, classes)
                counts.append(count_matches(boxes.to_pixels(image.size_wh), image.boxes))
        return Audit(provenance, Estimate.from_counts(counts), len(stored["unit_boxes"]), stored["handed_out"])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise GramsldError(f"The audit {file} is damaged; delete it to continue without it.") from None
