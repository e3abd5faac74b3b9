"""The `select` and `label` commands."""

from typing import Annotated

from typer import Option, Typer

import gramsld_ray
from gramsld_ray.cli import options
from gramsld_ray.cli.output import format_command_line, format_flags, format_run_path, print_result
from gramsld_ray.data.command_lines import join_path

app = Typer()


@app.command()
def select(
    images: options.Images,
    run: options.Run,
    budget: options.Budget = "5%",
    classes: Annotated[str, Option(metavar="A,B", help="Class names for the labelling tool.")] = "",
    labels: options.LabelFiles = [],  # noqa: B006
    preset: options.Preset = "default",
    config: options.Config = None,
    pairs: options.SettingPairs = None,
    seed: options.Seed = None,
    address: options.Address = None,
) -> None:
    """Select the images to annotate."""
    class_names = [name.strip() for name in classes.split(",") if name.strip()]
    run_options = options.build_run_options(preset, config, pairs, address, seed=seed)
    selected_names = gramsld_ray.select(images, run, budget, class_names, labels, **run_options)
    flags = format_flags({"--preset": preset, "--config": config, "--seed": seed, "--address": address}, pairs)
    arguments = ["gramsld", "label", images, "--run", run, *flags, "--labels", join_path(run, "inbox")]
    print_result(
        f"Chose {len(selected_names)} images: {format_run_path(run, 'to_label.txt')}\n"
        f"To label them in Label Studio or CVAT, follow {format_run_path(run, 'package/README.txt')}\n"
        f"Draw a box around every object, save the export in {format_run_path(run, 'inbox')}, and run:\n"
        f"  {format_command_line(arguments)}"
    )


@app.command()
def label(
    images: options.Images,
    run: options.Run,
    labels: options.LabelFiles = [],  # noqa: B006
    preset: options.Preset = "default",
    detector: options.Detector = None,
    config: options.Config = None,
    pairs: options.SettingPairs = None,
    seed: options.Seed = None,
    address: options.Address = None,
) -> None:
    """Label the remaining images and train a detector. Repeating the command resumes it."""
    from gramsld_ray.cli.tables import format_label_summary

    run_options = options.build_run_options(preset, config, pairs, address, seed=seed, detector=detector)
    print_result(format_label_summary(gramsld_ray.label(images, run, labels, **run_options), run, address))
