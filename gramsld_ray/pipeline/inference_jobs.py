"""Running a batch inference job, and reading its predictions."""

from collections.abc import Iterator
from typing import Any

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import is_recovered
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location
from gramsld_ray.engine.executor import Executor, InferenceJob, Requirements
from gramsld_ray.runs.directory import Step, read_table


def run_inference_job(
    executor: Executor, stage: str, job: InferenceJob, images: Location, requirements: Requirements
) -> None:
    """Run `job` on the directory `images`, timed as `stage`."""
    with executor.reporter.time_stage(stage):
        # A missing or forbidden file can become readable without a new fingerprint, so its part is repeated.
        for number in job.step.list_part_numbers():
            rows = read_table(job.step.get_part_file(number), ["name", "error"]).drop_null().to_pylist()
            if any(is_recovered(images / row["name"], row["error"]) for row in rows):
                job.step.reopen(number)
        executor.run_inference(job, requirements)


def iter_readable_rows(step: Step, unreadable: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Yield the rows of `step` without an error, and add the others' errors to `unreadable`, by image name."""
    for row in step.iter_rows():
        if row["error"]:
            unreadable[row["name"]] = row["error"]
        else:
            yield row


def parse_prediction_row(row: dict[str, Any]) -> LabelledImage:
    """Convert a row of a `Predict` step, whose boxes are in pixels."""
    return LabelledImage(row["name"], tuple(row["size_wh"]), Detections.of(**row["boxes"]), row["status"])
