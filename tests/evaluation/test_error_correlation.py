import math
from dataclasses import replace

import numpy as np
import pytest

from gramsld_ray.data.detections import Detections
from gramsld_ray.evaluation.error_correlation import compute_error_correlation

GROUND_TRUTH = Detections.of([[x, 0, x + 1, 1] for x in (0, 2, 4, 6)])


def misclassify_rows(*rows):
    return replace(GROUND_TRUTH, class_id=np.isin(np.arange(4), rows).astype(int))


@pytest.mark.parametrize(
    ("second", "expected"),
    [(misclassify_rows(0, 1), 1), (misclassify_rows(0, 2), 0), (misclassify_rows(2, 3), -1), (GROUND_TRUTH, math.nan)],
)
def test_compute_error_correlation_counts_a_wrong_class_as_a_false_negative(second, expected):
    assert compute_error_correlation([GROUND_TRUTH[2:]], [second], [GROUND_TRUTH]) == pytest.approx(
        expected, nan_ok=True
    )
