from dataclasses import replace

import pytest

from gramsld_ray.evaluation.assessment import QualitySignals, assess_quality
from gramsld_ray.evaluation.audit import Audit, Provenance
from gramsld_ray.evaluation.comparison import MatchCounts
from gramsld_ray.evaluation.intervals import Estimate

HIGH, MIDDLING, LOW = (Estimate.from_counts([MatchCounts(count, 0, 20 - count)] * 30) for count in (19, 12, 6))
BEFORE, NOW = Provenance("older", 40, "setup", "a"), Provenance("newer", 100, "setup", "b")
GOOD_SIGNALS = QualitySignals(NOW, 1000, {"can": 100, "jar": 100}, {"can": 1000, "jar": 1000}, 0.97, 0, HIGH, [])


def build_audits(estimate, sample_size=30, **changes):
    return [Audit(replace(BEFORE, **changes), estimate, sample_size, requested_count=60)]


@pytest.mark.parametrize(
    ("changes", "grade", "expected_text"),
    [
        ({"automatic": 0}, "none", "no automatic ones"),
        ({}, "good", "Cross-validated estimate"),
        ({"cross_validated": None}, "uncertain", "not been measured"),
        ({"cross_validated": MIDDLING}, "uncertain", "check them"),
        ({"cross_validated": LOW}, "poor", "not good enough"),
        ({"agreement": 0.8}, "uncertain", "check them"),
        ({"agreement": 0.4}, "poor", "agree on only 40%"),
        ({"automatic_boxes": {"can": 0, "jar": 0}}, "poor", "No object was found"),
        ({"automatic_boxes": {"can": 400, "jar": 300}}, "uncertain", "may be missing"),
        ({"automatic_boxes": {"can": 2000, "jar": 0}}, "good", "No automatic box has the class jar"),
        ({"labelled_boxes": {"can": 198, "jar": 2}}, "good", "of jar (2)"),
        ({"outlier_image_count": 90}, "uncertain", "nobody labelled"),
        ({"audits": build_audits(LOW)}, "poor", "model older, which had learnt from 40"),
        ({"audits": build_audits(HIGH), "cross_validated": LOW}, "good", "by model newer"),
        ({"audits": build_audits(HIGH, sample_size=50), "cross_validated": LOW}, "poor", "30 of 50"),
        ({"audits": build_audits(HIGH, setup_digest="other"), "cross_validated": LOW}, "poor", "have changed since"),
        ({"audits": build_audits(LOW, labelled_count=10)}, "good", "have changed since"),
    ],
)
def test_assess_quality_grades_each_signal(changes, grade, expected_text):
    assessment = assess_quality(replace(GOOD_SIGNALS, **changes))
    assert assessment.grade == grade
    assert expected_text in " ".join([assessment.headline, *assessment.measurements, *assessment.warnings])


def test_assess_quality_gives_no_warning_for_good_signals():
    assert assess_quality(GOOD_SIGNALS).warnings == []
