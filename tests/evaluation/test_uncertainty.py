import numpy as np
import pytest

from gramsld_ray.data.detections import Detections
from gramsld_ray.evaluation.cross_validation import estimate_from_folds
from gramsld_ray.evaluation.novelty import OUTLIER_THRESHOLD, NoveltyIndex
from gramsld_ray.evaluation.uncertainty import InstanceCountPrior, compute_image_uncertainty, find_rejected_boxes
from gramsld_ray.method.agreement import Thresholds, fuse_branches, select_final_labels

THRESHOLDS = Thresholds(0.6, 0.6, 0.6, 0.5, None, True)
LEFT, RIGHT = [0, 0, 0.4, 0.4], [0.5, 0.5, 0.9, 0.9]
CONFIDENT = Detections.of([LEFT], 0, 0.9)
ONE_OF_EACH = [Detections.of([LEFT, RIGHT], [0, 1])] * 20


def compute_uncertainty(first, second=None, labelled=ONE_OF_EACH, novelty=0.5):
    fused = fuse_branches(first, first if second is None else second)
    return compute_image_uncertainty(
        select_final_labels(fused, THRESHOLDS),
        find_rejected_boxes(fused, THRESHOLDS),
        InstanceCountPrior.from_labels(labelled, 2),
        novelty,
    )


def test_compute_image_uncertainty_is_low_for_empty_and_confident_images():
    assert compute_uncertainty(Detections.of()) == 0
    assert compute_uncertainty(CONFIDENT) == pytest.approx(0.01)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"first": Detections.of([LEFT], 0, 0.62)}, id="low score"),
        pytest.param({"first": CONFIDENT, "second": Detections.of([LEFT], 1, 0.9)}, id="the branches disagree"),
        pytest.param({"first": Detections.of([LEFT, RIGHT], [0, 1], [0.9, 0.4])}, id="rejected box"),
        pytest.param({"first": CONFIDENT, "novelty": 1.5}, id="outlier"),
    ],
)
def test_compute_image_uncertainty_increases_with_each_term(arguments):
    assert compute_uncertainty(**arguments) > 10 * compute_uncertainty(CONFIDENT)


def test_compute_image_uncertainty_applies_the_instance_count_prior():
    two_instances = Detections.of([LEFT, RIGHT], 0, 0.8)
    assert (
        compute_uncertainty(two_instances, labelled=[two_instances] * 20)
        < 0.1
        < 0.5
        < compute_uncertainty(two_instances)
    )


def test_compute_novelty_exceeds_the_threshold_only_for_a_new_class():
    rng = np.random.default_rng(0)
    class_centres = rng.normal(size=(4, 64))

    def sample_descriptors(class_ids):
        return (class_centres[class_ids] + 0.5 * rng.normal(size=(len(class_ids), 64))).astype(np.float32)

    class_ids = np.arange(60) % 3
    index = NoveltyIndex.fit(sample_descriptors(class_ids), class_ids, np.arange(60) // 2)
    assert np.mean(index.compute_novelty(sample_descriptors(class_ids)) >= OUTLIER_THRESHOLD) < 0.05
    assert index.compute_novelty(sample_descriptors([3] * 20)).min() > OUTLIER_THRESHOLD
    one_image = NoveltyIndex.fit(sample_descriptors(class_ids), class_ids, np.zeros(60, dtype=int))
    assert not one_image.compute_novelty(sample_descriptors([3])).any()


def test_estimate_from_folds_penalises_wrong_classes_but_not_low_scores():
    ground_truth = Detections.of([LEFT], 0)
    low_scoring, wrong = Detections.of([LEFT, RIGHT], 0, [0.33, 0.17]), Detections.of([LEFT], 1, 0.9)
    estimate = estimate_from_folds([(low_scoring, ground_truth)] * 3 + [(wrong, ground_truth)], THRESHOLDS)
    assert (estimate.precision.value, estimate.recall.value, estimate.images) == (0.75, 0.75, 4)
