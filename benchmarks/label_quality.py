"""Measure the audit intervals' coverage and the uncertainty ranking of a finished run, against ground truth.

Usage: python benchmarks/label_quality.py RUN GROUND_TRUTH.json
"""

import json
import sys

import numpy as np

from gramsld_ray.datasets.classes import remap_class_ids
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.evaluation.audit import sample_review_rows
from gramsld_ray.evaluation.comparison import count_matches
from gramsld_ray.evaluation.intervals import Estimate
from gramsld_ray.pipeline.inference_jobs import parse_prediction_row
from gramsld_ray.runs.directory import RunDirectory, Step

AUDIT_COUNT, AUDIT_IMAGE_COUNT = 1000, 30


def main(run: RunDirectory, ground_truth_file: str) -> None:
    summary, ground_truth = json.loads(run.summary.read()), read_dataset(ground_truth_file)
    new_ids = [ground_truth.classes.index(name) for name in summary["boxes"]]
    rows = [row for row in Step(run.root / "steps" / summary["origin"]["step"]).iter_rows() if not row["error"]]
    counts = np.array(
        [
            count_matches(remap_class_ids(image.boxes, new_ids), ground_truth.images[image.name].boxes)
            for image in map(parse_prediction_row, rows)
        ]
    )
    uncertainties = np.array([row["doubt"] for row in rows])

    assessment = summary["verdict"]
    print(assessment["headline"], *assessment["figures"], *assessment["warnings"], sep="\n")
    population = Estimate.from_counts(counts.tolist())
    audits = [
        Estimate.from_counts(counts[sample_review_rows(uncertainties, AUDIT_IMAGE_COUNT, 0, seed)[0]].tolist())
        for seed in range(AUDIT_COUNT)
    ]
    for name in ("precision", "recall"):
        true_value = getattr(population, name).value
        low, high = np.array(
            [(proportion.low, proportion.high) for proportion in (getattr(audit, name) for audit in audits)]
        ).T
        coverage, width = np.mean((low <= true_value) & (true_value <= high)), 100 * np.mean(high - low)
        print(f"{name} {true_value:.1%}: inside {coverage:.1%} of the intervals, which are {width:.1f} points wide")
    errors = counts[:, 1:].sum(axis=1)
    _, uncertain_rows = sample_review_rows(uncertainties, 0, len(rows) // 10, 0)
    print(f"The most uncertain tenth of the images has {errors[uncertain_rows].sum()} of {errors.sum()} errors.")


if __name__ == "__main__":
    main(RunDirectory.check(sys.argv[1]), sys.argv[2])
