"""Matches the store's labels to the images that a pool holds now."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.garbage_collection import pause_garbage_collection
from gramsld_ray.data.headers import read_headers
from gramsld_ray.data.images import ImageHeader
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.storage import Location
from gramsld_ray.runs.content import ContentHasher, parse_byte_count
from gramsld_ray.runs.entries import Box, ImageReference
from gramsld_ray.runs.history import REJECTED, ReplayState, Version, decode_boxes, reduce_history


@dataclass
class PoolAnnotations:
    """All keys and list items are image names; boxes have keys of the `ClassTable` as class indices."""

    classes: dict[int, str]
    histories: dict[str, list[Version]] = field(default_factory=dict)
    labels: dict[str, list[Box]] = field(default_factory=dict)
    answers: dict[str, list[Box]] = field(default_factory=dict)
    """Object answers for images without a complete label."""
    moved: dict[str, str] = field(default_factory=dict)
    """The present name, by stored name."""
    replaced: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    @pause_garbage_collection()
    def build_labels(self) -> Labels:
        """The complete labels, without the boxes of removed classes."""
        decoded = self._decode_all(self.labels).items()
        images = {name: LabelledImage(name, self.histories[name][-1].image.size_wh, boxes) for name, boxes in decoded}
        return Labels(list(self.classes.values()), images)

    def build_answers(self) -> dict[str, Detections]:
        """`class_id` indexes `build_labels().classes`, or is `REJECTED`."""
        return self._decode_all(self.answers)

    def _decode_all(self, boxes_by_name: dict[str, list[Box]]) -> dict[str, Detections]:
        class_ids = {key: class_id for class_id, key in enumerate(self.classes)} | {REJECTED: REJECTED}
        return {
            name: decode_boxes([(*box[:4], class_ids[box[4]], box[5]) for box in boxes if box[4] in class_ids])
            for name, boxes in sorted(boxes_by_name.items())
        }


@pause_garbage_collection()
def bind_annotations(
    state: ReplayState, directory: Location, fingerprints: Mapping[str, str], hasher: ContentHasher
) -> PoolAnnotations:
    """Assign each history in `state` to the image with its content. `fingerprints` lists the pool in `directory`."""
    annotations = PoolAnnotations(state.classes.list_classes())
    stored_fingerprints = {name: fingerprints[name] for _, name in state.histories if name in fingerprints}
    hashes = hasher.hash_images(directory, stored_fingerprints)
    headers = read_headers(directory, [name for key, name in state.histories if not key and name in fingerprints])
    histories: dict[str, list[Version]] = defaultdict(list)
    unmatched = []
    for (content_hash, name), versions in state.histories.items():
        header = None if content_hash else headers.get(name)
        has_same_size = isinstance(header, ImageHeader) and header.size_wh == versions[0].image.size_wh
        if has_same_size or hashes.get(name) == content_hash:
            histories[name] += versions
        else:
            unmatched.append(versions)

    names_by_hash = _find_copies([versions[0].image for versions in unmatched], directory, fingerprints, hasher)
    for versions in unmatched:
        image = versions[0].image
        if candidates := names_by_hash.get(image.content_hash):
            base_name = posixpath.basename(image.name)
            target = min(candidates, key=lambda name: (posixpath.basename(name) != base_name, name in histories))
            histories[target] += versions
            annotations.moved[image.name] = target
        else:
            (annotations.replaced if image.name in hashes else annotations.missing).append(image.name)

    for name, versions in histories.items():
        label, answers = reduce_history(versions, state.classes)
        if label is None:
            annotations.answers[name] = answers
        else:
            annotations.labels[name] = label
    annotations.histories = dict(histories)
    annotations.replaced = [name for name in dict.fromkeys(annotations.replaced) if name not in annotations.labels]
    return annotations


def _find_copies(
    images: list[ImageReference], directory: Location, fingerprints: Mapping[str, str], hasher: ContentHasher
) -> dict[str, list[str]]:
    """Pool names by content hash. Only files with the byte count of one of `images` are hashed."""
    names_by_hash = defaultdict(list)
    if byte_counts := {image.byte_count for image in images if image.content_hash}:
        candidates = {name: value for name, value in fingerprints.items() if parse_byte_count(value) in byte_counts}
        for name, content_hash in hasher.hash_images(directory, candidates).items():
            names_by_hash[content_hash].append(name)
    return names_by_hash
