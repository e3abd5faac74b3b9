"""Reproduce the two papers' tables on a labelled dataset, as Markdown, in test AP50.

Usage: python benchmarks/paper_tables.py SET --run DIRECTORY --detector retinanet faster-rcnn [--table first]

Each detector's variants share DIRECTORY/DETECTOR, so a training that they have in common runs once, and the same
command resumes.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import gramsld_ray
from gramsld_ray.config.settings import parse_pairs
from gramsld_ray.evaluation.results import BenchmarkResult

Variant = Callable[..., BenchmarkResult]


def compute_gram_sld_row(run_benchmark: Variant) -> list[float]:
    with_gram, without_gram = run_benchmark("paper", full=True), run_benchmark("paper", alpha=0.0)
    assert with_gram.full is not None
    gram_sld, full = with_gram.gram_sld.ap50, with_gram.full.ap50
    return [with_gram.initial.ap50, gram_sld, full, full - gram_sld, without_gram.gram_sld.ap50]


def compute_cooccurrence_row(run_benchmark: Variant) -> list[float]:
    without_cooccurrence, with_cooccurrence = (
        run_benchmark("cooccurrence", cooccurrence="off"),
        run_benchmark("cooccurrence"),
    )
    return [with_cooccurrence.initial.ap50, without_cooccurrence.gram_sld.ap50, with_cooccurrence.gram_sld.ap50]


TABLES = {
    "first": (compute_gram_sld_row, ["IT", "Gram-SLD", "FS", "DIFF", "Without the Gram loss"]),
    "second": (compute_cooccurrence_row, ["Supervised", "ρ alone", "ρ with ρ_co"]),
}


def run_variant(
    arguments: argparse.Namespace, detector: str, preset: str, full: bool = False, **overrides: Any
) -> BenchmarkResult:
    settings = parse_pairs(arguments.set) | {"detector": detector} | overrides
    run = f"{arguments.run}/{detector.replace(':', '.')}"
    options = {"preset": preset, "config": arguments.config, "settings": settings, "address": arguments.address}
    return gramsld_ray.benchmark(arguments.dataset, run, arguments.budget, full, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", metavar="SET")
    parser.add_argument("--run", required=True, metavar="DIRECTORY")
    parser.add_argument("--detector", nargs="+", default=["retinanet", "faster-rcnn"])
    parser.add_argument("--table", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--budget", default="5%")
    parser.add_argument("--config", metavar="FILE")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--address")
    arguments = parser.parse_args()
    for compute_row, headings in (TABLES[name] for name in arguments.table):
        print(f"\n| Detector | {' | '.join(headings)} |\n|---|{'---:|' * len(headings)}", flush=True)
        for detector in arguments.detector:
            values = compute_row(partial(run_variant, arguments, detector))
            print(f"| `{detector}` | {' | '.join(f'{value:.1f}' for value in values)} |", flush=True)


if __name__ == "__main__":
    main()
