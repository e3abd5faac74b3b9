import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from gramsld_ray.data.detections import Detections
from gramsld_ray.datasets.labels import LabelledImage, Labels
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.comparison import count_matches
from gramsld_ray.evaluation.metrics import evaluate_labels

A, B, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]


def build_labels(images, classes=("cup",), size_wh=(100, 100)):
    return Labels(list(classes), {n: LabelledImage(n, size_wh, boxes) for n, boxes in images.items()}, [])


@pytest.mark.parametrize("predictions", [{}, {"a.jpg": Detections.of()}])
def test_evaluate_labels_scores_zero_without_predictions(predictions):
    result = evaluate_labels(build_labels(predictions), build_labels({"a.jpg": Detections.of(A)}))
    assert (result.ap50, result.ap, result.precision, result.recall, result.mean_iou) == (0, 0, 0, 0, 0)


def test_evaluate_labels_matches_a_worked_example(capsys):
    ground_truth = build_labels({"a.jpg": Detections.of([B, A])})
    predictions = build_labels({"a.jpg": Detections.of([[20, 0, 30, 7.2], A, FAR], score=[0.3, 0.9, 0.6])})
    result = evaluate_labels(predictions, ground_truth)
    # Of 101 recall points, 51 have precision 1. The rest have 2/3, at the five thresholds up to 0.7.
    assert result.ap50 == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)
    assert result.ap == pytest.approx(100 * (51 + 25 * 2 / 3) / 101)
    assert (result.precision, result.recall, result.mean_iou) == pytest.approx((2 / 3, 1, 0.86))
    strict = evaluate_labels(predictions, ground_truth, min_score=0.6)
    assert (strict.ap, strict.precision, strict.recall, strict.mean_iou) == (result.ap, 0.5, 0.5, 1)
    assert capsys.readouterr().out == ""


def test_evaluate_labels_joins_classes_and_images_by_name():
    ground_truth = build_labels({"C:\\x\\a.JPG": Detections.of(A, 0), "b.jpg": Detections.of(A, 1)}, ["cup", "jar"])
    predictions = build_labels({"a.jpg": Detections.of([A, B], [1, 0]), "c.jpg": Detections.of(A, 1)}, ["lid", "cup"])
    result = evaluate_labels(predictions, ground_truth)
    assert (result.images, result.ap50, result.precision, result.recall) == (2, 50, 0.5, 0.5)
    per_class = {name: (metrics.ap50, metrics.true_boxes) for name, metrics in result.per_class.items()}
    assert per_class == {"cup": (100, 1), "jar": (0, 1), "lid": (0, 0)}


def test_evaluate_labels_excludes_ignore_regions():
    ground_truth = build_labels({"a.jpg": Detections.of([[40, 40, 90, 90], A], ignore=[True, False])})
    predictions = build_labels({"a.jpg": Detections.of([FAR, A, B], ignore=[False, False, True])})
    result = evaluate_labels(predictions, ground_truth)
    assert (result.ap, result.precision, result.recall, result.mean_iou, result.true_boxes) == (100, 1, 1, 1, 1)


def test_evaluate_labels_has_no_box_limit_per_image():
    crowd = build_labels({"a.jpg": Detections.of([[x, 0, x + 1, 9] for x in range(120)])})
    assert evaluate_labels(crowd, crowd).ap == 100


def test_evaluate_labels_rescales_only_at_the_same_aspect_ratio():
    ground_truth, half = build_labels({"a.jpg": Detections.of(A)}), {"a.jpg": Detections.of([0, 0, 5, 5])}
    assert evaluate_labels(build_labels(half, size_wh=(50, 50)), ground_truth).ap == 100
    with pytest.raises(GramsldError, match="50×80"):
        evaluate_labels(build_labels(half, size_wh=(50, 80)), ground_truth)


def test_evaluate_labels_rejects_disjoint_images():
    with pytest.raises(GramsldError, match="no image in common"):
        evaluate_labels(build_labels({"a.jpg": Detections.of(A)}), build_labels({"b.jpg": Detections.of(A)}))


@given(st.permutations(range(6)), st.integers(1, 6))
def test_evaluate_labels_gives_precision_1_for_any_ground_truth_subset(order, kept_count):
    boxes = Detections.of([[4 * i, 0, 4 * i + 20, 10] for i in range(6)], [0, 1] * 3)
    classes = ["cup", "jar"]
    result = evaluate_labels(
        build_labels({"a": boxes[order[:kept_count]]}, classes), build_labels({"a": boxes}, classes)
    )
    assert (result.precision, result.recall, result.mean_iou) == pytest.approx((1, kept_count / 6, 1))


def make_crowded_pair(rng):
    """Ground truth with ignore regions, and predictions with tied scores and IoUs."""
    corners = rng.integers(0, 12, (count := rng.integers(0, 12), 2))
    xyxy = np.hstack([corners, corners + rng.integers(6, 12, (count, 2))])
    ground_truth = Detections.of(xyxy, rng.integers(3, size=count), ignore=rng.random(count) < 0.2)
    copies = ground_truth[rng.integers(max(count, 1), size=2 * count)]
    class_ids = np.where(rng.random(2 * count) < 0.8, copies.class_id, 0)
    return Detections.of(
        copies.xyxy + rng.integers(-1, 2, (2 * count, 4)), class_ids, rng.random(2 * count).round(1)
    ), ground_truth


def build_coco(images):
    rows = [
        {"image_id": image_id, "category_id": class_id, "bbox": xywh, "area": 1, "score": score, "iscrowd": int(ignore)}
        for image_id, boxes in enumerate(images)
        for xywh, class_id, score, ignore in zip(
            boxes.xywh.tolist(), boxes.class_id, boxes.score, boxes.ignore, strict=True
        )
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": class_id} for class_id in range(3)],
        "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(10))
def test_evaluate_labels_agrees_with_pycocotools_and_count_matches(seed):
    rng = np.random.default_rng(seed)
    predictions, ground_truth = zip(*(make_crowded_pair(rng) for _ in range(20)), strict=True)
    result = evaluate_labels(
        *(build_labels({f"{i:02}.jpg": b for i, b in enumerate(side)}, "abc") for side in (predictions, ground_truth))
    )

    reference = COCOeval(build_coco(ground_truth), build_coco(predictions), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert (result.ap, result.ap50) == pytest.approx(100 * reference.stats[:2])

    true_positives, false_positives, false_negatives = np.sum(
        list(map(count_matches, predictions, ground_truth)), axis=0
    )
    assert result.precision == true_positives / (true_positives + false_positives)
    assert result.recall == true_positives / (true_positives + false_negatives)


@pytest.mark.parametrize(
    ("box", "class_id", "expected_false"),
    [([45, 45, 60, 60], 0, 0), ([30, 30, 42, 42], 0, 1), ([45, 45, 60, 60], 1, 1)],
)
def test_count_matches_ignores_only_a_box_inside_an_ignore_region_of_its_class(box, class_id, expected_false):
    assert count_matches(Detections.of(box, class_id), Detections.of([40, 40, 90, 90], ignore=True)) == (
        0,
        expected_false,
        0,
    )


def test_evaluate_labels_excludes_human_images_from_automatic_labels():
    ground_truth = build_labels({"a.jpg": Detections.of(A), "b.jpg": Detections.of(A)})
    predictions = build_labels({"a.jpg": Detections.of(A), "b.jpg": Detections.of(FAR)})
    assert evaluate_labels(predictions, ground_truth).recall == 0.5
    predictions.images["b.jpg"].status = "doubtful"
    result = evaluate_labels(predictions, ground_truth)
    assert (result.images, result.human_images_excluded, result.recall, result.true_boxes) == (1, 1, 0, 1)
    with pytest.raises(GramsldError, match="no automatic label"):
        evaluate_labels(predictions, build_labels({"a.jpg": Detections.of(A)}))


@pytest.mark.parametrize("min_score", [50, -0.1, float("nan")])
def test_evaluate_labels_refuses_a_min_score_outside_0_to_1(min_score):
    ground_truth = build_labels({"a.jpg": Detections.of(A)})
    with pytest.raises(GramsldError, match="between 0 and 1"):
        evaluate_labels(ground_truth, ground_truth, min_score)


def test_evaluate_labels_memory_does_not_grow_with_images_times_classes():
    peak_bytes = []
    for class_count in (3, 200):
        images = {f"{index}.jpg": Detections.of(A, index % class_count) for index in range(600)}
        ground_truth = build_labels(images, [f"class {index}" for index in range(class_count)])
        tracemalloc.start()
        assert evaluate_labels(ground_truth, ground_truth).ap == 100
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 5e6
