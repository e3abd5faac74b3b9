"""Validation and merging of label sources, independent of their format."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.garbage_collection import pause_garbage_collection
from gramsld_ray.data.headers import read_headers
from gramsld_ray.data.images import ImageHeader, UnreadableImageError
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.listing import ImageFile
from gramsld_ray.data.messages import WarningCollector, format_names, truncate_text
from gramsld_ray.data.storage import Location, PathLike
from gramsld_ray.datasets.classes import map_class_ids, remap_class_ids, unify_class_names
from gramsld_ray.datasets.consistency import SourceImages, check_suggestions_edited, read_suggested_names
from gramsld_ray.datasets.formats.coco import parse_results
from gramsld_ray.datasets.formats.coco_stream import open_coco_stream
from gramsld_ray.datasets.formats.coco_writer import is_gramsld_output
from gramsld_ray.datasets.formats.dispatch import read_json, read_source
from gramsld_ray.datasets.formats.raw import AUTOMATIC_STATUSES, RawImage, RawLabels
from gramsld_ray.datasets.formats.resolution import resolve_labels
from gramsld_ray.datasets.name_matching import NameIndex, is_label_file
from gramsld_ray.datasets.orientation import clip_to_images, is_in_stored_orientation, transform_to_upright
from gramsld_ray.errors import GramsldError

__all__ = ["LabelledImage", "Labels", "read_dataset", "read_labels", "read_output", "read_predictions"]

MAX_BLANK_FRACTION = 1 / 3
"""A file with a larger fraction of unconfirmed blank images is treated as an unfinished task."""

_EMPTY_HINT = "if they show no objects, add `--set empty_images=empty`"
_UNLABELLED_HINT = "if they are not labelled yet, add `--set empty_images=unlabelled`"


@pause_garbage_collection()
def read_labels(
    sources: Sequence[PathLike | Location],
    directory: Location,
    files: Sequence[ImageFile],
    empty: Literal["auto", "empty", "unlabelled"] = "auto",
    requested_names: Collection[str] = (),
    *,
    require_boxes: bool = True,
    package: Location | None = None,
    assumed_empty_status: str = "human",
) -> Labels:
    """Read the human labels for the `files` in `directory`. A later source overrides an earlier one.

    `empty` is the meaning of a listed image without boxes, and `requested_names` were sent to the annotator.
    With `require_boxes`, labels that contain no box are an error. A source that only repeats the suggestions in the
    directory `package` is an error. `assumed_empty_status` is the status of a blank image that is unconfirmed.
    """
    if not sources:
        raise GramsldError("No label file was given.")
    warnings, index = WarningCollector(), NameIndex(file.name for file in files)
    names = [file.name for file in files]
    locations = [Location.parse(source) for source in sources]
    raws_by_source = [resolve_labels(read_source(each, warnings), directory, names, warnings) for each in locations]
    classes = unify_class_names((name for raws in raws_by_source for raw in raws for name in raw.classes), warnings)
    images: dict[str, LabelledImage] = {}
    match_count = 0
    suggested_names = set() if package is None else read_suggested_names(package, index)
    for source, raws in zip(locations, raws_by_source, strict=True):
        merged, confirmed = SourceImages(), False
        for raw in raws:
            class_ids = map_class_ids(raw.classes, classes)
            for listed in _match_images(raw, index, warnings):
                match_count += len(listed)
                confirmed |= any(image.status for image in listed.values())
                labelled = _drop_unlabelled(listed, raw, empty, requested_names, warnings)
                if empty == "auto" and (cleared := sorted(suggested_names & (listed.keys() - labelled.keys()))):
                    raise GramsldError(
                        f"{raw.source_name} has no boxes for {format_names(cleared, 3)}, which had suggested boxes; "
                        f"{_EMPTY_HINT}; {_UNLABELLED_HINT}."
                    )
                for image in _align_with_images(labelled, raw, class_ids, directory, warnings):
                    entry = listed[image.name]
                    if empty == "auto" and not len(image.boxes) and not entry.status:
                        image.status = assumed_empty_status
                    merged.add(image, entry.name if is_label_file(entry.name) else raw.source_name)
        if package is not None and not confirmed:
            check_suggestions_edited(Labels(classes, merged.images), package, str(source))
        for name, image in merged.images.items():
            if name in images and len(images[name].boxes) and not len(image.boxes):
                warnings.add("A later file removed every box from", name)
            images[name] = image
    source_name = format_names([raw.source_name for raws in raws_by_source for raw in raws])
    if not match_count:
        problem = f"No human label in {source_name} matches an image in {directory}, such as {format_names(names[:3])}."
        raise _build_error(problem, warnings)
    if require_boxes:
        used = set(Detections.concat([image.boxes for image in images.values()]).objects.class_id.tolist())
        if not used:
            raise _build_error(f"There are no boxes to learn from in {source_name}.", warnings)
        unused = (name for class_id, name in enumerate(classes) if class_id not in used)
        warnings.add("Listed classes that have no boxes cannot be learnt", *unused)
    return Labels(classes, dict(sorted(images.items())), warnings.format_messages())


@pause_garbage_collection()
def read_dataset(source: PathLike | Location) -> Labels:
    """Read `source` without its images, keeping its names, sizes, scores and statuses."""
    warnings = WarningCollector()
    return _merge_unchanged(read_source(Location.parse(source), warnings), warnings)


def read_output(file: Location, keep: Callable[[LabelledImage], bool]) -> Labels:
    """The images of a run's labels.json that pass `keep`; the boxes of the others take no memory."""
    with open_coco_stream(file) as stream:
        return Labels(stream.classes, {image.name: image for image in stream.iter_images(keep)})


def read_predictions(
    source: PathLike | Location, dataset: PathLike | Location, ground_truth_names: Collection[str] | None = None
) -> Labels:
    """Read the boxes to evaluate from `source`: a dataset file, or a results list with the ids of `dataset`.

    Output of this package can cover a large pool, so only its images that match `ground_truth_names` get boxes.
    """
    location, dataset_location = Location.parse(source), Location.parse(dataset)
    if ground_truth_names is not None and location.is_file() and is_gramsld_output(location):
        with open_coco_stream(location) as stream:
            images = {image.name: image for image in stream.images}
            matched = {match.name for match in NameIndex(images).match(ground_truth_names, "The ground truth").values()}
            images |= {image.name: image for image in stream.iter_images(lambda image: image.name in matched)}
            return Labels(stream.classes, images)
    results = read_json(location)
    first = results[0] if isinstance(results, list) and results else None
    if not isinstance(results, list) or (isinstance(first, dict) and "image_id" not in first):
        del results
        return read_dataset(location)
    if not isinstance(ground_truth := read_json(dataset_location), dict):
        raise GramsldError(f"{location} is a results list, so the ground truth must be one COCO file for its ids.")
    warnings = WarningCollector()
    raw = parse_results(results, str(location), ground_truth, str(dataset_location), warnings)
    return _merge_unchanged([replace(raw, scored=True)], warnings)


def _merge_unchanged(raws: list[RawLabels], warnings: WarningCollector) -> Labels:
    """Boxes are neither clipped nor dropped, so that scores agree with other COCO evaluators."""
    classes = unify_class_names((name for raw in raws for name in raw.classes), warnings)
    images = {}
    for raw in raws:
        new_ids = map_class_ids(raw.classes, classes)
        for image in raw.images:
            if image.in_fractions and len(image.boxes):
                raise GramsldError(f"{raw.source_name} states no image sizes; `gramsld convert` it to COCO first.")
            name = (is_label_file(image.name) and image.alias) or image.name
            if name in images:
                raise GramsldError(f"{raw.source_name} repeats the image {truncate_text(name)}.")
            if not image.boxes.xywh[:, 2:].all():
                warnings.add("Boxes of zero size, which nothing can match, are in", name)
            status = image.status or ("" if raw.scored else "human")
            boxes = remap_class_ids(image.boxes, new_ids)
            images[name] = LabelledImage(name, image.size_wh or (0, 0), boxes, status)
    return Labels(classes, dict(sorted(images.items())), warnings.format_messages())


def _match_images(raw: RawLabels, index: NameIndex, warnings: WarningCollector) -> list[dict[str, RawImage]]:
    """Key the human entries of `raw` by image name. An image with n label files appears in the first n dicts."""
    entries: dict[str, RawImage] = {}
    for image in raw.images:
        if image.status in AUTOMATIC_STATUSES:
            warnings.add("Automatic labels are not human labels, and were left out", image.name)
        elif entries.setdefault(image.name, image) is not image:
            raise GramsldError(f"{raw.source_name} lists the image {truncate_text(image.name)} twice.")
    if raw.scored and not any(image.status for image in raw.images):
        warnings.add("Boxes with scores, as from a detector, were taken as human labels", raw.source_name)
    aliases = {name: image.alias for name, image in entries.items() if image.alias}
    export_paths = {name: image.export_path for name, image in entries.items() if image.export_path}
    matches = index.match(entries, raw.source_name, aliases, allow_duplicate_files=True, export_paths=export_paths)
    layers: dict[int, dict[str, RawImage]] = defaultdict(dict)
    counts: Counter[str] = Counter()
    for written, image in entries.items():
        if (match := matches.get(written)) is None:
            warnings.add("Labels for images that are not in the directory were left out", written)
            continue
        if match.renamed:
            warnings.add("Renamed images were matched", f"{written} as {match.name}")
        layers[counts[match.name]][match.name] = image
        counts[match.name] += 1
    return list(layers.values())


def _drop_unlabelled(
    listed: dict[str, RawImage], raw: RawLabels, empty: str, requested: Collection[str], warnings: WarningCollector
) -> dict[str, RawImage]:
    """Remove the blank images that count as unlabelled. A blank `requested` image needs confirmation."""
    blank = [name for name, image in listed.items() if not len(image.boxes) and not image.status]
    unlabelled: set[str] = set()
    if empty == "unlabelled":
        unlabelled = set(blank)
        warnings.add("Listed images without boxes count as not labelled yet", *blank)
    elif empty == "auto" and blank:
        if raw.from_label_studio:
            raise GramsldError(
                f"{raw.source_name}: this Label Studio export does not record whether {format_names(blank, 3)} was "
                "opened; export as JSON, or add `--set empty_images=empty` or `--set empty_images=unlabelled`."
            )
        if len(blank) > max(1, MAX_BLANK_FRACTION * len(listed)):
            raise GramsldError(
                f"{raw.source_name}: {len(blank)} of {len(listed)} images have no boxes ({format_names(blank, 3)}); "
                f"{_EMPTY_HINT}; {_UNLABELLED_HINT}."
            )
        unlabelled = set(blank).intersection(requested)
        warning = f"Requested images that came back without boxes count as not labelled yet ({_EMPTY_HINT})"
        warnings.add(warning, *sorted(unlabelled))
        warning = f"Listed images without boxes count as showing no objects ({_UNLABELLED_HINT})"
        warnings.add(warning, *(name for name in blank if name not in unlabelled))
    return {name: image for name, image in listed.items() if name not in unlabelled}


def _align_with_images(
    listed: dict[str, RawImage], raw: RawLabels, new_ids: list[int], directory: Location, warnings: WarningCollector
) -> list[LabelledImage]:
    """Convert `listed` to upright pixels of the images in `directory`, and its class ids to `new_ids`."""
    headers: dict[str, ImageHeader] = {}
    for name, header in read_headers(directory, listed).items():
        if isinstance(header, UnreadableImageError):
            warnings.add("Labels for unreadable images were left out", f"{name} ({header.reason})")
        else:
            headers[name] = header
    pairs = ((listed[name], header) for name, header in headers.items())
    is_stored_frame = is_in_stored_orientation(pairs, raw.from_label_studio)
    upright_images = [
        LabelledImage(name, header.size_wh, boxes)
        for name, header in headers.items()
        if (boxes := transform_to_upright(listed[name], header, name, is_stored_frame, warnings)) is not None
    ]
    usable, counts = clip_to_images(upright_images, warnings)
    parts, images = replace(remap_class_ids(usable, new_ids), score=np.ones(len(usable))).split(counts), []
    for image, image_boxes, count in zip(upright_images, parts, counts, strict=True):
        if count or not len(image.boxes):
            images.append(LabelledImage(image.name, image.size_wh, image_boxes))
        else:
            # The annotator marked an object, so the image is not empty.
            warnings.add("Images with no usable box left count as unlabelled", image.name)
    return images


def _build_error(problem: str, warnings: WarningCollector) -> GramsldError:
    return GramsldError(" ".join([problem, *warnings.format_messages()]))
