import json
from pathlib import Path

from gramsld_ray.evaluation.assessment import QualityAssessment
from gramsld_ray.evaluation.audit import Audit, Provenance
from gramsld_ray.evaluation.intervals import Estimate, Proportion
from gramsld_ray.evaluation.results import LabelResult, RoundResult
from gramsld_ray.evaluation.summary import write_summary
from gramsld_ray.runs.directory import FORMAT_VERSION, RunDirectory


def test_write_summary_keeps_the_keys_of_format_1(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "format_1/run/summary.json").read_bytes())
    provenance = Provenance.parse(stored["origin"])
    estimate = Estimate(Proportion(0.5, 0.4, 0.6), Proportion(0.8, 0.7, 0.9), 3)
    result = LabelResult(
        *(stored[key] for key in ("run", "human", "confident", "doubtful", "unreadable", "boxes", "input_size")),
        rounds=[RoundResult(*entry.values()) for entry in stored["rounds"]],
        best_round=stored["delivered_round"],
        stop_reason=stored["stop_reason"],
        seconds=stored["seconds"],
        provenance=provenance,
        verdict=QualityAssessment(*stored["verdict"].values()),
        cross_validated=None,
        audits=[Audit(provenance, estimate, sample_size=4, requested_count=6)],
        images="pool",
    )
    write_summary(RunDirectory.check(tmp_path), result)

    expected_origin = stored["origin"] | {"revision": 0}
    expected_estimate = {
        "precision": {"value": 0.5, "low": 0.4, "high": 0.6},
        "recall": {"value": 0.8, "low": 0.7, "high": 0.9},
        "images": 3,
    }
    assert json.loads((tmp_path / "summary.json").read_bytes()) == stored | {
        "format": FORMAT_VERSION,
        "origin": expected_origin,
        "audits": [{"origin": expected_origin, "estimate": expected_estimate, "drawn": 4, "handed_out": 6}],
        "images": "pool",
    }
