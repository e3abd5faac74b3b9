import os
import shutil
from unittest.mock import patch

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import gramsld_ray
from gramsld_ray import GramsldError, cli
from gramsld_ray.api.inputs import open_run
from gramsld_ray.config.settings import Settings
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.engine.ray_executor import RayExecutor
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs import content
from gramsld_ray.runs.directory import Step
from gramsld_ray.runs.lock import acquire_run_lock
from gramsld_ray.runs.output_record import read_output_record
from gramsld_ray.runs.transaction import OutputRecorder

FIRST = {"a.bmp": [("cat", 1)], "b.bmp": [("dog", 2)]}
CORRECTION = {"a.bmp": [("cat", 30)]}


@pytest.fixture
def exports(workspace):
    """Both files are imported, in separate commands."""
    files = [workspace.write_export("first.json", FIRST), workspace.write_export("correction.json", CORRECTION)]
    for file in files:
        workspace.import_labels(file)
    return files


def test_open_run_keeps_earlier_labels_and_counts_replacements(workspace, capsys):
    workspace.import_labels(first := workspace.write_export("first.json", FIRST))
    first.unlink()
    second = CORRECTION | {"c.bmp": [("cat", 3)]}
    assert workspace.import_boxes(workspace.write_export("second.json", second)) == FIRST | second
    assert "Added labels for 1 images and replaced those of 1" in capsys.readouterr().err
    assert workspace.import_boxes() == FIRST | second


def test_open_run_ignores_an_old_file(workspace, exports, capsys):
    assert workspace.import_boxes(shutil.copy(exports[0], exports[0].with_name("copy.json"))) == FIRST | CORRECTION
    assert "later corrections were kept, for: a.bmp" in capsys.readouterr().err
    assert len(gramsld_ray.list_sources(workspace.run)) == 2


def test_open_run_takes_only_the_changes_of_a_reexport(workspace, exports):
    reexport = workspace.write_export("first.json", {"b.bmp": [("dog", 40)], "a.bmp": [("cat", 1.004)]})
    assert workspace.import_boxes(reexport) == CORRECTION | {"b.bmp": [("dog", 40)]}


def test_open_run_keeps_later_labels_when_an_old_file_yields_more_images(workspace):
    unfinished = workspace.write_export("unfinished.json", FIRST | {"c.bmp": [], "d.bmp": []})
    workspace.import_labels(unfinished, empty_images="unlabelled")
    workspace.import_labels(workspace.write_export("later.json", later := {"c.bmp": [("cat", 3)]}))
    assert workspace.import_boxes(unfinished, empty_images="empty") == FIRST | later | {"d.bmp": []}


def test_open_run_orders_inbox_exports_by_time(workspace, exports):
    for modified_s, name, x in [(2000, "corrected", 50), (1000, "first", 40)]:
        os.utime(workspace.write_export(f"run/inbox/{name}.json", {"c.bmp": [("cat", x)]}), (modified_s, modified_s))
    assert workspace.import_boxes(workspace.run / "inbox")["c.bmp"] == [("cat", 50)]
    gramsld_ray.withdraw_source(workspace.run, workspace.run / "inbox/corrected.json")
    assert workspace.import_boxes(workspace.run / "inbox")["c.bmp"] == [("cat", 40)]


def test_open_run_drops_the_label_of_a_replaced_image(workspace, exports, capsys):
    workspace.write_image("b.bmp", seed=99)
    assert workspace.import_boxes() == CORRECTION
    assert "replaced after they were labelled count as unlabelled: b.bmp" in capsys.readouterr().err
    assert workspace.import_boxes(exports[0]) == CORRECTION
    assert (
        workspace.import_boxes(workspace.write_export("new.json", new := {"b.bmp": [("cat", 9)]})) == CORRECTION | new
    )
    workspace.write_image("b.bmp", seed=1)
    assert workspace.import_boxes() == FIRST | CORRECTION


def test_open_run_follows_moved_and_swapped_images(workspace, exports):
    (workspace.images / "sorted").mkdir()
    (workspace.images / "a.bmp").rename(workspace.images / "sorted/a.bmp")
    assert workspace.import_boxes(exports[0]) == {"sorted/a.bmp": [("cat", 30)], "b.bmp": [("dog", 2)]}
    (workspace.images / "b.bmp").rename(workspace.images / "a.bmp")
    (workspace.images / "sorted/a.bmp").rename(workspace.images / "b.bmp")
    assert workspace.import_boxes() == {"b.bmp": [("cat", 30)], "a.bmp": [("dog", 2)]}


def test_open_run_keeps_separate_labels_for_identical_images(workspace):
    shutil.copy(workspace.images / "a.bmp", workspace.images / "b.bmp")
    shutil.copy(workspace.images / "a.bmp", workspace.images / "c.bmp")
    assert workspace.import_boxes(workspace.write_export("first.json", FIRST)) == FIRST


def test_open_run_follows_the_frames_of_a_moved_video(workspace):
    def write_video(name, brightness):
        writer = cv2.VideoWriter(str(workspace.images / name), cv2.VideoWriter_fourcc(*"MJPG"), 1, (80, 60))
        for index in range(3):
            writer.write(np.full((60, 80, 3), brightness + index, np.uint8))
        writer.release()

    write_video("old.avi", 10)
    workspace.import_labels(workspace.write_export("frames.json", {"old.avi_frame000001.jpg": [("cat", 1)]}))
    (workspace.images / "old.avi").rename(workspace.images / "new.avi")
    write_video("old.avi", 200)
    assert workspace.import_boxes() == {"new.avi_frame000001.jpg": [("cat", 1)]}


def test_open_run_hashes_only_modified_images_and_size_matches(workspace, exports):
    (workspace.images / "other-size.bmp").write_bytes(b"BM")
    with patch.object(content, "hash_file", wraps=content.hash_file) as hash_file:
        os.utime(workspace.images / "a.bmp", (1, 1))
        assert workspace.import_boxes() == workspace.import_boxes() == FIRST | CORRECTION
        (workspace.images / "b.bmp").unlink()
        assert workspace.import_boxes() == CORRECTION
    assert sorted(call.args[0].name for call in hash_file.call_args_list) == ["a.bmp", "c.bmp", "d.bmp"]


def test_withdraw_source_reverts_and_a_second_import_restores_the_position(workspace, exports):
    gramsld_ray.withdraw_source(workspace.run, exports[1])
    assert workspace.import_boxes() == FIRST
    assert workspace.import_boxes(exports[1]) == FIRST | CORRECTION
    gramsld_ray.withdraw_source(workspace.run, 1)
    assert workspace.import_boxes() == CORRECTION
    assert workspace.import_boxes(exports[0]) == FIRST | CORRECTION


def test_rename_class_applies_to_files_with_the_former_name(workspace, exports):
    assert gramsld_ray.rename_class(workspace.run, "cat", "lynx") == ["lynx", "dog"]
    boxes = workspace.import_boxes(workspace.write_export("new.json", FIRST | {"c.bmp": [("cat", 3)]}))
    assert boxes == {"a.bmp": [("lynx", 30)], "b.bmp": [("dog", 2)], "c.bmp": [("lynx", 3)]}
    assert gramsld_ray.add_class(workspace.run, "cat") == ["lynx", "dog", "cat"]
    assert workspace.import_boxes(*exports) == boxes


def test_class_commands_can_be_reverted(workspace, exports):
    def invoke(command, *arguments):
        return CliRunner().invoke(cli.app, [command, str(workspace.run), *arguments], catch_exceptions=False).stdout

    assert f"gramsld label {workspace.images} --run {workspace.run}\n" in invoke("merge-classes", "dog", "cat")
    assert workspace.import_boxes() == CORRECTION | {"b.bmp": [("cat", 2)]}
    assert "merge 'dog' to 'cat'" in invoke("withdraw-source", "3") and "withdrawn" in invoke("list-sources")
    invoke("remove-class", "dog")
    assert (workspace.import_boxes(), invoke("list-classes")) == (CORRECTION | {"b.bmp": []}, "cat\n")
    invoke("add-class", "dog")
    assert workspace.import_boxes() == FIRST | CORRECTION


@pytest.mark.parametrize(
    ("function_name", "arguments", "cause"),
    [
        ("rename_class", ("cow", "ox"), "no class 'cow'"),
        ("rename_class", ("cat", " dog"), "already has the class 'dog'"),
        ("merge_classes", ("cat", "cat"), "into itself"),
        ("add_class", (" ",), "cannot be empty"),
        ("withdraw_source", (7,), "no source 7"),
    ],
)
def test_class_commands_refuse_invalid_arguments(workspace, exports, function_name, arguments, cause):
    expected_files = workspace.read_run_files()
    with pytest.raises(GramsldError, match=cause):
        getattr(gramsld_ray, function_name)(workspace.run, *arguments)
    assert workspace.read_run_files() == expected_files


@pytest.mark.parametrize("command", ["select", "label", "tune", "review", "benchmark", "add_class"])
def test_commands_leave_a_locked_run_unchanged(format_1_workspace, command, monkeypatch):
    monkeypatch.setattr(RayExecutor, "_connect", lambda _: pytest.fail("A refused command started Ray."))
    run, root = format_1_workspace.run, format_1_workspace.run.parent
    images = shutil.copytree(format_1_workspace.images, root / "other/train")
    shutil.copytree(images, root / "other/test")
    for split in ("train", "test"):
        shutil.copy(root / "train.json", root / f"other/{split}.json")
    arguments = {
        "select": (images, run, 1, (), root / "human.json"),
        "review": (run, 2),
        "benchmark": (root / "other", run),
        "add_class": (run, "cat"),
    }.get(command, (images, run, root / "human.json"))
    expected_files = format_1_workspace.read_run_files()
    with acquire_run_lock(Location.parse(run), Reporter()), pytest.raises(GramsldError, match="Another command"):
        getattr(gramsld_ray, command)(*arguments)
    assert format_1_workspace.read_run_files() == expected_files


def test_select_with_an_invalid_budget_imports_nothing(workspace, exports):
    expected_files, export = workspace.read_run_files(), workspace.write_export("new.json", {"c.bmp": [("cat", 3)]})
    with pytest.raises(GramsldError, match="more than the 1 images"):
        gramsld_ray.select(workspace.images, workspace.run, 2, labels=export)
    assert workspace.read_run_files() == expected_files


def test_label_without_any_labels_creates_no_run(workspace):
    with pytest.raises(GramsldError, match="give a label file with --labels"):
        gramsld_ray.label(workspace.images, workspace.run)
    assert not workspace.run.exists()


def test_open_run_keeps_a_stored_correction_that_is_listed_last(workspace):
    os.utime(first := workspace.write_export("first.json", FIRST), (1000, 1000))
    workspace.import_labels(correction := workspace.write_export("correction.json", CORRECTION))
    assert workspace.import_boxes(first, correction) == FIRST | CORRECTION


def test_open_run_takes_one_reclassified_box_for_a_correction(workspace):
    workspace.import_labels(workspace.write_export("first.json", FIRST))
    workspace.import_labels(workspace.write_export("second.json", {"b.bmp": [("wolf", 2)]}))
    later = {"c.bmp": [("dog", 1), ("wolf", 30)]}
    assert workspace.import_boxes(workspace.write_export("third.json", later))["c.bmp"] == later["c.bmp"]


def test_open_run_keeps_an_inbox_export_withdrawn_after_its_time_changes(workspace, exports):
    withdrawn = workspace.write_export("run/inbox/wrong.json", {"a.bmp": [("cat", 50)]})
    workspace.import_labels(workspace.run / "inbox")
    gramsld_ray.withdraw_source(workspace.run, withdrawn)
    os.utime(withdrawn, (1000, 1000))
    assert workspace.import_boxes(workspace.run / "inbox") == FIRST | CORRECTION


def test_open_run_refuses_an_image_whose_suggestions_were_deleted(format_1_workspace):
    workspace = format_1_workspace
    gramsld_ray.review(workspace.run, 10, 10, images=workspace.images)
    suggestions = read_dataset(workspace.run / "package/annotations.xml")
    cleared, *others = (name for name, image in suggestions.images.items() if len(image.boxes))
    batch = workspace.write_export("batch.json", {cleared: []} | {n: [(suggestions.classes[0], 3)] for n in others})
    with pytest.raises(GramsldError, match=f"no boxes for {cleared}, which had suggested boxes"):
        workspace.import_labels(batch)
    assert workspace.import_boxes(batch, empty_images="empty")[cleared] == []


def test_review_prefills_human_labels_added_since_label(format_1_workspace):
    workspace = format_1_workspace
    labels = read_dataset(workspace.run / "labels.json")
    name = next(name for name, image in labels.images.items() if image.status != "human")
    workspace.import_labels(workspace.write_export("correction.json", {name: [(labels.classes[0], 3)]}))
    gramsld_ray.review(workspace.run, 10, images=workspace.images)
    assert read_dataset(workspace.run / "package/annotations.xml").images[name].boxes.xyxy.tolist() == [[3, 5, 13, 15]]


def test_open_run_keeps_a_correction_when_an_older_labels_json_is_restored(format_1_workspace):
    workspace, file = format_1_workspace, format_1_workspace.run / "labels.json"
    backup, labels = file.read_bytes(), read_dataset(file)
    name = next(name for name, image in labels.images.items() if image.status != "human")
    export = workspace.write_export("correction.json", {name: [(labels.classes[0], 3)]})
    with open_run(workspace.images, workspace.run, [export], Settings(), Reporter(), lambda *_: None) as opened:
        recorder = OutputRecorder(opened.transaction, workspace.images, opened.directory, dict(opened.files))
        recorder.prepare_write(opened.labels, Step(opened.run.root / "steps" / read_output_record(opened.run).step))
        write_coco(opened.run.labels, labels.classes, (labels.images | opened.labels.images).values())
        recorder.finish_write(opened.labels)
    file.write_bytes(backup)
    assert workspace.import_boxes()[name] == [(labels.classes[0], 3)]
