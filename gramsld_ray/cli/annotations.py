"""The sources and classes of a run's human labels."""

from typing import Annotated

from typer import Argument, Typer

import gramsld_ray
from gramsld_ray.cli.options import RunArgument
from gramsld_ray.cli.output import format_label_command, print_result

app = Typer()

Source = Annotated[str, Argument(metavar="SOURCE", help="A number or path from `list-sources`.")]
TargetName = Annotated[str, Argument(metavar="TARGET", help="The class to keep.")]
ClassName = Annotated[str, Argument(metavar="NAME", help="A class name.")]


@app.command()
def list_sources(run: RunArgument) -> None:
    """List the label files, edits and class changes that a run holds."""
    from gramsld_ray.cli.tables import build_sources_table

    print_result(build_sources_table(gramsld_ray.list_sources(run)))


@app.command()
def withdraw_source(run: RunArgument, source: Source) -> None:
    """Stop using a source. The labels that it replaced apply again."""
    for summary in gramsld_ray.withdraw_source(run, source):
        print_result(f"Withdrew source {summary.number}: {summary.source}")
    _print_next_command(run)


@app.command()
def list_classes(run: RunArgument) -> None:
    """List the classes of a run, one per line."""
    print_result("\n".join(gramsld_ray.list_classes(run)))


@app.command()
def add_class(run: RunArgument, name: ClassName) -> None:
    """Add a class, or restore a removed one."""
    _print_classes(run, gramsld_ray.add_class(run, name))


@app.command()
def remove_class(run: RunArgument, name: ClassName) -> None:
    """Exclude a class and its boxes."""
    _print_classes(run, gramsld_ray.remove_class(run, name))


@app.command()
def rename_class(run: RunArgument, name: ClassName, new_name: Annotated[str, Argument(metavar="NEW_NAME")]) -> None:
    """Rename a class, in its labels and audits."""
    _print_classes(run, gramsld_ray.rename_class(run, name, new_name))


@app.command()
def merge_classes(run: RunArgument, name: ClassName, target: TargetName) -> None:
    """Merge the class NAME into the class TARGET."""
    _print_classes(run, gramsld_ray.merge_classes(run, name, target))


def _print_classes(run: str, class_names: list[str]) -> None:
    print_result(f"Classes: {', '.join(class_names)}")
    _print_next_command(run)


def _print_next_command(run: str) -> None:
    if command := format_label_command(run):
        print_result(f"Next, update labels.json and the detector:\n  {command}")
