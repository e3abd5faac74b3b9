"""Which image or video of a Label Studio task a region is on.

A region's `to_name` is a tag in the labelling configuration. The export omits the configuration, which links each tag
to a key of the task's `data`, so a task with several images can be read only if its tags are named like its keys.
"""

import re
from collections.abc import Collection
from typing import Any

from gramsld_ray.data.listing import IMAGE_SUFFIXES
from gramsld_ray.data.messages import format_names
from gramsld_ray.data.video import VIDEO_SUFFIXES
from gramsld_ray.errors import GramsldError

IMAGE_NAME_KEY = "gramsld_name"
"""A task's data comes back unchanged, so this key holds the image's exact name."""


class TaskMedia:
    def __init__(self, data: dict[str, Any], position: str) -> None:
        self.position = position
        fields = {key: names for key, value in data.items() if (names := _list_strings(value))}
        self._all_fields = {IMAGE_NAME_KEY: fields[IMAGE_NAME_KEY]} if IMAGE_NAME_KEY in fields else fields
        self._fields = {key: names for key, names in self._all_fields.items() if _is_media(key, names[0])}
        if not self._fields and len(self._all_fields) == 1:
            self._fields = self._all_fields
        if not self._fields:
            raise GramsldError(f"{position}: `data` must name an image, as `image`, or a video, as `video`.")

    def list_labelled_names(self, target_names: Collection[str | None]) -> list[str]:
        """The media that an annotation covers, given each `to_name` in the export.

        An image whose tag has no region anywhere may be shown only for reference, so it is not confirmed empty.
        """
        keys = {key for target_name in {*target_names} or {None} if (key := self._find_key(target_name))}
        return [name for key, names in self._all_fields.items() if key in keys for name in names]

    def get_name(self, target_name: str | None, item_index: int | None) -> str:
        if (key := self._find_key(target_name)) is None:
            raise GramsldError(
                f"{self.position}: the task has several images ({format_names(self._fields)}), and "
                f"`to_name` {target_name!r} is none of them; rename the keys of `data` after the tags that show them."
            )
        names = self._all_fields[key]
        if item_index is None and len(names) == 1:
            return names[0]
        if item_index is None or not 0 <= item_index < len(names):
            raise GramsldError(
                f"{self.position}: `data.{key}` lists {len(names)} images, but a region's `item_index` is {item_index}."
            )
        return names[item_index]

    def _find_key(self, target_name: str | None) -> str | None:
        if target_name in self._fields:
            return target_name
        # An address need not end in a file suffix.
        if target_name in self._all_fields and "/" in self._all_fields[target_name][0]:
            return target_name
        if len(self._fields) == 1:
            return next(iter(self._fields))
        keys = [key for key in self._fields if _normalize_key(key) == _normalize_key(target_name or "image")]
        return keys[0] if len(keys) == 1 else None


def _list_strings(value: Any) -> list[str]:
    """`value` as a list of non-blank strings, or an empty list. An `Image` tag with `valueList` takes a list."""
    values = value if isinstance(value, list) else [value]
    return values if all(isinstance(each, str) and each.strip() for each in values) else []


def _is_media(key: str, value: str) -> bool:
    has_media_suffix = any(suffix in value.lower() for suffix in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES))
    return has_media_suffix or key in ("image", "images", "video")


def _normalize_key(name: str) -> str:
    """Normalise `name`, so that the tag `img-2` matches the key `image_2`."""
    return re.sub(r"[\W_]|url", "", name.lower()).replace("img", "image")
