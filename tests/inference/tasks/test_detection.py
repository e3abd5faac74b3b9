import pytest

from gramsld_ray.data.detections import Detections
from gramsld_ray.inference.predictor import Prediction
from gramsld_ray.inference.tasks.detection import build_prediction_row
from gramsld_ray.method.agreement import Thresholds, is_confident

THRESHOLDS = Thresholds(delta_acc=0.6, delta_iou=0.6, rho=0.5, rho_co=0.42, prior=None, ignore_doubtful=True)
BOX, OTHER_BOX = [0.1, 0.1, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]
CONFIDENT, EMPTY = Detections.of(BOX, 0, 0.95), Detections.of()


@pytest.mark.parametrize(
    ("first", "second", "labels", "expected"),
    [
        pytest.param(EMPTY, EMPTY, EMPTY, True, id="empty image"),
        pytest.param(CONFIDENT, CONFIDENT, CONFIDENT, True, id="both confident"),
        pytest.param(CONFIDENT, CONFIDENT, CONFIDENT.scale((1, 1), (0.02, 0)), True, id="refiner moves the box"),
        pytest.param(CONFIDENT, Detections.of(BOX, 0, 0.3), CONFIDENT, False, id="second under rho"),
        pytest.param(Detections.of(BOX, 0, 0.55), CONFIDENT, CONFIDENT, False, id="first under delta_acc"),
        pytest.param(CONFIDENT, Detections.of(BOX, 1, 0.95), CONFIDENT, False, id="classes differ"),
        pytest.param(CONFIDENT, Detections.of([BOX, OTHER_BOX], 0, [0.95, 0.25]), CONFIDENT, False, id="rejected box"),
        pytest.param(CONFIDENT, CONFIDENT, Detections.of(BOX, 1, 0.6), False, id="refiner changes the class"),
        pytest.param(CONFIDENT, CONFIDENT, EMPTY, False, id="refiner drops the box"),
    ],
)
def test_is_confident_needs_both_branches_to_confirm_the_labels(first, second, labels, expected):
    assert is_confident(first, second, labels, THRESHOLDS) is expected


@pytest.mark.parametrize(("second_score", "expected"), [(0.3, "doubtful"), (0.9, "confident")])
def test_build_prediction_row_compares_the_branches_before_fusion(second_score, expected):
    branches, refined = (CONFIDENT, Detections.of(BOX, 0, second_score)), Detections.of(BOX, 0, 0.7)
    prediction = Prediction(branches, refined, refined.to_pixels((100, 100)))
    assert build_prediction_row(prediction, (100, 100), THRESHOLDS)["status"] == expected
