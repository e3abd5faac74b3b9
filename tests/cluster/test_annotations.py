"""The annotation store with the images, the labels and the run in object storage."""

import gramsld_ray
from gramsld_ray.api.inputs import open_run, require_boxes
from gramsld_ray.config.settings import Settings
from gramsld_ray.data.storage import Location
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.image_changes import find_image_changes, record_image_fingerprints
from gramsld_ray.runs.sources import create_inbox


def test_open_run_keeps_labels_in_object_storage(object_store, synthetic_dataset):
    images_uri, run_uri, inbox_uri = (
        object_store.format_uri(f"annotations/{path}") for path in ("images", "run", "run/inbox")
    )
    directory, run = Location.parse(images_uri), RunDirectory.check(run_uri)
    files = sorted(synthetic_dataset.images.iterdir())[:3]
    for file in files:
        (directory / file.name).write(file.read_bytes())
    create_inbox(run)
    (run.inbox / "export.json").write(synthetic_dataset.labels.read_bytes())

    def import_labels(*sources):
        with open_run(images_uri, run_uri, sources, Settings(), Reporter(quiet=True), require_boxes) as opened:
            return opened

    opened = import_labels(inbox_uri)
    record_image_fingerprints(run, dict(opened.files), {})
    gramsld_ray.rename_class(run_uri, opened.labels.classes[0], "renamed")
    (directory / "moved/image.jpg").write(files[0].read_bytes())
    (directory / files[0].name).delete()
    (directory / files[1].name).write(max(synthetic_dataset.images.iterdir()).read_bytes())

    labels = import_labels().labels
    assert (list(labels.images), labels.classes[0]) == (["moved/image.jpg", files[2].name], "renamed")
    changes = find_image_changes(run, directory, [file.name for file in files])
    assert (changes.deleted, changes.replaced, changes.unverified) == ({files[0].name}, {files[1].name}, set())
