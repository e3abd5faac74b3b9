"""Export, conversion and rescoring of labels."""

from typing import Annotated

from typer import Argument, Option, Typer

import gramsld_ray
from gramsld_ray.cli.options import Config, LabelFiles, MovedImages, Preset, RunArgument, SettingPairs
from gramsld_ray.cli.output import print_result

app = Typer()

OutputPath = Annotated[str, Option(metavar="PATH", help="A new file for coco or onnx; else a new or empty directory.")]
LabelsOnly = Annotated[bool, Option("--labels-only", help="Do not copy the images to the output.")]


@app.command()
def export(
    run: RunArgument,
    to: Annotated[str, Option(metavar="FORMAT", help="coco, yolo, voc, cvat or label-studio; onnx for the detector.")],
    out: OutputPath,
    confident: Annotated[bool, Option("--confident", help="Exclude the doubtful images.")] = False,
    images: MovedImages = None,
    labels_only: LabelsOnly = False,
) -> None:
    """Write a run's labels, or its detector, for another tool."""
    result = gramsld_ray.export(run, to, out, confident=confident, images=images, labels_only=labels_only)
    content = f"{result.images} images with {result.boxes} boxes" if result.images else "the detector"
    print_result(f"Wrote {content}: {result.out}")


@app.command()
def convert(
    labels: Annotated[list[str], Argument(metavar="LABELS...", help="Label files, archives or directories.")],
    images: Annotated[str, Option(metavar="DIR", help="The directory of the labelled images.")],
    to: Annotated[str, Option(metavar="FORMAT", help="coco, yolo, voc, cvat or label-studio.")],
    out: OutputPath,
    labels_only: LabelsOnly = False,
    config: Config = None,
    pairs: SettingPairs = None,
) -> None:
    """Read labels as `label` would, and write them in another format."""
    from gramsld_ray.config.settings import parse_pairs

    settings = parse_pairs(pairs or [])
    result = gramsld_ray.convert(labels, images, to, out, labels_only=labels_only, config=config, settings=settings)
    print_result(f"Wrote {result.images} images with {result.boxes} boxes: {result.out}")


@app.command()
def rescore(
    found: Annotated[str, Argument(metavar="FOUND", help="Any detector's boxes: a COCO dataset file or results list.")],
    labels: LabelFiles,
    out: Annotated[str, Option(metavar="FILE.json", help="A new file, in the format of FOUND.")],
    ids: Annotated[str | None, Option(metavar="FILE", help="For a results list, the COCO file of its ids.")] = None,
    preset: Preset = "cooccurrence",
    config: Config = None,
    pairs: SettingPairs = None,
) -> None:
    """Filter a detector's boxes by confidence and class co-occurrence."""
    from gramsld_ray.config.settings import parse_pairs

    settings = parse_pairs(pairs or [])
    result = gramsld_ray.rescore(found, labels, out, ids, preset=preset, config=config, settings=settings)
    changes = f"context added {result.rescued} and dropped {result.dropped}"
    print_result(f"Kept {result.kept} of {result.boxes} boxes; {changes}: {result.out}")
