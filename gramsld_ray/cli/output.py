"""Printing of results and of suggested commands, without the credentials of URIs."""

import shlex
from typing import TYPE_CHECKING

from gramsld_ray.data.command_lines import join_path

if TYPE_CHECKING:
    from rich.console import RenderableType


def redact_path(path: str) -> str:
    """`path` without the credentials and query of a URI."""
    from gramsld_ray.data.storage import Location

    return str(Location.parse(path)) if "://" in path else path


def format_run_path(run: str, relative_path: str) -> str:
    """The display path of a file in the run directory `run`."""
    return join_path(redact_path(run), relative_path)


def format_command_line(arguments: list[str]) -> str:
    """`arguments` quoted for a shell, without the credentials of URIs."""
    from gramsld_ray.data.storage import redact_credentials

    return shlex.join(map(redact_credentials, arguments))


def format_flags(flags: dict[str, object], pairs: list[str] | None = None) -> list[str]:
    """The arguments that repeat `flags` and `--set pairs`, without the unset flags and the default preset."""
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
    return [flag for flag in arguments if flag != "--preset=default"] + [f"--set={pair}" for pair in pairs or ()]


def format_label_command(run: str, images: str | None = None, *arguments: str) -> str | None:
    """The command that labels `run` again with its last settings. None if its images are not recorded."""
    from gramsld_ray.config.settings import read_yaml
    from gramsld_ray.runs.directory import RunDirectory
    from gramsld_ray.runs.image_source import read_recorded_images

    run_directory = RunDirectory.check(run)
    if not (images := images or read_recorded_images(run_directory)):
        return None
    config = []
    if run_directory.settings.is_file():
        config = ["--config", join_path(run, "settings.yaml")]
        # A confirmation of blank images applies to one batch only.
        if read_yaml(run_directory.settings).get("empty_images") == "empty":
            config.append("--set=empty_images=auto")
    return format_command_line(["gramsld", "label", images, "--run", run, *config, *arguments])


def print_result(result: "RenderableType") -> None:
    from gramsld_ray.progress.reporter import create_plain_console

    create_plain_console().print(result)
