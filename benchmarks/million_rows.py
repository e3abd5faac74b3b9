"""Measure how the time and memory of the driver's stages scale, on synthetic rows.

Usage: python benchmarks/million_rows.py [SMALL LARGE] [--formats coco yolo voc cvat label-studio]

The rows replace the workers' output: a 768-dimensional embedding and about five boxes of 20 classes for each image.
Each stage runs in a new process. Its time excludes Python's imports, which would lower the ratio, and its memory is
the peak RSS, with torch loaded as in `label`. Exports copy no images. The default sizes need 8 GB of disk.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from measuring import Row, print_rows, read_peak_rss_gb
from PIL import Image

from gramsld_ray import export, review
from gramsld_ray.config.settings import Settings
from gramsld_ray.data.labelled_images import Labels
from gramsld_ray.data.listing import ImageFile
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.export import FORMATS
from gramsld_ray.engine.executor import InferenceJob, Requirements
from gramsld_ray.evaluation.assessment import QualityAssessment
from gramsld_ray.evaluation.audit import Provenance
from gramsld_ray.evaluation.results import LabelResult, RoundResult
from gramsld_ray.evaluation.summary import write_summary
from gramsld_ray.inference.tasks.base import DETECTIONS_ARROW_TYPE
from gramsld_ray.method.pseudo_labels import sample_class_balanced, select_pseudo_labels, select_rare_class_images
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.pipeline.labelling import write_labels
from gramsld_ray.pipeline.selection import cluster_pool, select_images
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.report.page import ReportData, write_report
from gramsld_ray.runs.directory import RunDirectory, Step, write_table

_PART_SIZE, _DIRECTORY_SIZE, _CLUSTER_COUNT, _BOXES_PER_IMAGE = 500, 1000, 200, 5
_CLASSES = [f"class {index}" for index in range(20)]
_SIZE_WH = (640, 480)
_NO_LABELS = Labels([], {})
_PREDICTIONS = "predictions-generated"


def _format_image_name(row: int) -> str:
    return f"camera_{row // _DIRECTORY_SIZE:05}/frame_{row % _DIRECTORY_SIZE:04}.jpg"


def _build_context(root: Path, count: int, selection: str = "features") -> RunContext:
    """Every inference step is already finished, so Ray never starts."""
    run = RunDirectory(Location.parse(root / "run"))
    files = [ImageFile(_format_image_name(row), f"{100_000 + row}-1700000000000000000") for row in range(count)]
    return RunContext.create(run, Location.parse(root / "images"), files, Settings(selection=selection), _NO_LABELS)


def _build_list_array(values: np.ndarray | pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), values)


def _generate_boxes(counts: np.ndarray, rng: np.random.Generator) -> pa.Array:
    total = int(counts.sum())
    corners = rng.uniform(0, 280, (total, 2))
    xyxy = _build_list_array(
        np.hstack([corners, corners + rng.uniform(10, 200, (total, 2))]).ravel(), np.full(total, 4)
    )
    columns = xyxy, rng.integers(len(_CLASSES), size=total), rng.uniform(0.5, 1, total), np.zeros(total, bool)
    return pa.StructArray.from_arrays(
        [_build_list_array(column, counts) for column in columns], fields=list(DETECTIONS_ARROW_TYPE)
    )


def _generate_embeddings(rng: np.random.Generator, count: int, centres: np.ndarray) -> dict[str, object]:
    values = centres[rng.integers(_CLUSTER_COUNT, size=count)] + rng.random((count, centres.shape[1]), np.float32)
    # The backbone's values are bfloat16.
    values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return {
        "descriptor": _build_list_array(values.ravel(), np.full(count, centres.shape[1])),
        "entropy": 8 * rng.random(count),
    }


def _generate_predictions(rng: np.random.Generator, count: int) -> dict[str, object]:
    return {
        "size_wh": [_SIZE_WH] * count,
        "status": rng.choice(["confident", "doubtful"], count),
        "boxes": _generate_boxes(rng.poisson(_BOXES_PER_IMAGE, count), rng),
        "doubt": rng.random(count),
        "strangest": _generate_boxes(np.ones(count, int), rng),
    }


def _write_step(step: Step, count: int, generate_part: Callable[[np.random.Generator, int], dict[str, object]]) -> None:
    for index, start in enumerate(range(0, count, _PART_SIZE)):
        names = list(map(_format_image_name, range(start, min(start + _PART_SIZE, count))))
        columns = generate_part(np.random.default_rng(index), len(names))
        write_table(
            step.get_part_file(index), pa.table({"name": names, "error": pa.nulls(len(names), pa.string()), **columns})
        )
    step.finish()


class _SyntheticExecutor:
    """Writes random embeddings of `width` instead of running inference."""

    def __init__(self, width: int = 768) -> None:
        self.reporter = Reporter(quiet=True)
        self.centres = np.random.default_rng(0).random((_CLUSTER_COUNT, width), np.float32)

    def run_inference(self, job: InferenceJob, requirements: Requirements) -> None:
        if not job.step.is_done:
            _write_step(job.step, len(job.samples), partial(_generate_embeddings, centres=self.centres))

    def run_training(self, jobs: Sequence[object], requirements: Requirements) -> None:
        raise NotImplementedError("The measured stages run no training jobs.")

    def check_training(self, batch_size: int, requirements: Requirements) -> None:
        raise NotImplementedError("The measured stages run no training jobs.")


def generate_run(root: Path, count: int) -> None:
    (root / "originals").mkdir()
    (root / "images").mkdir()
    for row in range(_DIRECTORY_SIZE):
        Image.new("RGB", _SIZE_WH, "grey").save(root / "originals" / Path(_format_image_name(row)).name)
    for row in range(0, count, _DIRECTORY_SIZE):
        (root / "images" / _format_image_name(row)).parent.symlink_to(root / "originals")
    RunDirectory.check(root / "run").create()
    for selection in ("features", "paper"):
        _build_context(root, count, selection).embed_pool(_SyntheticExecutor(128 if selection == "paper" else 768))
    _write_step(Step(Location.parse(root / "run/steps" / _PREDICTIONS)), count, _generate_predictions)


def run_selection(root: Path, count: int, method: str) -> None:
    names = select_images(_build_context(root, count, method), _SyntheticExecutor(), "5%", _NO_LABELS)
    assert len(names) == round(count / 20)


def run_pseudo_label_selection(root: Path, count: int) -> None:
    """Cluster the pool and select one round's pseudo-labels from all of it, as with `round_pool: null`."""
    context, rng = _build_context(root, count), np.random.default_rng(0)
    settings, scores, remaining = context.settings, rng.poisson(_BOXES_PER_IMAGE, count), np.ones(count, bool)
    agreed = np.repeat(np.arange(count), scores), rng.integers(len(_CLASSES), size=scores.sum())
    new = select_pseudo_labels(
        scores, cluster_pool(context.embed_pool(_SyntheticExecutor()), settings), remaining, settings.beta
    )
    new |= select_rare_class_images(*agreed, rng.random(scores.sum()), new, ~new, settings.rare_class_quota)
    assert len(sample_class_balanced(*agreed, new, settings.round_images, rng)) == settings.round_images


def write_outputs(root: Path, count: int) -> None:
    """Write labels.json, and the report from the statistics that this collects."""
    run = RunDirectory(Location.parse(root / "run"))
    statistics = write_labels(run.labels, _CLASSES, [], Step(run.root / "steps" / _PREDICTIONS), {})
    boxes = {name: statistics.boxes[class_id] for class_id, name in enumerate(_CLASSES)}
    result = LabelResult(
        run=str(run.root),
        human=0,
        confident=statistics.statuses["confident"],
        doubtful=statistics.statuses["doubtful"],
        unreadable=0,
        boxes=boxes,
        input_size=291,
        rounds=[RoundResult(0, 0, 0, 0, 1, 0)],
        best_round=0,
        stop_reason="",
        seconds={"all": 1.0},
        provenance=Provenance("", 0, "", _PREDICTIONS),
        verdict=QualityAssessment("uncertain", "Generated rows.", [], [], ""),
        cross_validated=None,
        audits=[],
    )
    write_summary(run, result)
    write_report(
        run.root / "report.html", Location.parse(root / "images"), ReportData(result, boxes, [], statistics, [], {})
    )


def run_review(root: Path, count: int) -> None:
    assert review(root / "run", images=root / "images").audit


def run_export(root: Path, count: int, to: str) -> None:
    assert export(root / "run", to, root / "out", labels_only=True, quiet=True).images == count


def _measure_stage(stage: Callable[[Path, int], None], root: Path, count: int) -> tuple[float, float]:
    start = time.perf_counter()
    stage(root, count)
    return time.perf_counter() - start, read_peak_rss_gb()


def list_stages(formats: Sequence[str]) -> dict[str, Callable[[Path, int], None]]:
    """Return the stages in execution order: the later ones read labels.json."""
    return {
        "Selection by features": partial(run_selection, method="features"),
        "The paper's selection": partial(run_selection, method="paper"),
        "Clustering and pseudo-label selection": run_pseudo_label_selection,
        "labels.json and the report": write_outputs,
        "Review": run_review,
        **{f"Export as {to}": partial(run_export, to=to) for to in formats},
    }


def compare_stage(
    title: str, stage: Callable[[Path, int], None], small: tuple[Path, int], large: tuple[Path, int]
) -> Row:
    measurements = []
    for root, count in (small, large):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measurements.append(process.submit(_measure_stage, stage, root, count).result())
        Location.parse(root / "out").delete()
    small_result, large_result = (f"{seconds:.1f} s, {gb:.2f} GB" for seconds, gb in measurements)
    ratio = f"{measurements[1][0] / measurements[0][0]:.1f}"
    return f"{title}, {large[1]:,} images", large_result, f"{small[1]:,}: {small_result}", ratio


def measure_rows(small: int = 100_000, large: int = 1_000_000, formats: Sequence[str] = ("coco", "yolo")) -> list[Row]:
    with tempfile.TemporaryDirectory() as small_root, tempfile.TemporaryDirectory() as large_root:
        pools = (Path(small_root), small), (Path(large_root), large)
        for pool in pools:
            generate_run(*pool)
        return [compare_stage(title, stage, *pools) for title, stage in list_stages(formats).items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("small", type=int, nargs="?", default=100_000)
    parser.add_argument("large", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=["coco", "yolo"])
    print_rows(measure_rows(**vars(parser.parse_args())))
