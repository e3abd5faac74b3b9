"""Object storage operations and the run lock."""

import json
import pickle
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gramsld_ray import GramsldError, convert
from gramsld_ray.data.storage import Location, redact_credentials
from gramsld_ray.detectors.pretrained import fetch_pretrained
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs import lock
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.image_source import record_images, resolve_images_directory

QUIET = Reporter(quiet=True)


def test_open_writer_keeps_previous_file_when_interrupted(object_store):
    file = Location.parse(object_store.format_uri("atomic/labels.json"))
    file.write(b"old")
    with pytest.raises(KeyboardInterrupt), file.open_writer() as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert (file.read(), len(file.parent.list_entries())) == (b"old", 1)


def write_files(directory, *names):
    for name in names:
        (directory / name).write(name.encode())


def list_names(directory, recursive=False):
    """Directories end in a slash."""
    entries = directory.list_entries(recursive)
    return [entry.path.removeprefix(f"{directory.path}/") + ("" if entry.is_file else "/") for entry in entries]


def test_list_entries_lists_subdirectories_without_markers(object_store):
    directory = Location.parse(object_store.format_uri("listed"))
    write_files(directory, "a/b/c.txt", "d.txt")
    write_files(directory.parent, "listed-sibling/e.txt")
    directory.filesystem.create_dir((directory / "marked").path)
    assert list_names(directory) == ["a/", "d.txt", "marked/"]
    assert list_names(directory, recursive=True) == ["a/", "a/b/", "a/b/c.txt", "d.txt", "marked/"]
    assert {"listed/", "listed-sibling/"} <= set(list_names(Location.parse(object_store.format_uri(""))))
    assert list_names(directory / "missing") == []


@pytest.mark.parametrize("has_marker", [False, True])
def test_delete_removes_directory_and_keeps_siblings(object_store, has_marker):
    parent = Location.parse(object_store.format_uri(f"deleted-{has_marker}"))
    if has_marker:
        parent.filesystem.create_dir((parent / "tries").path)
    write_files(parent, "tries/0/all", "tries/1", "tries.json")
    (parent / "tries").delete()
    (parent / "tries").delete()
    assert list_names(parent, recursive=True) == ["tries.json"]


def test_convert_refuses_prefix_with_only_nested_files(object_store, synthetic_dataset):
    output_uri = object_store.format_uri("occupied")
    write_files(Location.parse(output_uri), "2026/archive.bin")
    with pytest.raises(GramsldError, match="already exists"):
        convert(synthetic_dataset.labels, synthetic_dataset.images, "yolo", output_uri, labels_only=True, quiet=True)
    assert list_names(Location.parse(output_uri), recursive=True) == ["2026/", "2026/archive.bin"]


def test_run_directory_check_refuses_prefix_with_foreign_model_directory(object_store):
    write_files(Location.parse(object_store.format_uri("foreign")), "model/weights.bin")
    with pytest.raises(GramsldError, match="would replace its model"):
        RunDirectory.check(object_store.format_uri("foreign"))


def test_location_retries_throttled_s3_request_after_pickling(store):
    statuses = [503] * 5 + [200]

    class ThrottlingHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(statuses.pop(0))
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), ThrottlingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            original = Location.parse(type(store)(server.server_port).format_uri("image.jpg"))
            # A Tune trial pickles the location again for its workers.
            copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(original))))
            assert copy == original
            assert copy.is_file()
        finally:
            server.shutdown()
    assert statuses == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("photos/a:b@c?.jpg", "photos/a:b@c?.jpg"),
        ("s3://key:p@ss@bucket/a@b", "s3://bucket/a@b"),
        ("s3://bucket/a?endpoint_override=host:9&token=x", "s3://bucket/a?endpoint_override=host:9"),
        ("gs://anonymous@bucket/a?project_id=p&location=EU", "gs://anonymous@bucket/a?project_id=p&location=EU"),
        ("abfs://box@me.dfs.core.windows.net/a?sv=1&sig=x", "abfs://box@me.dfs.core.windows.net/a"),
        ("abfs://me/box?enable_tls=false&client_id=c", "abfs://me/box?enable_tls=false&client_id=c"),
        ("abfs://me/box?tenant_id=t&client_id=c&client_secret=s", "abfs://me/box"),
    ],
)
def test_redact_credentials_keeps_only_public_parts(text, expected, tmp_path):
    assert redact_credentials(text) == expected
    if "://" in text:
        record_images(RunDirectory.check(tmp_path), text)
        assert json.loads((tmp_path / "steps/images.json").read_text())["images"] == expected


def test_resolve_images_directory_reopens_recorded_anonymous_uri(gcs_store, tmp_path):
    uri, run = gcs_store.format_uri("recorded"), RunDirectory.check(tmp_path)
    write_files(Location.parse(uri), "image.jpg")
    record_images(run, uri)
    # Checked before it is opened: a URI that is not anonymous would query the metadata server.
    assert json.loads((tmp_path / "steps/images.json").read_text())["images"] == uri
    assert (resolve_images_directory(run) / "image.jpg").read() == b"image.jpg"
    assert str(resolve_images_directory(run)) == "gs://bucket/recorded"


def test_fetch_pretrained_refuses_uri_with_password(store, tmp_path):
    with pytest.raises(GramsldError, match="in the environment") as error_info:
        fetch_pretrained(store.format_uri("weights"), Location.parse(tmp_path))
    assert store.secret not in str(error_info.value)


def test_acquire_run_lock_is_exclusive_until_holder_is_killed(tmp_path):
    script = (
        "import sys; from gramsld_ray.runs.lock import Location, Reporter, acquire_run_lock\n"
        "with acquire_run_lock(Location.parse(sys.argv[1]), Reporter()): input('held\\n')"
    )
    run = Location.parse(tmp_path)
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as lock_holder:
        assert lock_holder.stdout.readline() == b"held\n"
        with pytest.raises(GramsldError, match="Another command"), lock.acquire_run_lock(run, QUIET):
            pass
        lock_holder.kill()
    with lock.acquire_run_lock(run, QUIET):
        pass


def test_acquire_run_lock_is_exclusive_until_lease_expires(object_store, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_RENEWAL_S", 0.1)
    run = Location.parse(object_store.format_uri("runs/contested"))
    with (
        lock.acquire_run_lock(run, QUIET),
        pytest.raises(GramsldError, match="Another"),
        lock.acquire_run_lock(run, QUIET),
    ):
        pass
    monkeypatch.setattr(lock, "LEASE_EXPIRY_S", 0.3)
    (run / "steps/writers/killed").write(b"last renewal")
    with lock.acquire_run_lock(run, QUIET):
        pass
    assert (run / "steps/writers").list_entries() == []


def test_acquire_run_lock_interrupts_holder_that_lost_lease(object_store, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_RENEWAL_S", 0.05)
    run = Location.parse(object_store.format_uri("runs/stalled"))
    with pytest.raises(GramsldError, match="took over"), lock.acquire_run_lock(run, QUIET):
        for _ in range(300):
            (run / "steps/writers").delete()
            time.sleep(0.1)
            lock.check_run_lock(run)
        pytest.fail("The lease holder was not interrupted.")
