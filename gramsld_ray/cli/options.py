"""The arguments and options that several commands accept."""

from typing import Annotated, Any

from typer import Argument, Option

from gramsld_ray.config.families import FAMILIES

Images = Annotated[str, Argument(metavar="IMAGES", help="Images or videos: a directory, a file or a pyarrow.fs URI.")]
Run = Annotated[str, Option(metavar="DIR", help="The run directory, for results and completed steps.")]
RunArgument = Annotated[str, Argument(metavar="RUN", help="The run directory.")]
MovedImages = Annotated[str | None, Option(metavar="DIR", help="The image directory, if it has moved since `label`.")]
Budget = Annotated[str, Option(metavar="5%|N", help="The number of images to annotate.")]
LabelFiles = Annotated[
    list[str], Option(metavar="FILE...", help="Label files, archives or directories; later ones take precedence.")
]
Preset = Annotated[str, Option(metavar="NAME", help="default, or paper or cooccurrence to follow one paper.")]
Detector = Annotated[str | None, Option(metavar="NAME", help=f"{', '.join(FAMILIES)}, or a plug-in as module:Class.")]
Config = Annotated[str | None, Option(metavar="FILE", help="Settings in YAML, such as a run's settings.yaml.")]
SettingPairs = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting; may be repeated.")]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="A Ray cluster; by default an embedded Ray starts.")]


def build_run_options(
    preset: str, config: str | None, pairs: list[str] | None, address: str | None, **overrides: object
) -> dict[str, Any]:
    """The keyword arguments of an API function; `overrides` that are not None replace the `--set` `pairs`."""
    from gramsld_ray.config.settings import parse_pairs

    flags = {name: value for name, value in overrides.items() if value is not None}
    return {"preset": preset, "config": config, "settings": parse_pairs(pairs or []) | flags, "address": address}
