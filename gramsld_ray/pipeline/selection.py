"""Selection of the images to annotate, and clustering of the pool."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.headers import read_headers
from gramsld_ray.data.images import ImageHeader
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.annotation_package import PackageResult, write_package
from gramsld_ray.datasets.classes import unify_class_names
from gramsld_ray.datasets.labels import read_output
from gramsld_ray.engine.executor import Executor
from gramsld_ray.errors import GramsldError
from gramsld_ray.method.coverage import cluster_embeddings, select_by_coverage_in_chunks
from gramsld_ray.method.key_samples import cluster_histograms, select_by_entropy
from gramsld_ray.pipeline.context import PoolEmbeddings, RunContext
from gramsld_ray.runs.class_table import ClassTable
from gramsld_ray.runs.directory import RunDirectory
from gramsld_ray.runs.image_changes import find_image_changes
from gramsld_ray.runs.lock import check_run_lock
from gramsld_ray.runs.output_record import read_output_record
from gramsld_ray.runs.sources import create_inbox


def parse_budget(budget: str | int, pool: int, unlabelled: int) -> int:
    """Return the image count for `budget`: an integer, or a percentage of `pool` rounded to at least 1."""
    text = str(budget).strip()
    try:
        number = float(text[:-1]) if text.endswith("%") else int(text)
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        raise GramsldError(
            f"The budget must be a number of images such as 40, or a percentage such as 5%, not {text!r}."
        )
    count = max(1, math.floor(min(number, 200) * pool / 100 + 0.5)) if text.endswith("%") else int(number)
    if count > unlabelled:
        raise GramsldError(f"A budget of {text} is more than the {unlabelled} images that have no labels.")
    return count


def cluster_pool(pool_embeddings: PoolEmbeddings, settings: Settings) -> NDArray[np.intp]:
    if settings.selection == "paper":
        return cluster_histograms(pool_embeddings.descriptors, settings.seed)
    return cluster_embeddings(pool_embeddings.descriptors, settings.seed)


def sample_pool(
    pool_embeddings: PoolEmbeddings, labels: Labels, max_count: int | None, settings: Settings
) -> tuple[list[Sample], NDArray[np.intp]]:
    """Return a seeded sample of at most `max_count` unlabelled images, in pool order, and their cluster indices."""
    unlabelled_rows = np.flatnonzero([sample.name not in labels.images for sample in pool_embeddings.samples])
    rows = np.sort(np.random.default_rng(settings.seed).permutation(unlabelled_rows)[:max_count])
    return [pool_embeddings.samples[row] for row in rows], cluster_pool(pool_embeddings, settings)[rows]


def uses_active_selection(context: RunContext) -> bool:
    """Whether labels inform a later batch. Only a detector on frozen features trains quickly enough."""
    return context.settings.selection == "features" and context.store.backbone is not None


def select_images(context: RunContext, executor: Executor, budget: str | int, labels: Labels) -> list[str]:
    context.reserve_cache()
    pool_embeddings = context.embed_pool(executor)
    is_labelled = np.array([sample.name in labels.images for sample in pool_embeddings.samples])
    count, names = parse_budget(budget, len(is_labelled), int(np.sum(~is_labelled))), None
    with executor.reporter.time_stage("selection", include_nested=True):
        readable = (labels.images[pool_embeddings.samples[row].name] for row in np.flatnonzero(is_labelled))
        if uses_active_selection(context) and any(len(image.boxes.objects) for image in readable):
            # Imported late, so that a first batch need not load torch.
            from gramsld_ray.pipeline.active_selection import select_next_batch

            names = select_next_batch(context, executor, labels, pool_embeddings.samples, count)
        names = names or select_key_images(pool_embeddings, count, is_labelled, context.settings)
    check_run_lock(context.run.root)
    context.run.request_labels(names)
    return names


def export_annotation_batch(
    run: RunDirectory,
    directory: Location,
    names: Sequence[str],
    classes: Sequence[str],
    prefill: bool,
    class_table: ClassTable | None = None,
) -> PackageResult:
    """Write RUN/package. With `prefill`, it holds the boxes that the run has already given these images."""
    class_table, output, record = class_table or ClassTable(), Labels([], {}), read_output_record(run)
    if prefill and run.labels.is_file():
        unchanged_names = set(names) - find_image_changes(run, directory, names).replaced
        # A file that a user has damaged was reported when the run was opened.
        with suppress(GramsldError):
            output = read_output(run.labels, lambda image: image.name in unchanged_names)
    revision = record.revision if record else 0
    all_classes = class_table.extend_names(unify_class_names(classes, WarningCollector()), output.classes, revision)
    items = []
    for name, header in read_headers(directory, names).items():
        # `write_package` reports an unreadable image and leaves it out.
        item = LabelledImage(name, header.size_wh if isinstance(header, ImageHeader) else (0, 0), Detections.of())
        if (labelled := output.images.get(name)) and labelled.size_wh == item.size_wh:
            item.boxes = class_table.translate_boxes(labelled.boxes, output.classes, revision, all_classes)
        items.append(item)
    package = write_package(run.package, directory, all_classes, items)
    run.request_labels(package.names)
    create_inbox(run)
    return package


def select_key_images(
    pool_embeddings: PoolEmbeddings, count: int, is_labelled: NDArray[np.bool_], settings: Settings
) -> list[str]:
    """Return `count` names that are not `is_labelled`, using only the images' descriptors."""
    if settings.selection == "paper":
        entropies = pool_embeddings.rows.take(np.arange(len(is_labelled)), "entropy")["entropy"].to_numpy()
        rows = select_by_entropy(cluster_pool(pool_embeddings, settings), entropies, count, is_labelled)
    elif settings.selection == "random":
        rows = np.random.default_rng(settings.seed).choice(np.flatnonzero(~is_labelled), count, replace=False)
    else:
        rows = select_by_coverage_in_chunks(pool_embeddings.descriptors, count, is_labelled, settings.seed)
    return sorted(pool_embeddings.samples[row].name for row in rows)
