import threading
import time

import pytest

from gramsld_ray.data.storage import Location
from gramsld_ray.progress import heartbeat
from gramsld_ray.progress.reporter import Reporter, name_stage
from gramsld_ray.runs.lock import acquire_run_lock


@pytest.fixture
def wait_for_output(capsys, monkeypatch):
    """Block, as a silent stage does, until stderr has received a text."""
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 0.02)

    def wait(expected):
        output, deadline = "", time.monotonic() + 10
        while expected not in output:
            assert time.monotonic() < deadline, output
            time.sleep(0.01)
            output += capsys.readouterr().err

    return wait


def test_reporter_prints_innermost_stage_repeatedly(wait_for_output):
    reporter = Reporter()
    with reporter.time_stage("clustering"):
        wait_for_output("Clustering: running for")
        with name_stage("Hashing images"):
            wait_for_output("Hashing images: running for")
        wait_for_output("Clustering: running for")


def test_show_progress_prints_count_before_first_update_and_estimate_after(wait_for_output):
    with Reporter().show_progress("Training", 10) as update:
        wait_for_output("Training: 0/10\n")
        update(1)
        update(4)
        wait_for_output("Training: 4/10, about")


def test_acquire_run_lock_prints_progress_outside_named_stages(wait_for_output, tmp_path):
    with acquire_run_lock(Location.parse(tmp_path), Reporter()):
        wait_for_output(f"Working on {tmp_path}: running for")


def test_report_stage_prints_nothing_when_quiet_or_finished(wait_for_output, capsys):
    with pytest.raises(KeyboardInterrupt), Reporter().report_stage("Listing images"):
        wait_for_output("Listing images")
        (thread,) = (thread for thread in threading.enumerate() if thread.name == "gramsld-heartbeat")
        raise KeyboardInterrupt
    thread.join(10)
    assert not thread.is_alive()
    capsys.readouterr()
    with Reporter(quiet=True).report_stage("Exporting"), name_stage("Hashing images"):
        time.sleep(0.1)
    assert capsys.readouterr().err == ""


def test_report_stage_keeps_timer_across_short_stages(wait_for_output, capsys, monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 0.2)
    reporter = Reporter()
    for _ in range(30):
        with reporter.report_stage("Writing"):
            time.sleep(0.02)
    assert "Writing: running for" in capsys.readouterr().err
