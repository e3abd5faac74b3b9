"""The `gramsld` command. Slow imports are deferred to the commands, so that `--help` is fast."""

import signal
import sys
from contextlib import AbstractContextManager, nullcontext

import typer

from gramsld_ray.cli import annotations, evaluation, exchange, labelling, prediction, review, tuning
from gramsld_ray.config.platforms import check_platform
from gramsld_ray.errors import GramsldError

app = typer.Typer(
    help="Label 5% of your images; get boxes for the rest and a detector.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _group in (labelling, review, annotations, prediction, exchange, tuning, evaluation):
    app.add_typer(_group.app)


def _expand_labels_flag(arguments: list[str]) -> list[str]:
    """Rewrite `--labels a b`, which a shell glob produces, as `--labels a --labels b`, which the parser needs."""
    if arguments[1:] and arguments[1].startswith("-"):
        # IMAGES follows the options, and must not be parsed as a label file.
        return arguments
    expanded: list[str] = []
    for argument in arguments:
        if expanded[-2:-1] == ["--labels"] and not argument.startswith("-"):
            expanded.append("--labels")
        expanded.append(argument)
    return expanded


def _report_command(arguments: list[str]) -> AbstractContextManager[None]:
    """The outermost progress stage. `dashboard` is idle by design, and help must load quickly."""
    if not arguments or arguments[0] == "dashboard" or "--help" in arguments:
        return nullcontext()
    from gramsld_ray.progress.reporter import Reporter

    return Reporter().report_stage(f"gramsld {arguments[0]}")


def main() -> None:
    # SIGTERM shuts Ray down as SIGINT does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        check_platform()
        with _report_command(sys.argv[1:]):
            app(_expand_labels_flag(sys.argv[1:]), prog_name="gramsld")
    except (GramsldError, OSError) as error:
        sys.exit(f"Error: {error}")
    except SystemExit as exit_request:
        if exit_request.code == 128 + signal.SIGINT:
            print("Interrupted. The same command resumes from the last finished step.", file=sys.stderr)
        raise
