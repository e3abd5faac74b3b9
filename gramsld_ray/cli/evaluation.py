"""Evaluation against ground truth."""

from typing import Annotated

from typer import Argument, Option, Typer

import gramsld_ray
from gramsld_ray.cli import options
from gramsld_ray.cli.output import print_result

app = Typer()


@app.command()
def evaluate(
    found: Annotated[str, Argument(metavar="FOUND", help="A COCO dataset file or results list.")],
    truth: Annotated[str, Argument(metavar="TRUTH", help="A COCO dataset file.")],
    min_score: Annotated[float, Option(metavar="S", help="The score threshold for precision and recall.")] = 0.0,
) -> None:
    """Score predictions against ground truth: AP50, AP, precision and recall, per class."""
    from gramsld_ray.cli.tables import build_evaluation_table

    print_result(build_evaluation_table(gramsld_ray.evaluate(found, truth, min_score)))


@app.command()
def benchmark(
    data_set: Annotated[str, Argument(metavar="SET", help="A directory: train/, test/, train.json, test.json.")],
    run: Annotated[str | None, Option(metavar="DIR", help="The run directory; temporary by default.")] = None,
    budget: options.Budget = "5%",
    full: Annotated[bool, Option(help="Also train on all labels, for FS and DIFF.")] = True,
    batches: Annotated[int, Option(metavar="N", help="Spend the budget in up to this many selections.")] = 3,
    preset: options.Preset = "default",
    detector: options.Detector = None,
    config: options.Config = None,
    pairs: options.SettingPairs = None,
    seed: options.Seed = None,
    address: options.Address = None,
) -> None:
    """Simulate the annotator on a fully labelled dataset, and evaluate the result."""
    from gramsld_ray.cli.tables import build_benchmark_tables

    run_options = options.build_run_options(preset, config, pairs, address, seed=seed, detector=detector)
    result = gramsld_ray.benchmark(data_set, run, budget, full, batches=batches, **run_options)
    print_result(build_benchmark_tables(result))


@app.command()
def demo(
    folder: Annotated[str, Argument(metavar="DIR", help="The directory for the dataset and the run.")] = "gramsld-demo",
    preset: options.Preset = "default",
    detector: options.Detector = None,
    config: options.Config = None,
    pairs: options.SettingPairs = None,
    seed: options.Seed = None,
    address: options.Address = None,
) -> None:
    """Generate a synthetic dataset and run `benchmark` on it."""
    from gramsld_ray.cli.tables import build_benchmark_tables, format_label_summary

    run_options = options.build_run_options(preset, config, pairs, address, seed=seed, detector=detector)
    result = gramsld_ray.demo(folder, **run_options)
    print_result(build_benchmark_tables(result))
    print_result(format_label_summary(result.labelling, f"{folder}/run", address))
