"""Selection of a review batch from the stored automatic labels. Neither Ray nor torch is needed."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.storage import PathLike
from gramsld_ray.datasets.annotation_package import write_package
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.audit import Provenance, sample_review_rows, save_audit
from gramsld_ray.evaluation.results import REVIEW_BUDGET, ReviewResult
from gramsld_ray.pipeline.inference_jobs import parse_prediction_row
from gramsld_ray.pipeline.selection import parse_budget
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.binding import bind_annotations
from gramsld_ray.runs.content import read_fingerprints
from gramsld_ray.runs.directory import RunDirectory, Step, read_versioned
from gramsld_ray.runs.image_changes import find_image_changes
from gramsld_ray.runs.image_source import resolve_images_directory
from gramsld_ray.runs.sources import create_inbox
from gramsld_ray.runs.transaction import Transaction


def prepare_review(
    run: RunDirectory, images: PathLike | None, budget: str | int | None, audit: int | None, reporter: Reporter
) -> ReviewResult:
    summary = read_versioned(run.summary) if run.summary.is_file() else {}
    if "origin" not in summary:
        raise GramsldError(f"{run.root} has no automatic labels to review; run `gramsld label` first.")
    provenance, automatic = Provenance.parse(summary["origin"]), summary["confident"] + summary["doubtful"]
    step = Step(run.root / "steps" / provenance.step)
    if not automatic:
        raise GramsldError(f"Every image of {run.root} has human labels, so there is nothing to review.")
    if not step.is_done:
        raise GramsldError(f"The step {step.directory} is missing; run `gramsld label` again.")
    directory = resolve_images_directory(run, images)
    budget = min(REVIEW_BUDGET, automatic) if budget is None else budget
    count = parse_budget(budget, automatic + summary["human"], automatic)
    audit = -(-count // 2) if audit is None else audit
    if not 0 <= audit <= count:
        raise GramsldError(f"The audit must have from 0 to the budget's {count} images, not {audit}.")

    uncertainties = step.read_columns("doubt")["doubt"]
    readable = np.flatnonzero(pc.is_valid(uncertainties))
    # The seed depends only on the labels, so repeating the command cannot bias the audit.
    seed = int(compute_digest(provenance.step), 16)
    groups = sample_review_rows(uncertainties.drop_null().to_numpy(), audit, count - audit, seed)
    columns = "name", "size_wh", "boxes", "status"
    audited, doubtful = (list(map(parse_prediction_row, step.take(readable[rows], *columns))) for rows in groups)
    changes = find_image_changes(run, directory, [image.name for image in (*audited, *doubtful)])
    # Never committed: it only supplies the human labels that were added since `label`.
    transaction = Transaction(run, reporter)
    transaction.stage_output_changes(directory)
    fingerprints = read_fingerprints(directory, [image.name for image in (*audited, *doubtful)])
    human = bind_annotations(transaction.store.state, directory, fingerprints, transaction.hasher).build_labels().images
    class_table, model_classes = transaction.store.state.classes, list(summary["boxes"])
    classes = class_table.extend_names(list(class_table.list_classes().values()), model_classes, provenance.revision)
    # Sorting by name hides from the annotator which images are audited.
    items = [
        human.get(image.name)
        or replace(image, boxes=class_table.translate_boxes(image.boxes, model_classes, provenance.revision, classes))
        for image in sorted([*audited, *doubtful], key=lambda image: image.name)
        if image.name not in changes.excluded
    ]
    if not items:
        raise GramsldError(" ".join([f"None of the selected images is unchanged in {directory}.", *changes.warnings]))
    package = write_package(run.package, directory, classes, items)
    reporter.log_warnings((*changes.warnings, *package.warnings))
    packaged_names = set(package.names)
    audited, doubtful = ([image for image in group if image.name in packaged_names] for group in (audited, doubtful))
    if audited:
        save_audit(run, provenance, model_classes, audited, count)
    run.request_labels(package.names)
    create_inbox(run)
    return ReviewResult([i.name for i in audited], [i.name for i in doubtful], str(run.package))
