"""Human review of the automatic labels."""

from gramsld_ray.data.storage import PathLike
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.results import ReviewResult
from gramsld_ray.pipeline.review import prepare_review
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.lock import acquire_run_lock


def review(
    run: PathLike,
    budget: str | int | None = None,
    audit: int | None = None,
    images: PathLike | None = None,
    *,
    quiet: bool = False,
) -> ReviewResult:
    """Export `budget` images (default 60) for review, to RUN/to_label.txt and RUN/package.

    `audit` of them (default half) are a uniform random sample, and the others are the most uncertain images.
    `images` is the image directory, needed only if it has moved since `label`.
    """
    run_directory, reporter = RunDirectory.check(run), Reporter(quiet)
    if not run_directory.summary.is_file():
        raise GramsldError(f"{run_directory.root} has no automatic labels to review; run `gramsld label` first.")
    with acquire_run_lock(run_directory.root, reporter):
        return prepare_review(run_directory, images, budget, audit, reporter)
