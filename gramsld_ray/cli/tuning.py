"""The `tune` and `dashboard` commands."""

from contextlib import suppress
from typing import Annotated

from typer import Option, Typer

import gramsld_ray
from gramsld_ray.cli import options
from gramsld_ray.cli.output import format_command_line, format_flags, print_result
from gramsld_ray.data.command_lines import join_path

app = Typer()


@app.command()
def tune(
    images: options.Images,
    run: options.Run,
    labels: options.LabelFiles = [],  # noqa: B006
    trials: Annotated[int, Option(metavar="N", help="The total trial count, including completed trials.")] = 16,
    space: Annotated[str | None, Option(metavar="FILE", help="YAML with the choices or range of each value.")] = None,
    preset: options.Preset = "default",
    detector: options.Detector = None,
    config: options.Config = None,
    pairs: options.SettingPairs = None,
    seed: options.Seed = None,
    address: options.Address = None,
) -> None:
    """Search α, β, δ_acc, δ_iou, ρ and ρ_co on the human labels."""
    run_options = options.build_run_options(preset, config, pairs, address, seed=seed, detector=detector)
    result = gramsld_ray.tune(images, run, labels, trials, space, **run_options)
    flags = ["--config", join_path(run, "best.yaml"), *format_flags({"--address": address})]
    command = format_command_line(["gramsld", "label", images, "--run", run, *flags])
    print_result(
        f"{result.completed} trials completed, {result.pruned} were pruned and {result.failed} failed.\n"
        f"{result.reason}\n"
        f"{'New' if result.replaced else 'Unchanged'} values: "
        f"{', '.join(f'{name} {value:.3g}' for name, value in result.values.items())}\n"
        f"Next, label with them:\n  {command}"
    )


@app.command()
def dashboard(
    run: options.RunArgument,
    port: Annotated[int, Option(metavar="N", help="On 127.0.0.1; 0 for any free port.")] = 8080,
) -> None:
    """Serve a dashboard of a running or finished search. Ctrl-C stops only the dashboard."""
    with suppress(KeyboardInterrupt):
        gramsld_ray.dashboard(run, port)
