"""The `predict` command."""

from typing import Annotated

from typer import Argument, Option, Typer

import gramsld_ray
from gramsld_ray.cli.options import Address, Images
from gramsld_ray.cli.output import print_result, redact_path

app = Typer()


@app.command()
def predict(
    run: Annotated[str, Argument(metavar="RUN", help="A run directory, or its model directory.")],
    images: Images,
    out: Annotated[str, Option(metavar="FILE.json", help="The COCO file to write.")],
    min_score: Annotated[float | None, Option(metavar="S", help="Keep all boxes with at least this score.")] = None,
    draw: Annotated[str | None, Option(metavar="DIR", help="Also save each image with its boxes drawn in.")] = None,
    fps: Annotated[float, Option(metavar="N", help="Frames to sample per second of video.")] = 1.0,
    detector: Annotated[str | None, Option(metavar="MODULE:CLASS", help="Allow importing this plug-in.")] = None,
    address: Address = None,
) -> None:
    """Run the trained detector on new images or video."""
    result = gramsld_ray.predict(
        run, images, out, min_score, detector=detector, draw=draw, frames_per_second=fps, address=address
    )
    print_result(f"Found {result.boxes} boxes in {result.images} images: {result.out}")
    if draw is not None:
        print_result(f"Drawings: {redact_path(draw)}")
