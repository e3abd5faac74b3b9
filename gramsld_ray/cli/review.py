"""The `review` command."""

from typing import Annotated

from typer import Option, Typer

import gramsld_ray
from gramsld_ray.cli.options import MovedImages, RunArgument
from gramsld_ray.cli.output import format_label_command, format_run_path, print_result
from gramsld_ray.data.command_lines import join_path

app = Typer()


@app.command()
def review(
    run: RunArgument,
    budget: Annotated[str | None, Option(metavar="N|5%", help="The number of images to review; 60 if unset.")] = None,
    audit: Annotated[int | None, Option(metavar="N", help="How many of them are random; half if unset.")] = None,
    images: MovedImages = None,
) -> None:
    """Export images to review: a random audit sample, which measures label quality, and the most doubtful."""
    result = gramsld_ray.review(run, budget, audit, images)
    command = format_label_command(run, images, "--labels", join_path(run, "inbox"))
    print_result(
        f"Chose {len(result.audit)} random images to audit and the {len(result.doubtful)} most doubtful: "
        f"{format_run_path(run, 'to_label.txt')}\n"
        f"Next, import them into your labelling tool: {result.package}/README.txt says how.\n"
        "Check every image, including those that appear correct: an uncorrected error counts as a correct label.\n"
        f"Then save the export in {format_run_path(run, 'inbox')}, and run:\n  {command}"
    )
