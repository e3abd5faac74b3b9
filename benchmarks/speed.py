"""Measure gramsld and each baseline on the same machine, and print a Markdown table.

Usage: python benchmarks/speed.py SET [--only PART...]

SET has train/, test/, train.json and test.json (COCO). The machine must be otherwise idle.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import fine_tuning
import job_speed
import latency
import million_rows
import paper_recipe
import pool_growth
import pool_pass
import start_up
from measuring import Row, measure_command, print_rows

import gramsld_ray


def measure_job(dataset: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        run, predictions, onnx_file = (Path(directory, name) for name in ("run", "predictions.json", "model.onnx"))
        seconds, row = job_speed.measure_first_run(dataset, run)
        yield row
        measure_command("predict", run, dataset / "test", "--out", predictions, "--min-score", 0)
        measure_command("export", run, "--to", "onnx", "--out", onnx_file)
        yield from latency.measure_rows(run, onnx_file, dataset / "test")
        yield job_speed.measure_second_run(dataset, run, seconds)
        yield from paper_recipe.measure_rows(dataset, seconds)
        yield from fine_tuning.measure_rows(dataset, seconds, gramsld_ray.evaluate(predictions, dataset / "test.json"))


PARTS: dict[str, Callable[[Path], Iterable[Row]]] = {
    "job": measure_job,
    "pass": pool_pass.measure_rows,
    "large-images": lambda dataset: pool_pass.measure_rows(dataset, megapixels=12),
    "start-up": lambda _: start_up.measure_rows(),
    "growth": lambda _: pool_growth.measure_rows(),
    "million": lambda _: million_rows.measure_rows(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, metavar="SET")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    arguments = parser.parse_args()
    print_rows(chain.from_iterable(PARTS[part](arguments.dataset) for part in arguments.only))
