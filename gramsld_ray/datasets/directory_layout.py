"""Whether the directories in a label source agree with those of a candidate image.

Cameras reuse file names, so `monday/IMG_0001.jpg` must not match `tuesday/IMG_0001.jpg` once Monday's is deleted.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_CONTAINER = re.compile(
    r"(.*[ _-])?(images?|imgs?|jpegimages|labels?|annotations?|anns?|xmls?|txts?|json|jpe?g|png|yolo|voc|exports?)"
    r"(_\d+)?|obj(_\w+_data)?|data|default"
)
"""A directory named after its file type, which does not identify a group of images."""
_SPLIT = re.compile(r"(train|val|test)(id|idation|val|ing)?\d*")

Directories = tuple[str, ...]


class DirectoryComparison(NamedTuple):
    source_prefix: Directories
    image_prefix: Directories
    """The two paths without their common trailing directories."""
    shared: Directories


def compare_directories(source: Sequence[str], image: Sequence[str]) -> DirectoryComparison:
    """Compare the directories of a path in a label source with those of an image, ignoring container directories."""
    # Label Studio stores uploads as upload/PROJECT_ID/NAME.
    if len(source) > 1 and source[-2] == "upload" and source[-1].isdecimal():
        source = ()
    left, right = ([part for part in parts if not _CONTAINER.fullmatch(part)] for parts in (source, image))
    shared = []
    while left and right and left[-1] == right[-1]:
        shared.append(left.pop())
        right.pop()
    return DirectoryComparison(tuple(left), tuple(right), tuple(reversed(shared)))


class SourceLayout:
    """How one label source maps its directories to the image directory, inferred from all of its entries."""

    def __init__(self, comparisons: Iterable[DirectoryComparison]) -> None:
        self._roots: set[Directories] = set()
        """Source prefixes under which the subdirectories of the image directory are reproduced."""
        self._has_top_level_names = False
        targets: dict[Directories, set[Directories]] = defaultdict(set)
        for source_prefix, image_prefix, shared in comparisons:
            if shared and not image_prefix:
                self._roots.add(source_prefix)
            elif not shared:
                targets[source_prefix].add(image_prefix)
                self._has_top_level_names |= not source_prefix and not image_prefix
        self._flattened = {prefix for prefix, image_prefixes in targets.items() if len(image_prefixes) > 1}
        """Source directories that hold copies from several image directories."""

    def accepts(self, comparison: DirectoryComparison, is_label_file: bool) -> bool:
        source_prefix, image_prefix, _ = comparison
        if source_prefix in self._roots:
            return not image_prefix
        source_groups, image_groups = _remove_splits(source_prefix), _remove_splits(image_prefix)
        if source_groups and self._is_below_root(source_prefix, is_label_file):
            return False
        if source_prefix in self._flattened:
            return True
        if source_prefix and image_prefix:
            source_split, image_split = _SPLIT.fullmatch(source_prefix[-1]), _SPLIT.fullmatch(image_prefix[-1])
            if source_split and image_split:
                return source_split[1] == image_split[1]
            return bool(source_split) or not image_groups
        return True

    def _is_below_root(self, prefix: Directories, is_label_file: bool) -> bool:
        """Whether `prefix` names a subdirectory that the image directory would have to contain."""
        if any(prefix[:length] in self._roots for length in range(1, len(prefix))):
            return True
        is_absolute = not prefix[0] or prefix[0].endswith(":")
        # Per-image label files are often sorted into batches that the images do not have.
        return not is_absolute and (() in self._roots or (self._has_top_level_names and not is_label_file))


def _remove_splits(directories: Directories) -> Directories:
    return tuple(name for name in directories if not _SPLIT.fullmatch(name))
