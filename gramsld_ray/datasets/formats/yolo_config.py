"""Ultralytics' dataset YAML file, and the label files that belong to its splits."""

import posixpath
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from gramsld_ray.datasets.formats.sources import SourceFile
from gramsld_ray.errors import GramsldError

YAML_SUFFIXES = (".yaml", ".yml")

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test", "minival")


def read_config(file: SourceFile) -> dict[str, Any]:
    """The document in `file`, or an empty dict if it is not a dataset file with `names`."""
    try:
        # This loader gives only strings, so that a class called `no` or `007` keeps its name.
        document = yaml.load(file.read_text(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise GramsldError(f"{file.path} is not valid YAML ({' '.join(str(error).split())}).") from None
    return document if isinstance(document, dict) and "names" in document else {}


def derive_label_path(image_path: str) -> str:
    """Replace the last `images` directory with `labels`, as Ultralytics does. The file name is unchanged."""
    return "/labels/".join(f"/{image_path}".rsplit("/images/", 1))[1:]


def find_split_members(file: SourceFile, members: Sequence[SourceFile]) -> set[str]:
    """The paths of the text files among `members` that the splits of the dataset file `file` cover."""
    texts = {member.path: member for member in members if member.name.endswith(".txt")}
    if not texts:
        return set()
    config, paths = read_config(file), sorted(texts)
    by_stem = {path[:-4]: path for path in paths}
    root = config["path"] if isinstance(config.get("path"), str) else ""
    selected: set[str] = set()
    for entry in _iterate_split_entries(config):
        candidates = [f"{file.directory}/{tail}" for tail in _iterate_tails(posixpath.join(root, entry))]
        if not entry.lower().endswith(".txt"):
            listings = (_list_label_files(candidate, paths) for candidate in candidates)
            selected.update(next(filter(None, listings), ()))
        elif image_list := next((texts[candidate] for candidate in candidates if candidate in texts), None):
            for line in image_list.read_text().splitlines():
                stems = _iterate_label_stems(line.strip(), (image_list.directory, file.directory))
                if stem := next((stem for stem in stems if stem in by_stem), None):
                    selected.add(by_stem[stem])
    return selected


def _iterate_split_entries(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        for entry in value if isinstance(value, list) else [value]:
            # CVAT names a split after its subset, which can have any name, and always lists its images.
            if isinstance(entry, str) and entry and (key.lower() in _SPLIT_KEYS or entry.endswith(".txt")):
                yield entry


def _iterate_tails(path: str) -> Iterator[str]:
    """Yield each suffix of `path`, longest first: a dataset file often has the paths of another machine."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _iterate_label_stems(image_path: str, directories: Sequence[str]) -> Iterator[str]:
    for tail in _iterate_tails(posixpath.splitext(image_path)[0]):
        for directory in directories:
            yield derive_label_path(f"{directory}/{tail}")
            yield f"{directory}/{tail}"


def _list_label_files(image_directory: str, sorted_paths: list[str]) -> list[str]:
    """The paths in `image_directory` or in its label directory, at any depth."""
    prefixes = {f"{image_directory}/", derive_label_path(f"{image_directory}/")}
    # "0" is the character after "/".
    ranges = ((bisect_left(sorted_paths, prefix), bisect_left(sorted_paths, f"{prefix[:-1]}0")) for prefix in prefixes)
    return [path for start, end in ranges for path in sorted_paths[start:end]]
