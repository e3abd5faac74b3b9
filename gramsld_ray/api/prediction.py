"""The trained detector on new images."""

import math
from functools import partial
from typing import TYPE_CHECKING

from gramsld_ray.config.min_score import check_min_score
from gramsld_ray.data.listing import locate_images
from gramsld_ray.data.storage import Location, PathLike, resolve_output_location
from gramsld_ray.data.visualisation import DrawingWriter
from gramsld_ray.datasets.formats.coco_writer import is_prediction_file
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.results import PredictResult
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory

if TYPE_CHECKING:
    from gramsld_ray.inference.loaded_detector import LoadedDetector


def load(run: PathLike, detector: str | None = None) -> "LoadedDetector":
    """The detector of a run, or of its `model` directory, to call on RGB arrays. It needs no Ray.

    A custom detector is imported only if `detector` repeats its import path.
    """
    from gramsld_ray.inference.loaded_detector import LoadedDetector
    from gramsld_ray.inference.model import Model

    return LoadedDetector(Model.load(_resolve_model_directory(Location.parse(run)), detector))


def predict(
    run: PathLike,
    images: PathLike,
    out: PathLike,
    min_score: float | None = None,
    *,
    detector: str | None = None,
    draw: PathLike | None = None,
    frames_per_second: float = 1.0,
    address: str | None = None,
    quiet: bool = False,
) -> PredictResult:
    """Write the boxes of RUN's detector as COCO: those that reach `min_score`, or pass `rho` and `rho_co`.

    `images` is a directory, an image or a video. The directory `draw` gets each image and frame with its boxes.
    `detector` is as for `load`.
    """
    check_min_score(min_score)
    if not 0 < frames_per_second < math.inf:
        raise GramsldError(f"The frames per second must be a number above 0, not {frames_per_second}.")
    target, reporter = resolve_output_location(out), Reporter(quiet)
    drawing_directory = None if draw is None else resolve_output_location(draw)
    with reporter.report_stage("Listing the images"):
        run_directory = RunDirectory.check(run)
        directory, files = locate_images(Location.parse(images), run_directory.root, frames_per_second)
    if target.is_directory() or not target.name.lower().endswith(".json"):
        raise GramsldError(f"The output {target} must be the name of a .json file.")
    if run_directory.is_reserved_path(target):
        raise GramsldError(f"The output {target} would replace a file of the run; choose another name.")
    if target.is_file() and not is_prediction_file(target):
        raise GramsldError(f"The output {target} exists and was not written by `predict`; choose another name.")
    drawings = None if drawing_directory is None else DrawingWriter(directory, drawing_directory)
    if drawings:
        if run_directory.is_reserved_path(drawings.directory) or drawings.directory == target:
            raise GramsldError(f"{drawings.directory} is taken by the run or the output; draw into another directory.")
        drawings.check_overwrite(file.name for file in files)
    from gramsld_ray.engine.ray_executor import RayExecutor
    from gramsld_ray.inference.model import Model
    from gramsld_ray.pipeline.prediction import predict_directory

    create_executor = partial(RayExecutor, reporter=reporter, address=address)
    with reporter.report_stage("Predicting"):
        model = Model.load(_resolve_model_directory(run_directory.root), detector)
        return predict_directory(model, directory, files, target, min_score, drawings, create_executor, reporter)


def _resolve_model_directory(run_or_model: Location) -> Location:
    return run_or_model if (run_or_model / "model.json").is_file() else RunDirectory(run_or_model).model
