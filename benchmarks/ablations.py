"""Accuracy at the defaults and with one thing changed, over several seeds, as Markdown.

Usage: python benchmarks/ablations.py SET... --run DIRECTORY [--variant NAME...] [--seeds 0 1 2] [--without-ray]

Each result is stored in DIRECTORY, so the same command resumes. Variants reuse each other's steps.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from without_ray import InProcessExecutor

from gramsld_ray.config.settings import load_settings, parse_pairs
from gramsld_ray.data.storage import Location
from gramsld_ray.engine.executor import Executor
from gramsld_ray.engine.ray_executor import RayExecutor
from gramsld_ray.evaluation.metrics import evaluate_labels
from gramsld_ray.method.agreement import select_final_labels
from gramsld_ray.pipeline.benchmark import Benchmark, LabelledDataset
from gramsld_ray.pipeline.labelling import train_model
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.lock import acquire_run_lock

# Settings, and a budget other than 5%.
VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "random-selection": {"selection": "random"},
    "paper-selection": {"selection": "paper"},
    "no-gram": {"alpha": 0.0},
    "no-cooccurrence": {"cooccurrence": "off"},
    "no-refiner": {"refine": False},
    "beta-0.5": {"beta": 0.5},
    "beta-1.5": {"beta": 1.5},
    "one-branch": {"branches": 1},
    **{f"budget-{percent}": {"budget": f"{percent}%"} for percent in (2, 2.5, 10)},
    "all-labels": {"budget": None},
}

Metrics = dict[str, float]


def compute_metrics(
    data: LabelledDataset, run: RunDirectory, executor: Executor, variant: str, common: dict[str, Any]
) -> Metrics:
    changes = VARIANTS[variant].copy()
    budget, metrics = changes.pop("budget", "5%"), {}
    varied = Benchmark(data, run, load_settings(overrides=common | changes), executor)
    if variant == "defaults":
        result = varied.run_all(budget, batches=3, full=False)
        metrics |= {"IT AP50": result.initial.ap50, "IT AP": result.initial.ap, "Pool precision": result.pool.precision}
        metrics |= {"Pool recall": result.pool.recall, "Pool IoU": result.pool.mean_iou}
    # Only the `selection` setting may change the key images.
    selecting = replace(varied, settings=load_settings(overrides=common | varied.settings.get_values("selection")))
    human = selecting.simulate_annotation(budget, batches=3) if budget else data.train.ground_truth
    model = train_model(varied.create_context(human), executor, human).model
    predictions = varied.predict_test_split(model)
    kept = {
        name: replace(image, boxes=select_final_labels(image.boxes, model.thresholds))
        for name, image in predictions.images.items()
    }
    ranked = evaluate_labels(predictions, data.test.ground_truth)
    final = evaluate_labels(replace(predictions, images=kept), data.test.ground_truth)
    metrics |= {"AP50": ranked.ap50, "AP": ranked.ap, "Precision": final.precision, "Recall": final.recall}
    if variant in ("defaults", "no-gram", "no-refiner") and (branches := varied.evaluate_branches(model)):
        metrics |= {"Branch 1": branches.first_ap50, "Branch 2": branches.second_ap50}
        metrics |= {"Error correlation": branches.error_correlation}
    return metrics


def measure_variant(data_set: Path, variant: str, seed: int, arguments: argparse.Namespace) -> Metrics:
    file = arguments.run / f"{data_set.name}-{variant}-{seed}.json"
    if not file.exists():
        data, run = LabelledDataset.read(Location.parse(data_set)), RunDirectory.check(arguments.run / data_set.name)
        run.create()
        reporter, common = Reporter(quiet=True), {"folds": 0, "seed": seed} | parse_pairs(arguments.set)
        with acquire_run_lock(run.root, reporter), RayExecutor(run.root, reporter) as ray_executor:
            executor = InProcessExecutor(reporter) if arguments.without_ray else ray_executor
            file.write_text(json.dumps(compute_metrics(data, run, executor, variant, common)))
    return json.loads(file.read_text())


def format_cell(values: list[float]) -> str:
    """The mean, and the standard deviation over the seeds."""
    decimals = 3 if max(values, default=0) <= 1 else 1
    spread = f" ± {np.std(values, ddof=1):.{decimals}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{decimals}f}{spread}" if values else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path, metavar="SET")
    parser.add_argument("--run", required=True, type=Path, metavar="DIRECTORY")
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--without-ray", action="store_true", help="compute in this process, on one thread")
    arguments = parser.parse_args()
    for data_set in arguments.sets:
        results = {
            variant: [measure_variant(data_set, variant, seed, arguments) for seed in arguments.seeds]
            for variant in arguments.variant
        }
        columns = list(dict.fromkeys(name for runs in results.values() for name in runs[0]))
        print(f"\n| `{data_set.name}` | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
        for variant, runs in results.items():
            print(
                f"| {variant} | {' | '.join(format_cell([r[name] for r in runs if name in r]) for name in columns)} |"
            )


if __name__ == "__main__":
    main()
