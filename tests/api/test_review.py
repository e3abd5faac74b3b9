"""`review`, audits and the cross-validated estimate."""

import json
from unittest.mock import patch

import numpy as np
import pytest
from typer.testing import CliRunner

import gramsld_ray
from gramsld_ray import GramsldError, cli
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.evaluation.audit import sample_review_rows, score_audits
from gramsld_ray.evaluation.metrics import evaluate_labels
from gramsld_ray.pipeline import rounds, training_jobs
from gramsld_ray.runs.directory import RunDirectory


def read_ground_truth(synthetic_dataset, names):
    ground_truth = read_dataset(synthetic_dataset.root / "train.json")
    return Labels(ground_truth.classes, {name: ground_truth.images[name] for name in names})


def test_sample_review_rows_audits_uniformly_and_ranks_rest_by_uncertainty():
    draws = [sample_review_rows(np.arange(10.0), 3, 2, seed) for seed in range(1000)]
    assert np.bincount(np.concatenate([audit for audit, _ in draws])) == pytest.approx([300] * 10, abs=45)
    assert all(doubtful.tolist() == sorted({*range(10)} - {*audit})[-2:] for audit, doubtful in draws)


def test_review_selects_same_unlabelled_images_on_each_call(synthetic_dataset, run):
    stdout = CliRunner().invoke(cli.app, ["review", str(run), "--budget", "9"]).stdout
    assert "5 random images to audit and the 4 most doubtful" in stdout
    names = (run / "to_label.txt").read_text().splitlines()
    assert len(set(names)) == 9
    assert not set(names) & read_dataset(synthetic_dataset.labels).images.keys()
    assert {file.name for file in (run / "package").rglob("*.jpg")} == set(names)
    second_result = gramsld_ray.review(run, 9)
    assert sorted(second_result.audit + second_result.doubtful) == names
    assert len(list((run / "audit").iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 33}, "more than the 32"),
        ({"budget": 4, "audit": 5}, "from 0 to the budget's 4"),
        ({"images": "moved"}, "moved"),
        ({"run": "missing"}, "run `gramsld label` first"),
    ],
)
def test_review_rejects_invalid_arguments_without_writing_audit(run, arguments, message):
    with pytest.raises(GramsldError, match=message):
        gramsld_ray.review(**{"run": run} | arguments)
    assert not (run / "audit").exists()


def test_score_audits_matches_class_names_and_counts_returned_images(synthetic_dataset, run):
    audited = gramsld_ray.review(run, 10, audit=10).audit
    directory, ground_truth = RunDirectory.check(run), read_ground_truth(synthetic_dataset, audited)
    assert score_audits(directory, read_dataset(synthetic_dataset.labels)) == []
    (complete,) = score_audits(directory, ground_truth)
    (partial,) = score_audits(directory, read_ground_truth(synthetic_dataset, audited[:6]))
    assert complete.is_complete and not partial.is_complete and "6 of 10" in str(partial)
    for image in ground_truth.images.values():
        image.boxes.class_id[:] += 1
    assert score_audits(directory, Labels(["new", *ground_truth.classes], ground_truth.images)) == [complete]
    next((run / "audit").iterdir()).write_text('{"format": 1}')
    with pytest.raises(GramsldError, match="is damaged"):
        score_audits(directory, ground_truth)


def test_label_scores_audit_against_labels_at_review_time(synthetic_dataset, unrefined_run, tmp_path):
    run = unrefined_run
    audited_model = json.loads((run / "summary.json").read_text())["origin"]["model"]
    review = gramsld_ray.review(run, 12, audit=8)
    expected = evaluate_labels(read_dataset(run / "labels.json"), read_ground_truth(synthetic_dataset, review.audit))
    corrected = read_ground_truth(synthetic_dataset, review.audit + review.doubtful)
    write_coco(Location.parse(tmp_path / "review.json"), corrected.classes, corrected.images.values())
    for sources in ([tmp_path / "review.json"], [], [synthetic_dataset.labels, tmp_path / "review.json"]):
        result = gramsld_ray.label(synthetic_dataset.images, run, sources, config=run / "settings.yaml", quiet=True)
        (audit,) = result.audits
        assert (audit.estimate.precision.value, audit.estimate.recall.value) == (expected.precision, expected.recall)
    assert (audit.provenance.model, audit.provenance.labelled_count, result.human) == (audited_model, 16, 28)
    assert audit.applies_to(result.provenance) and result.provenance.model != audited_model
    assert str(audit) in (run / "report.html").read_text()


@pytest.mark.usefixtures("in_process")
def test_label_cross_validates_on_held_out_images_without_changing_labels(synthetic_dataset, run):
    expected_labels = (run / "labels.json").read_bytes()
    with (
        patch.object(
            training_jobs, "CrossValidationTrainingTask", wraps=training_jobs.CrossValidationTrainingTask
        ) as training_task,
        patch.object(rounds, "PredictHeldOut", wraps=rounds.PredictHeldOut) as inference_task,
    ):
        result = synthetic_dataset.label(run, folds=2)
    (task, train_indices), (*_, folds) = training_task.call_args.args, inference_task.call_args.args
    assert [{task.human[row].sample.name for row in rows} for rows in train_indices] == folds[::-1]
    assert not folds[0] & folds[1] and not task.start_from and not task.pseudo_labelled
    assert (run / "labels.json").read_bytes() == expected_labels
    assert result.cross_validated.images == 16
    assert 0.1 < result.cross_validated.recall.value < 0.9
    assert "Cross-validated estimate on 16" in (run / "report.html").read_text()
