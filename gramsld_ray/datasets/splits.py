"""The training and validation split of an exported dataset."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.data.video import is_video

VALIDATION_FRACTION = 0.1


@dataclass(slots=True)
class _Group:
    """The images that must stay in one split: one image, or all frames of a video."""

    key: str
    image_count: int = 0
    human_count: int = 0
    doubtful_count: int = 0
    class_ids: tuple[int, ...] = ()


def assign_splits(
    images: Iterable[LabelledImage], classes: Sequence[str], warnings: WarningCollector
) -> dict[str, str]:
    """Return `train` or `val` for each image name.

    `val` first receives every class that can also stay in `train`. It is then filled to `VALIDATION_FRACTION`,
    from at most half of the human labels if there are two or more groups of those.
    """
    keys, groups = _group_images(images)
    groups.sort(key=_get_priority)
    groups_by_class = defaultdict(list)
    for group in groups:
        for class_id in group.class_ids:
            groups_by_class[class_id].append(group)
    training_counts = Counter({class_id: len(members) for class_id, members in groups_by_class.items()})
    validation: dict[str, int] = {}

    def can_move(group: _Group) -> bool:
        return group.key not in validation and all(training_counts[class_id] > 1 for class_id in group.class_ids)

    def move_to_validation(group: _Group) -> None:
        validation[group.key] = group.image_count
        training_counts.subtract(group.class_ids)

    for class_id, members in sorted(groups_by_class.items(), key=lambda item: (len(item[1]), item[0])):
        if training_counts[class_id] == len(members) and (selected := next(filter(can_move, members), None)):
            move_to_validation(selected)
    human = [group for group in groups if group.human_count == group.image_count]
    candidates = human if len(human) > 1 else groups
    target = min(round(VALIDATION_FRACTION * len(keys)), sum(group.image_count for group in candidates) // 2)
    image_count = sum(validation.values())
    for group in candidates if len(groups) > 1 else ():
        if (not validation or image_count + group.image_count <= target) and can_move(group):
            move_to_validation(group)
            image_count += group.image_count

    if not validation:
        warnings.add("Too few independent images or videos for a validation split, so `val` repeats", "images/train")
    else:
        missing = (index for index, members in groups_by_class.items() if training_counts[index] == len(members))
        warnings.add("Classes in too few images or videos are only in `train`", *(classes[index] for index in missing))
    return {name: "val" if key in validation else "train" for name, key in keys.items()}


def _group_images(images: Iterable[LabelledImage]) -> tuple[dict[str, str], list[_Group]]:
    keys: dict[str, str] = {}
    groups: dict[str, _Group] = {}
    for image in images:
        video = image.name.rpartition("_frame")[0]
        keys[image.name] = key = video if is_video(video) else image.name
        group = groups.setdefault(key, _Group(key))
        group.image_count += 1
        group.human_count += image.status == "human"
        group.doubtful_count += image.status == "doubtful"
        group.class_ids = tuple({*group.class_ids, *image.boxes.class_id[~image.boxes.ignore].tolist()})
    return keys, list(groups.values())


def _get_priority(group: _Group) -> tuple[bool, bool, int, bytes]:
    """Human labels first, then confident ones; small groups first, then by a hash that is stable across exports."""
    is_automatic = group.human_count < group.image_count
    return is_automatic, group.doubtful_count > 0, group.image_count, hashlib.sha256(group.key.encode()).digest()
