"""The commands that the CLI prints can be pasted."""

import shlex

import pytest
from typer.main import get_command

from gramsld_ray import cli
from gramsld_ray.cli.output import format_label_command
from gramsld_ray.cli.tables import format_label_summary
from gramsld_ray.evaluation.assessment import QualityAssessment
from gramsld_ray.evaluation.audit import Provenance
from gramsld_ray.evaluation.results import LabelResult, RoundResult

RUN_URI = "s3://user:secret@bucket/my run?region=eu-west-1"


def parse_command(line):
    program, name, *arguments = shlex.split(line)
    assert program == "gramsld"
    return name, get_command(cli.app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize(
    ("automatic_count", "expected_names"), [(0, ["predict"]), (9, ["review", "select", "predict"])]
)
def test_label_summary_prints_commands_with_real_arguments(automatic_count, expected_names):
    result = LabelResult(
        **{"run": "s3://bucket/my run", "human": 5, "confident": automatic_count, "doubtful": 0, "unreadable": 0},
        **{"boxes": {}, "input_size": 98, "best_round": 0, "stop_reason": "", "seconds": {}, "audits": []},
        rounds=[RoundResult(0, 0, 0, 0, 1, 0)],
        provenance=Provenance("", 5, "", ""),
        verdict=QualityAssessment("poor", "", [], [], ""),
        cross_validated=None,
        images="/my images",
    )
    commands = [
        parse_command(line) for line in format_label_summary(result, RUN_URI).splitlines() if line.startswith("  ")
    ]
    assert [name for name, _ in commands] == expected_names
    for name, parameters in commands:
        assert parameters["run"] == "s3://bucket/my run?region=eu-west-1"
        assert name == "review" or parameters["images"] == "/my images"


def test_format_label_command_does_not_repeat_a_confirmation_of_blank_images(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    (tmp_path / "settings.yaml").write_text("empty_images: empty")
    _, parameters = parse_command(format_label_command(str(tmp_path), "images"))
    assert list(parameters["pairs"]) == ["empty_images=auto"]
