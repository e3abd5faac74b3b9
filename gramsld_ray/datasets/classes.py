"""Merging of the class lists of several label files."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.messages import WarningCollector


def unify_class_names(spellings: Iterable[str], warnings: WarningCollector) -> list[str]:
    """Return the distinct `spellings` in order. Spacing is normalised; case is kept (K and k differ in chess)."""
    by_name: dict[str, list[str]] = defaultdict(list)
    for spelling in dict.fromkeys(spellings):
        by_name[_normalize_name(spelling)].append(spelling)
    by_folded_name: dict[str, list[str]] = defaultdict(list)
    for name, variants in by_name.items():
        by_folded_name[name.casefold()].append(variants[0])
        if len(variants) > 1:
            warnings.add("Class names that differ only in spacing or encoding were joined", _quote_names(variants))
    for variants in by_folded_name.values():
        if len(variants) > 1:
            warnings.add("Class names that differ only in letter case stay separate classes", _quote_names(variants))
    return list(by_name)


def map_class_ids(spellings: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return the index in `classes`, a result of `unify_class_names`, of each of a file's `spellings`."""
    index = {name: class_id for class_id, name in enumerate(classes)}
    return [index[_normalize_name(spelling)] for spelling in spellings]


def remap_class_ids(boxes: Detections, new_ids: Sequence[int]) -> Detections:
    """Return `boxes` with each class id `i` replaced by `new_ids[i]`."""
    return replace(boxes, class_id=np.asarray(new_ids, dtype=np.int64)[boxes.class_id])


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def _quote_names(names: list[str]) -> str:
    return " and ".join(map(repr, names))
