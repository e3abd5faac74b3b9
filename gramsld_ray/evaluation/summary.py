"""The stored schema of RUN/summary.json. Programs read these keys, so they do not follow attribute names."""

from typing import Any

from gramsld_ray.evaluation.intervals import Estimate
from gramsld_ray.evaluation.results import LabelResult
from gramsld_ray.runs.directory import FORMAT_VERSION, RunDirectory, write_json


def write_summary(run: RunDirectory, result: LabelResult) -> None:
    summary = {
        "format": FORMAT_VERSION,
        "run": result.run,
        "human": result.human,
        "confident": result.confident,
        "doubtful": result.doubtful,
        "unreadable": result.unreadable,
        "boxes": result.boxes,
        "input_size": result.input_size,
        "rounds": [
            {
                "number": entry.number,
                "admitted": entry.pseudo_labelled_count,
                "scored": entry.scored_count,
                "boxes": entry.agreed_box_count,
                "agreement": entry.agreement,
                "mistakes": entry.error_count,
            }
            for entry in result.rounds
        ],
        "delivered_round": result.best_round,
        "stop_reason": result.stop_reason,
        "seconds": result.seconds,
        "origin": result.provenance.serialise(),
        "verdict": {
            "grade": result.verdict.grade,
            "headline": result.verdict.headline,
            "figures": result.verdict.measurements,
            "warnings": result.verdict.warnings,
            "advice": result.verdict.advice,
        },
        "cross_validated": result.cross_validated and _serialise_estimate(result.cross_validated),
        "audits": [
            {
                "origin": audit.provenance.serialise(),
                "estimate": _serialise_estimate(audit.estimate),
                "drawn": audit.sample_size,
                "handed_out": audit.requested_count,
            }
            for audit in result.audits
        ],
        "images": result.images,
    }
    write_json(run.summary, summary)


def _serialise_estimate(estimate: Estimate) -> dict[str, Any]:
    proportions = {"precision": estimate.precision, "recall": estimate.recall}
    stored = {key: {"value": p.value, "low": p.low, "high": p.high} for key, p in proportions.items()}
    return {**stored, "images": estimate.images}
