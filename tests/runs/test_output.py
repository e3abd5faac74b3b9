"""A finished run: migration, edits to labels.json, audits after class changes, and changed images."""

import json
import os
import shlex
import shutil

import pytest
from typer.testing import CliRunner

import gramsld_ray
from gramsld_ray import cli
from gramsld_ray.api.inputs import open_run, require_boxes
from gramsld_ray.config.settings import Settings
from gramsld_ray.data.command_lines import join_path
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.evaluation.audit import score_audits
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory, Step
from gramsld_ray.runs.image_changes import find_image_changes, record_image_fingerprints
from gramsld_ray.runs.output_record import read_output_record
from gramsld_ray.runs.store import AnnotationStore
from gramsld_ray.runs.transaction import OutputRecorder


@pytest.fixture
def workspace(format_1_workspace):
    return format_1_workspace


def edit_json(file, edit, target=None):
    document = json.loads(file.read_text())
    edit(document)
    (target or file).write_text(json.dumps(document, indent=1))
    return target or file


def move_first_box(document, status="human"):
    """Set x = 3 in the first box of an image with `status`, or of an automatic one for None."""
    statuses = {image["id"]: image.get("status", "human") for image in document["images"]}
    is_human = status == "human"
    next(box for box in document["annotations"] if (statuses[box["image_id"]] == "human") == is_human)["bbox"][0] = 3


def find_moved_boxes(boxes_by_image):
    return [name for name, boxes in boxes_by_image.items() if any(x == 3 for _, x in boxes)]


def score_audit(workspace, *sources):
    labels, run = workspace.import_labels(*sources), RunDirectory.check(workspace.run)
    (audit,) = score_audits(run, labels, AnnotationStore(run.annotation_store).state.classes)
    return audit.estimate.precision.value, audit.estimate.recall.value


def test_open_run_migrates_the_human_images_of_format_1(workspace):
    expected, actual = read_dataset(workspace.run.parent / "human.json"), workspace.import_labels()
    assert (actual.classes, list(actual.images)) == (expected.classes, list(expected.images))
    assert all(actual.images[name].boxes.xyxy == pytest.approx(i.boxes.xyxy) for name, i in expected.images.items())
    assert json.loads((workspace.run / "run.json").read_text())["format"] == 2
    assert [(source.kind, source.image_count) for source in gramsld_ray.list_sources(workspace.run)] == [
        ("migration", 14)
    ]


def test_open_run_migrates_labels_whose_images_are_unavailable(workspace):
    image = workspace.images / next(iter(read_dataset(workspace.run.parent / "human.json").images))
    content = image.read_bytes()
    image.unlink()
    assert len(workspace.import_labels().images) == 13
    image.write_bytes(content)
    assert len(workspace.import_labels().images) == 14


@pytest.mark.parametrize("is_copied", [False, True])
def test_open_run_keeps_a_migrated_correction(workspace, is_copied):
    corrected = workspace.run.parent / "human.json"
    first = edit_json(corrected, move_first_box, corrected.with_name("first.json"))
    if not is_copied:
        os.utime(first, (1, 1))
    assert not find_moved_boxes(workspace.import_boxes(first, *[corrected] * is_copied))


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize(("status", "expected_count"), [("human", 14), (None, 15)])
def test_open_run_keeps_an_edit_of_labels_json(workspace, capsys, is_migrated, status, expected_count):
    if is_migrated:
        workspace.import_labels()
    content = edit_json(workspace.run / "labels.json", lambda document: move_first_box(document, status)).read_bytes()
    boxes = workspace.import_boxes()
    assert (len(find_moved_boxes(boxes)), len(boxes)) == (1, expected_count)
    (backup,) = (file for file in workspace.run.glob("annotation-store/backups/*") if file.read_bytes() == content)
    assert str(backup) in capsys.readouterr().err


def test_open_run_imports_each_edit_once(workspace):
    workspace.import_labels()
    edit_json(workspace.run / "labels.json", lambda document: move_first_box(document, None))
    (name,) = find_moved_boxes(workspace.import_boxes())
    workspace.import_labels(workspace.write_export("correction.json", {name: [("cat", 7)]}))
    edit_json(workspace.run / "labels.json", move_first_box)
    assert workspace.import_boxes()[name] == [("cat", 7)]


def test_output_recorder_keeps_an_edit_made_while_label_ran(workspace):
    original = read_dataset(workspace.run / "labels.json")
    with open_run(workspace.images, workspace.run, (), Settings(), Reporter(), require_boxes) as opened:
        recorder = OutputRecorder(opened.transaction, workspace.images, opened.directory, dict(opened.files))
        edit_json(workspace.run / "labels.json", lambda document: move_first_box(document, None))
        recorder.prepare_write(opened.labels, Step(opened.run.root / "steps" / read_output_record(opened.run).step))
        write_coco(opened.run.labels, original.classes, original.images.values())
        recorder.finish_write(opened.labels)
    assert len(find_moved_boxes(workspace.import_boxes())) == 1
    assert [source.kind for source in gramsld_ray.list_sources(workspace.run)] == ["migration", "edit"]


def test_open_run_takes_no_edits_from_a_reformatted_labels_json(workspace):
    def round_and_rename(document):
        document["categories"][0]["name"] = "renamed"
        for box in document["annotations"]:
            box["bbox"] = [round(value) for value in box["bbox"]]

    expected_names = list(workspace.import_labels().images)
    edit_json(workspace.run / "labels.json", round_and_rename)
    labels = workspace.import_labels()
    assert (list(labels.images), labels.classes[0]) == (expected_names, "renamed")


def test_open_run_backs_up_an_invalid_labels_json(workspace, capsys):
    workspace.import_labels()
    (workspace.run / "labels.json").write_text('{"images": [')
    assert len(workspace.import_labels().images) == 14 and "a copy is in" in capsys.readouterr().err
    assert '{"images": [' in [file.read_text() for file in workspace.run.glob("annotation-store/backups/*")]


def test_score_audits_follows_class_changes(workspace):
    expected = score_audit(workspace, workspace.run.parent / "train.json")
    first, second, *others = gramsld_ray.list_classes(workspace.run)
    for name, new_name in [
        (first, "temporary"),
        (second, first),
        ("temporary", second),
        *((n, f"{n}2") for n in others),
    ]:
        gramsld_ray.rename_class(workspace.run, name, new_name)
    assert score_audit(workspace) == expected and min(expected) > 0
    for name in gramsld_ray.list_classes(workspace.run)[1:]:
        gramsld_ray.merge_classes(workspace.run, name, second)
    assert score_audit(workspace)[1] >= expected[1]


def test_score_audits_follows_a_rename_in_the_label_files(workspace, tmp_path):
    def rename_all(document):
        for category in document["categories"]:
            category["name"] += " renamed"

    ground_truth = workspace.run.parent / "train.json"
    expected = score_audit(
        type(workspace)(workspace.images, shutil.copytree(workspace.run, tmp_path / "copy")), ground_truth
    )
    assert score_audit(workspace, edit_json(ground_truth, rename_all)) == expected


def test_review_uses_present_class_names_and_prints_a_valid_command(workspace):
    name = gramsld_ray.list_classes(workspace.run)[0]
    gramsld_ray.rename_class(workspace.run, name, "renamed")
    output = CliRunner().invoke(cli.app, ["review", str(workspace.run), "--budget", "4"], catch_exceptions=False).stdout
    classes = [label["name"] for label in json.loads((workspace.run / "package/cvat-labels.json").read_text())]
    assert classes == gramsld_ray.list_classes(workspace.run)
    paths = [word for word in shlex.split(output.splitlines()[-1])[2:] if not word.startswith("--")]
    assert paths == list(
        map(str, [workspace.images, workspace.run, workspace.run / "settings.yaml", workspace.run / "inbox"])
    )
    assert (workspace.run / "inbox").is_dir()


def test_review_leaves_out_deleted_and_replaced_images(workspace, capsys):
    run, directory = RunDirectory.check(workspace.run), Location.parse(workspace.images)
    record_image_fingerprints(run, dict(list_images(directory)), {})
    deleted, replaced, *expected = gramsld_ray.review(workspace.run, 6, 4).audit
    (workspace.images / deleted).unlink()
    shutil.copy(workspace.images / expected[0], workspace.images / replaced)
    assert gramsld_ray.review(workspace.run, 6, 4).audit == expected
    assert len(list((workspace.run / "package/images").iterdir())) == 4
    warnings = capsys.readouterr().err
    assert deleted in warnings and replaced in warnings


def test_find_image_changes_reports_a_new_modification_time(workspace):
    run, directory = RunDirectory.check(workspace.run), Location.parse(workspace.images)
    fingerprints = dict(list_images(directory))
    automatic, human, *_ = fingerprints
    record_image_fingerprints(run, fingerprints, {human: "the hash of other content"})
    for name in (automatic, human):
        os.utime(workspace.images / name, (1, 1))
    changes = find_image_changes(run, directory, fingerprints)
    assert (changes.unverified, changes.replaced, changes.deleted) == ({automatic}, {human}, set())


def test_join_path_keeps_the_query_of_a_uri():
    assert join_path("s3://bucket/run/?region=eu-west-1", "inbox") == "s3://bucket/run/inbox?region=eu-west-1"
    assert join_path("what?/", "inbox") == "what?/inbox"
