"""`label`, `select` and `benchmark` through the Python API, on an embedded Ray unless a test is `in_process`.

Tests that retrain set `refine=False` unless they depend on the refiner, which doubles the time of a run.
"""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
from pycocotools.coco import COCO

import gramsld_ray
from gramsld_ray import GramsldError
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.evaluation.metrics import evaluate_labels
from tests.conftest import QUICK_SETTINGS


def read_step_times(run):
    return {path.parent.name: path.stat().st_mtime_ns for path in run.glob("steps/*/done.json")}


def list_step_kinds(run, previous_times):
    """The kinds of the steps that completed after `read_step_times` returned `previous_times`."""
    return sorted(name.split("-")[0] for name, _ in read_step_times(run).items() - previous_times.items())


def read_labels_text(run):
    return (run / "labels.json").read_text()


def read_annotations(run):
    return json.loads(read_labels_text(run))["annotations"]


def test_label_annotates_pool_accurately(synthetic_dataset, finished_run):
    coco = COCO(finished_run / "labels.json")
    names = [image["file_name"] for image in coco.imgs.values()]
    assert names == sorted(file.name for file in synthetic_dataset.images.iterdir())
    assert [image["status"] == "human" for image in coco.imgs.values()] == [True] * 16 + [False] * 32
    assert all(("score" in box) == (box["image_id"] > 16) for box in coco.anns.values())
    evaluation = gramsld_ray.evaluate(finished_run / "labels.json", synthetic_dataset.root / "train.json")
    assert (evaluation.images, evaluation.human_images_excluded) == (32, 16)
    assert evaluation.ap50 > 65


def test_label_preserves_human_labels(synthetic_dataset, finished_run):
    written_images = read_dataset(finished_run / "labels.json").images
    for name, image in read_dataset(synthetic_dataset.labels).images.items():
        assert written_images[name].boxes.to_lists() == image.boxes.to_lists()


def test_label_applies_refiner_to_pseudo_labels_and_output(finished_run, finished_unrefined_run):
    # One refiner is trained before round 1, and continues on that round's pseudo-labels.
    assert list_step_kinds(finished_run, {}).count("refiner") == 2
    # Round 0's detector is reused; round 1's is not, because its pseudo-labels differ.
    kinds = list_step_kinds(finished_unrefined_run, read_step_times(finished_run))
    assert kinds == ["predictions", "training", "verdicts", "verdicts"]
    assert read_annotations(finished_run) != read_annotations(finished_unrefined_run)


@pytest.mark.usefixtures("in_process")
def test_label_keeps_edit_and_export_omits_replaced_image(synthetic_dataset, run, tmp_path):
    images = synthetic_dataset.copy(tmp_path / "dataset").images
    coco = json.loads(read_labels_text(run))
    edited_box = coco["annotations"][-1]
    edited_box["bbox"] = [3, 4, 50, 60]
    (run / "labels.json").write_text(json.dumps(coco))
    edited_name, replaced_name = (coco["images"][index]["file_name"] for index in (edited_box["image_id"] - 1, 20))
    settings = {"steps": 2, "max_rounds": 0, "views": 0, "refine": False}
    assert gramsld_ray.label(images, run, config=run / "settings.yaml", settings=settings, quiet=True).human == 17
    edited_image = read_dataset(run / "labels.json").images[edited_name]
    assert edited_image.status == "human" and [3, 4, 50, 60] in edited_image.boxes.xywh.tolist()
    assert [source.kind for source in gramsld_ray.list_sources(run)] == ["file", "edit"]

    shutil.copy(images / edited_name, images / replaced_name)
    assert gramsld_ray.export(run, "voc", tmp_path / "voc", quiet=True).images == 47


def test_label_repeats_no_step_on_second_call(synthetic_dataset, run):
    expected = read_step_times(run), read_labels_text(run)
    gramsld_ray.label(synthetic_dataset.images, run, synthetic_dataset.labels, config=run / "settings.yaml", quiet=True)
    assert (read_step_times(run), read_labels_text(run)) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [("alpha", 0.5), ("beta", 0.1), ("delta_acc", 0.6), ("delta_iou", 0.85), ("rho", 0.55), ("rho_co", 0.45)],
)
def test_label_depends_on_each_method_parameter(synthetic_dataset, unrefined_run, name, value):
    step_times, previous_annotations = read_step_times(unrefined_run), read_annotations(unrefined_run)
    synthetic_dataset.label(unrefined_run, refine=False, **{name: value})
    assert read_annotations(unrefined_run) != previous_annotations
    assert set(list_step_kinds(unrefined_run, step_times)) == {"training", "verdicts", "predictions"}


def test_label_trains_fully_labelled_set_on_two_synchronised_workers(synthetic_dataset, run):
    step_times = read_step_times(run)
    settings = {"input_size": 150, "views": 0, "steps": 10, "refine": False, "keep_best": False, "train_workers": 2}
    labels = synthetic_dataset.root / "train.json"
    result = gramsld_ray.label(synthetic_dataset.images, run, labels, settings=settings, quiet=True)
    assert (result.human, result.confident + result.doubtful, len(result.rounds)) == (48, 0, 1)
    (step,) = [name for name in read_step_times(run).keys() - step_times if name.startswith("training")]
    first, second = json.loads((run / "steps" / step / "done.json").read_text())["workers"]
    assert first["last_loss"] != second["last_loss"]
    assert first["parameters"] == second["parameters"]


@pytest.mark.usefixtures("in_process")
def test_label_detects_changed_inputs_and_retries_missing_image(synthetic_dataset, run, tmp_path, monkeypatch):
    dataset, overrides = synthetic_dataset.copy(tmp_path / "dataset"), {"max_rounds": 0, "steps": 40, "refine": False}
    coco = json.loads(dataset.labels.read_text())
    for box in coco["annotations"]:
        box["category_id"] = 1
    dataset.labels.write_text(json.dumps(coco))
    *_, missing, replaced, truncated = sorted(dataset.images.iterdir())
    replaced.write_bytes(min(dataset.images.iterdir()).read_bytes())
    truncated.write_bytes(truncated.read_bytes()[:300])
    missing.touch()

    def hash_inputs():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in dataset.root.rglob("*.*")}

    input_hashes, cache_size = hash_inputs(), len(list((run / "cache").iterdir()))
    # The image disappears between the listing and the read.
    listing = list_images(Location.parse(dataset.images))
    missing.rename(tmp_path / "missing")
    with monkeypatch.context() as patch:
        patch.setattr("gramsld_ray.api.inputs.locate_images", lambda directory, *_: (directory, listing))
        assert dataset.label(run, **overrides).unreadable == 2
    assert len(list((run / "cache").iterdir())) == cache_size + 1

    (tmp_path / "missing").rename(missing)
    result = dataset.label(run, **overrides)
    assert hash_inputs() == input_hashes
    assert {box["category_id"] for box in read_annotations(run)} == {1}
    assert (result.unreadable, result.human + result.confident + result.doubtful) == (1, 47)
    assert (run / "unreadable.txt").read_text().startswith(f"{truncated.name}\t")


def test_label_respects_cache_limit_without_changing_labels(synthetic_dataset, unrefined_run):
    run, expected = unrefined_run, read_labels_text(unrefined_run)
    last_training = max(run.glob("steps/training-*/done.json"), key=lambda path: path.stat().st_mtime_ns)
    for step in [last_training.parent, *run.glob("steps/predictions-*")]:
        shutil.rmtree(step)
    synthetic_dataset.label(run, refine=False, cache_gb=0.01)
    assert 0 < sum(file.stat().st_size for file in (run / "cache").iterdir()) <= 1e7
    assert read_labels_text(run) == expected


@pytest.mark.usefixtures("in_process")
def test_label_scores_round_pool_sample_and_labels_every_image(synthetic_dataset, run):
    result = synthetic_dataset.label(run, round_pool=12, refine=False)
    assert [round_result.scored_count for round_result in result.rounds] == [12, 12]
    assert 0 < result.rounds[1].pseudo_labelled_count <= 12
    assert result.confident + result.doubtful == 32


def test_label_keeps_previous_labels_on_nan_loss(synthetic_dataset, run):
    expected = read_labels_text(run)
    with pytest.raises(GramsldError, match=r"not a number|NaN"):
        synthetic_dataset.label(run, learning_rate=1e30)
    assert read_labels_text(run) == expected


def test_predict_needs_only_model_directory(synthetic_dataset, finished_run, tmp_path):
    shutil.copytree(finished_run / "model", tmp_path / "deployed/model")
    shutil.copy(finished_run / "run.json", tmp_path / "deployed")
    output_file = tmp_path / "predictions.json"
    gramsld_ray.predict(tmp_path / "deployed", synthetic_dataset.root / "test", output_file, 0.05, quiet=True)
    scores = [box["score"] for box in json.loads(output_file.read_text())["annotations"]]
    assert 0.05 <= min(scores) < 0.1
    assert gramsld_ray.evaluate(output_file, synthetic_dataset.root / "test.json").ap50 > 50
    assert sorted(path.name for path in tmp_path.iterdir()) == ["deployed", "predictions.json"]


@pytest.mark.parametrize("selection", ["features", "paper", "random"])
@pytest.mark.usefixtures("in_process")
def test_select_meets_budget_with_unlabelled_images(synthetic_dataset, run, selection):
    settings = {"input_size": 150, "selection": selection, "steps": 150, "views": 0, "train_workers": 1}
    names = gramsld_ray.select(
        synthetic_dataset.images, run, "25%", ["extra"], synthetic_dataset.labels, settings=settings, quiet=True
    )
    assert len(set(names)) == 12
    assert not set(names) & read_dataset(synthetic_dataset.labels).images.keys()
    assert (run / "to_label.txt").read_text().splitlines() == names
    assert (run / "classes.txt").read_text().splitlines()[-1] == "extra"
    assert bool(list(run.glob("steps/scouting-*"))) == (selection == "features")


def evaluate_stored_model(run, dataset_root):
    """Evaluate the run's model on the test split, independently of `benchmark`."""
    detector, ground_truth, images = gramsld_ray.load(run), read_dataset(dataset_root / "test.json"), {}
    for name, image in ground_truth.images.items():
        predictions = detector(read_image(Location.parse(dataset_root / "test" / name)).rgb, min_score=0)
        boxes = Detections.of(predictions.boxes, predictions.class_ids, predictions.scores)
        images[name] = replace(image, boxes=boxes)
    return evaluate_labels(Labels(detector.classes, images), ground_truth)


@pytest.mark.usefixtures("in_process")
def test_benchmark_scores_three_models_and_pool(synthetic_dataset, run):
    settings = QUICK_SETTINGS | {"steps": 50, "views": 0, "refine": False}
    result = gramsld_ray.benchmark(synthetic_dataset.root, run, budget=10, batches=2, settings=settings, quiet=True)
    sources = [(source.kind, source.image_count) for source in gramsld_ray.list_sources(run)]
    assert sources == [("file", 16), ("benchmark", 10)]
    assert (result.labelling.human, result.pool.images, result.gram_sld.images) == (10, 38, 16)
    assert result.pool.ap == gramsld_ray.evaluate(run / "labels.json", synthetic_dataset.root / "train.json").ap
    assert result.gram_sld.ap == pytest.approx(evaluate_stored_model(run, synthetic_dataset.root).ap, abs=0.3)
    assert 25 < result.initial.ap50 < result.full.ap50 and result.gram_sld.ap50 > 25
    assert result.gram_sld.ap not in (result.initial.ap, result.full.ap)
    assert result.branches.first_ap50 != result.branches.second_ap50 and 0 < result.branches.error_correlation < 1
