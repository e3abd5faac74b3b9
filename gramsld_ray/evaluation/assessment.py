"""Grades the automatic labels from audits, cross-validation and pool statistics."""

from dataclasses import dataclass
from typing import Literal

from gramsld_ray.data.messages import format_names
from gramsld_ray.evaluation.audit import Audit, Provenance
from gramsld_ray.evaluation.intervals import Estimate

Grade = Literal["good", "uncertain", "poor", "none"]

MIN_BOXES_PER_CLASS = 5
_POOR_AGREEMENT, _GOOD_AGREEMENT = 0.6, 0.9
# Later batches of key images favour crowded ones, which can hold twice the pool's objects per image.
_MIN_DENSITY_RATIO = 0.4
_MIN_OUTLIER_FRACTION, _MIN_OUTLIER_IMAGES = 0.05, 3

_HEADLINES = {
    "good": "The automatic labels are good.",
    "uncertain": "The automatic labels may be usable; check them before you rely on them.",
    "poor": "The automatic labels are not good enough to use.",
    "none": "Every image has your labels, so there are no automatic ones to judge.",
}
_ADVICE = {
    "audit": "Measure the labels with a random audit, and correct the most doubtful images",
    "use": "Use the labels. To improve them further, correct the most doubtful images",
    "poor": "Label more images and run again. If that does not help, the objects may be too small or too varied "
    "for this detector",
    "none": "Use the detector on new images",
}


@dataclass(frozen=True)
class _GradeThresholds:
    """Bounds on the minimum of precision and recall: on its value, and on the ends of its interval."""

    good_value: float
    good_low: float
    poor_high: float

    def grade_estimate(self, estimate: Estimate) -> Grade:
        if estimate.get_minimum("high") < self.poor_high:
            return "poor"
        is_good = estimate.get_minimum("value") >= self.good_value and estimate.get_minimum("low") >= self.good_low
        return "good" if is_good else "uncertain"


_AUDIT_THRESHOLDS = _GradeThresholds(good_value=0.9, good_low=0.75, poor_high=0.85)
# The folds' detectors have fewer labels, a short training and no co-training, so they score lower.
_FOLD_THRESHOLDS = _GradeThresholds(good_value=0.7, good_low=0.55, poor_high=0.55)


@dataclass(frozen=True)
class QualitySignals:
    provenance: Provenance
    automatic: int
    """The number of automatically labelled images."""
    labelled_boxes: dict[str, int]
    """Box count by class name, like `automatic_boxes`."""
    automatic_boxes: dict[str, int]
    agreement: float
    outlier_image_count: int
    """Images with an object that is dissimilar to all labelled ones."""
    cross_validated: Estimate | None
    audits: list[Audit]


@dataclass(frozen=True)
class QualityAssessment:
    grade: Grade
    headline: str
    measurements: list[str]
    """A sentence for each measurement."""
    warnings: list[str]
    advice: str


def assess_quality(signals: QualitySignals) -> QualityAssessment:
    """Grade by the latest audit if it applies, and otherwise by cross-validation and the pool's statistics."""
    if not signals.automatic:
        return QualityAssessment("none", _HEADLINES["none"], [], _find_class_warnings(signals), _ADVICE["none"])
    latest = signals.audits[-1] if signals.audits else None
    audit = latest if latest and latest.applies_to(signals.provenance) else None
    failures, anomalies = _find_failures(signals), _find_pool_anomalies(signals)
    grade: Grade = "uncertain"
    if audit:
        grade = _AUDIT_THRESHOLDS.grade_estimate(audit.estimate)
    elif signals.cross_validated:
        grade = _FOLD_THRESHOLDS.grade_estimate(signals.cross_validated)
        if grade == "good" and (anomalies or signals.agreement < _GOOD_AGREEMENT):
            grade = "uncertain"
    if failures:
        grade = "poor"
    advice = _ADVICE["poor" if grade == "poor" else "use" if audit and grade == "good" else "audit"]
    warnings = [*failures, *anomalies, *_find_class_warnings(signals)]
    measurements = _format_measurements(signals, latest, audit is not None)
    return QualityAssessment(grade, _HEADLINES[grade], measurements, warnings, advice)


def _format_measurements(signals: QualitySignals, audit: Audit | None, is_audit_applicable: bool) -> list[str]:
    lines = []
    if audit:
        lines.append(str(audit))
        if is_audit_applicable:
            lines.append(
                f"The present labels are by model {signals.provenance.model}, which has also learnt from your review."
            )
        elif audit.is_complete:
            lines.append("The images, labels or settings have changed since, so the verdict does not rest on it.")
        else:
            lines.append("The missing images may be the hard ones, so the verdict does not rest on it.")
    if estimate := signals.cross_validated:
        lines.append(
            f"Cross-validated estimate on {estimate.images} of your images: {estimate}. It is not an audit: "
            "it comes from briefly trained detectors, and tends to be low."
        )
    return lines or ["Their quality has not been measured: there is no audit and no cross-validated estimate."]


def _find_failures(signals: QualitySignals) -> list[str]:
    if not any(signals.automatic_boxes.values()):
        return ["No object was found in any image."]
    if signals.agreement < _POOR_AGREEMENT:
        return [f"The branches agree on only {signals.agreement:.0%} of the objects."]
    return []


def _find_pool_anomalies(signals: QualitySignals) -> list[str]:
    """Problems that cross-validation cannot detect, since it does not read the pool."""
    messages = []
    automatic_density = sum(signals.automatic_boxes.values()) / signals.automatic
    human_density = sum(signals.labelled_boxes.values()) / signals.provenance.labelled_count
    if 0 < automatic_density < _MIN_DENSITY_RATIO * human_density:
        messages.append(
            f"The automatic labels have {automatic_density:.1f} boxes an image and yours have {human_density:.1f}, "
            "so many objects may be missing."
        )
    if signals.outlier_image_count >= max(_MIN_OUTLIER_FRACTION * signals.automatic, _MIN_OUTLIER_IMAGES):
        messages.append(
            f"The pool seems to hold a kind of object that nobody labelled: {signals.outlier_image_count} images show "
            "something unlike all of your boxes."
        )
    return messages


def _find_class_warnings(signals: QualitySignals) -> list[str]:
    warnings = []
    if rare := [f"{name} ({count})" for name, count in signals.labelled_boxes.items() if count < MIN_BOXES_PER_CLASS]:
        warnings.append(f"Too few examples, under {MIN_BOXES_PER_CLASS} labelled boxes, of {format_names(rare)}.")
    boxes = signals.automatic_boxes
    if any(boxes.values()) and (missing := [name for name, count in boxes.items() if not count]):
        warnings.append(f"No automatic box has the class {format_names(missing)}.")
    return warnings
