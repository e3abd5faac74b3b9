"""Co-occurrence rescoring of any detector's predictions. Neither Ray nor torch is needed."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import WarningCollector, format_names
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.classes import map_class_ids, remap_class_ids, unify_class_names
from gramsld_ray.datasets.consistency import SourceImages
from gramsld_ray.datasets.formats.coco import compute_annotation_order, parse_coco, parse_results
from gramsld_ray.datasets.formats.dispatch import read_json, read_source
from gramsld_ray.datasets.formats.raw import AUTOMATIC_STATUSES, RawLabels
from gramsld_ray.errors import GramsldError
from gramsld_ray.evaluation.results import RescoreResult
from gramsld_ray.method.agreement import Thresholds
from gramsld_ray.method.cooccurrence import compute_keep_mask
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.training.dataset import TrainingSet


def rescore_file(
    file: Location, ids: Location | None, labels: list[Location], out: Location, settings: Settings, reporter: Reporter
) -> RescoreResult:
    """`out` is the predictions `file` without the boxes that fail: its layout, ids and scores stay."""
    document, raw, order = _read_predictions(file, ids)
    boxes, warnings = document if isinstance(document, list) else document["annotations"], WarningCollector()
    training_set = _build_training_set(labels, raw.classes, warnings)
    new_ids = map_class_ids(raw.classes, training_set.classes)
    images = [remap_class_ids(image.boxes, new_ids) for image in raw.images]
    predicted = Detections.concat(images)
    labelled_class_ids = Detections.concat(list(training_set.examples.values())).objects.class_id
    if len(predicted) and not (raw.scored and np.all((predicted.score >= 0) & (predicted.score <= 1))):
        raise GramsldError(f"The boxes in {file} must have a `score` from 0 to 1.")
    if not set(new_ids) & set(labelled_class_ids):
        raise GramsldError(f"No class of {file}, such as {format_names(raw.classes)}, has a box in the labels.")
    unknown = (training_set.classes[class_id] for class_id in np.setdiff1d(predicted.class_id, labelled_class_ids))
    warnings.add("Classes without a box in the labels are filtered by rho alone", *unknown)
    reporter.log_warnings(warnings.format_messages())

    thresholds = training_set.build_thresholds(settings)
    has_labels = np.isin(np.arange(len(training_set.classes)), labelled_class_ids)
    masks = [_compute_image_keep_mask(image, has_labels, thresholds) for image in images]
    kept = np.concatenate([np.zeros(0, np.bool_), *masks])
    # A box without a score is a human label.
    kept |= np.array([boxes[row].get("score") is None for row in order], np.bool_)
    total, confident = len(boxes), predicted.score > thresholds.rho
    boxes[:] = [boxes[row] for row in np.sort(order[kept])]
    out.write(json.dumps(document).encode() + b"\n")
    return RescoreResult(str(out), total, len(boxes), int(np.sum(kept & ~confident)), int(np.sum(confident & ~kept)))


def _read_predictions(file: Location, ids: Location | None) -> tuple[Any, RawLabels, NDArray[np.intp]]:
    """The document, its boxes image by image, and each box's index in the document."""
    document = read_json(file)
    if isinstance(document, dict):
        raw = parse_coco(document, str(file))
        return document, raw, compute_annotation_order(document["images"], document["annotations"])
    if not isinstance(document, list):
        raise GramsldError(f"{file} must be one COCO dataset file or results list.")
    if not isinstance(dataset := read_json(ids) if ids else None, dict):
        raise GramsldError(f"{file} is a results list, so --ids must name the COCO file whose ids it uses.")
    raw = parse_results(document, str(file), dataset, str(ids))
    return document, raw, compute_annotation_order(dataset["images"], document)


def _build_training_set(labels: list[Location], more_classes: Iterable[str], warnings: WarningCollector) -> TrainingSet:
    """A prior needs only each image's classes, so the images themselves are not needed."""
    raws_by_source = [read_source(source, warnings) for source in labels]
    spellings = (name for raws in raws_by_source for raw in raws for name in raw.classes)
    classes = unify_class_names([*spellings, *more_classes], warnings)
    examples: dict[Sample, Detections] = {}
    for raws in raws_by_source:
        merged = SourceImages()
        for raw in raws:
            new_ids = map_class_ids(raw.classes, classes)
            for image in raw.images:
                if image.status not in AUTOMATIC_STATUSES:
                    boxes = remap_class_ids(image.boxes, new_ids)
                    merged.add(LabelledImage(image.name, (0, 0), boxes), raw.source_name)
        examples |= {Sample(name, ""): image.boxes for name, image in merged.images.items()}
    return TrainingSet(classes, examples, {})


def _compute_image_keep_mask(
    boxes: Detections, has_labels: NDArray[np.bool_], thresholds: Thresholds
) -> NDArray[np.bool_]:
    """A class without a labelled box is filtered by `rho` alone, and is no context for other classes."""
    kept, rows = boxes.score > thresholds.rho, has_labels[boxes.class_id]
    kept[rows] = compute_keep_mask(boxes[rows], thresholds.prior, thresholds.rho, thresholds.rho_co)
    return kept
