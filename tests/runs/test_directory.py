import pytest

from gramsld_ray import GramsldError
from gramsld_ray.data.storage import Location
from gramsld_ray.runs.directory import RunDirectory


def test_open_writer_keeps_the_old_file_when_interrupted(tmp_path):
    file = Location.parse(tmp_path / "labels.json")
    file.write(b"old")
    with pytest.raises(KeyboardInterrupt), file.open_writer() as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_check_rejects_a_newer_format(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(GramsldError, match="newer gramsld"):
        RunDirectory.check(tmp_path)


def test_request_labels_accumulates_requested_names(tmp_path):
    run = RunDirectory.check(tmp_path)
    run.request_labels(["a.jpg"])
    run.request_labels(["é/b.jpg"])
    assert (run.read_requested_names(), run.to_label.read().decode()) == ({"a.jpg", "é/b.jpg"}, "é/b.jpg\n")
