"""The search for better thresholds, and its live view."""

from collections.abc import Mapping
from typing import Any

from gramsld_ray.api.inputs import Overrides, Sources, open_run, require_boxes
from gramsld_ray.config.settings import load_settings, read_yaml
from gramsld_ray.data.storage import Location, PathLike
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.results import TuneResult
from gramsld_ray.pipeline.tuning.search_space import DEFAULT_SPACE, build_distributions
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory


def tune(
    images: PathLike,
    run: PathLike,
    labels: Sources = (),
    trials: int = 16,
    space: PathLike | Mapping[str, Any] | None = None,
    *,
    preset: str = "default",
    config: PathLike | None = None,
    settings: Overrides = None,
    address: str | None = None,
    quiet: bool = False,
) -> TuneResult:
    """Search the six thresholds on held-out human labels, and write RUN/best.yaml. Run again, it resumes.

    `labels` are added to those that the run holds.
    """
    run_settings, reporter = load_settings(preset, config, settings), Reporter(quiet)
    if trials < 2:
        raise GramsldError(f"A search needs at least 2 trials, not {trials}.")
    if not isinstance(space, Mapping):
        space = DEFAULT_SPACE if space is None else read_yaml(Location.parse(space))
    starts = [run_settings, load_settings(preset, overrides=run_settings.get_values("detector"))]
    searched = build_distributions(space, starts)
    with open_run(images, run, labels, run_settings, reporter, require_boxes) as opened:
        from gramsld_ray.engine.ray_executor import RayExecutor
        from gramsld_ray.pipeline.context import RunContext
        from gramsld_ray.pipeline.tuning.threshold_search import tune_thresholds

        with RayExecutor(opened.run.root, reporter, address) as executor:
            context = RunContext.create(opened.run, opened.directory, opened.files, run_settings, opened.labels)
            return tune_thresholds(context, executor, opened.labels, searched, starts, trials)


def dashboard(run: PathLike, port: int = 8080, *, quiet: bool = False) -> None:
    """Serve the live view of RUN's searches on loopback, until interrupted."""
    run_directory = RunDirectory.check_existing(run, "start `gramsld tune`")
    from gramsld_ray.pipeline.tuning.dashboard import create_dashboard_server

    with create_dashboard_server(run_directory, port) as server:
        Reporter(quiet).log_info(f"The searches of {run_directory.root} are at http://127.0.0.1:{server.server_port}/")
        server.serve_forever()
