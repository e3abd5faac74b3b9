"""Evaluation against ground truth."""

import os
import tempfile
from pathlib import Path

from gramsld_ray.api.inputs import Overrides
from gramsld_ray.config.min_score import check_min_score
from gramsld_ray.config.settings import load_settings
from gramsld_ray.data.command_lines import join_path
from gramsld_ray.data.storage import Location, PathLike, resolve_output_location
from gramsld_ray.datasets.labels import Labels, read_dataset, read_predictions
from gramsld_ray.engine.ray_executor import RayExecutor
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.metrics import Evaluation, evaluate_labels
from gramsld_ray.evaluation.results import BenchmarkResult
from gramsld_ray.pipeline.selection import parse_budget
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.importing import replace_benchmark_labels
from gramsld_ray.runs.lock import acquire_run_lock
from gramsld_ray.runs.transaction import OutputRecorder, Transaction

_DEMO_POOL, _DEMO_TEST = 300, 60


def evaluate(found: PathLike, truth: PathLike, min_score: float = 0.0) -> Evaluation:
    """Score the boxes of one COCO file against those of another. `min_score` does not affect AP.

    Of a run's labels.json only the automatic images are scored; `human_images_excluded` counts the others.
    """
    check_min_score(min_score)
    ground_truth = read_dataset(truth)
    return evaluate_labels(read_predictions(found, truth, ground_truth.images), ground_truth, min_score)


def benchmark(
    data_set: PathLike,
    run: PathLike | None = None,
    budget: str | int = "5%",
    full: bool = True,
    *,
    batches: int = 3,
    preset: str = "default",
    config: PathLike | None = None,
    settings: Overrides = None,
    address: str | None = None,
    quiet: bool = False,
) -> BenchmarkResult:
    """Simulate the annotator on a directory with train/, test/, train.json and test.json. `full` adds FS.

    The budget is spent in up to `batches` calls of `select`, each with the labels so far.
    """
    if batches < 1:
        raise GramsldError(f"A benchmark needs at least 1 batch, not {batches}.")
    run_settings, reporter = load_settings(preset, config, settings), Reporter(quiet)
    if address and run is None:
        raise GramsldError("On a cluster, a benchmark needs a run directory that the workers can see.")
    from gramsld_ray.pipeline.benchmark import Benchmark, LabelledDataset

    labelled = LabelledDataset.read(Location.parse(data_set))
    pool = len(labelled.train.files)
    if parse_budget(budget, pool, pool) == pool:
        raise GramsldError(f"A budget of {budget} leaves no image for the benchmark to label.")
    run_directory = RunDirectory.check(tempfile.mkdtemp(prefix="gramsld-") if run is None else run)
    run_directory.create()
    with acquire_run_lock(run_directory.root, reporter), RayExecutor(run_directory.root, reporter, address) as executor:
        transaction = Transaction(run_directory, reporter)
        directory, fingerprints = labelled.train.images, dict(labelled.train.files)
        transaction.stage_output_changes(directory)
        transaction.commit()

        def store_labels(labels: Labels) -> OutputRecorder:
            replace_benchmark_labels(transaction, labels, directory, fingerprints)
            transaction.commit()
            return OutputRecorder(transaction, join_path(os.fspath(data_set), "train"), directory, fingerprints)

        result = Benchmark(labelled, run_directory, run_settings, executor).run_all(budget, batches, full, store_labels)
    # A temporary run stays after a failure, for the log that the message points to.
    if run is None:
        run_directory.root.delete()
    return result


def demo(
    folder: PathLike = "gramsld-demo",
    *,
    preset: str = "default",
    config: PathLike | None = None,
    settings: Overrides = None,
    address: str | None = None,
    quiet: bool = False,
) -> BenchmarkResult:
    """Generate a synthetic dataset into `folder`/scenes, and run the whole job on them in `folder`/run."""
    run_settings = load_settings(preset, config, settings)
    root = resolve_output_location(folder)
    if not root.is_local or root.is_file():
        raise GramsldError(f"The demo needs a directory on this machine, which {root} is not.")
    scenes = Path(root.path, "scenes")
    if not scenes.exists():
        from gramsld_ray.datasets.synthetic import generate_dataset

        scenes.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scenes.parent) as partial:
            generate_dataset(Path(partial, "scenes"), _DEMO_POOL, _DEMO_TEST, seed=0)
            Path(partial, "scenes").rename(scenes)
    run, values = scenes.parent / "run", run_settings.model_dump()
    return benchmark(scenes, run, full=False, batches=1, settings=values, address=address, quiet=quiet)
