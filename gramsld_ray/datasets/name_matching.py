"""Matching of the image names in a label file to the images in the pool."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple
from urllib.parse import unquote

from gramsld_ray.data.listing import IMAGE_SUFFIXES
from gramsld_ray.data.messages import format_names, truncate_text
from gramsld_ray.datasets.directory_layout import SourceLayout, compare_directories
from gramsld_ray.errors import GramsldError

LABEL_FILE_SUFFIXES = (".txt", ".xml", ".json")
"""A name with such a suffix is the path of a per-image label file, which is named after its image."""

_LAYOUT_DIRECTORIES = ("images", "labels", "annotations", "jpegimages")
_LABEL_STUDIO_PREFIX = re.compile(r"[0-9a-f]{8}__|[0-9a-z]{8}-")
_HEXADECIMAL_PREFIX = re.compile(r"[0-9a-f]{8}__|(?!\d{8})[0-9a-f]{8}-")
_ROBOFLOW_SUFFIX = re.compile(r"_([a-z]{3,4})\.rf\.\w+(\.\w+)?$")


_FEW_SAME_NAME_FILES = 8
_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png")

_HINT = "give its path relative to the images directory"
_LABEL_FILE_HINT = "put it in a directory named like the image's, and name it after the whole file, as in x.jpg.txt"

_Split = Callable[[str], list[str]]


class NameMatch(NamedTuple):
    name: str
    renamed: bool
    """Whether more than the directory, letter case or Unicode form differs."""


class _Fit(NamedTuple):
    distance: tuple[int, int]
    """Lower is closer: how far the file name was changed, then minus the path parts in common."""
    names: list[str]
    path: str
    """The spelling that matched: decoded from a URL, without a label file's suffix, or the alias."""


def is_label_file(name: str) -> bool:
    return name.lower().endswith(LABEL_FILE_SUFFIXES)


class NameIndex:
    """An index of image names that tolerates the changes that labelling tools make to them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._by_key: dict[Callable[[str], str], dict[str, list[str]]] = {}
        self._by_directories: dict[tuple[int, _Split], dict[tuple[str, ...], list[str]]] = {}

    def match(
        self,
        written: Collection[str],
        source_name: str,
        aliases: Mapping[str, str] | None = None,
        allow_duplicate_files: bool = False,
        export_paths: Mapping[str, str] | None = None,
    ) -> dict[str, NameMatch]:
        """Match the names in the source `source_name` one-to-one with images. Names that fit no image are omitted.

        An alias decides where the name itself fits no image, or several. With `allow_duplicate_files`, several
        per-image label files can match one image, and the caller compares their contents. `export_paths` holds the
        `RawImage.export_path` of each name that has one.
        """
        if self._names.issuperset(written):
            return {name: NameMatch(name, False) for name in written}
        exported, aliases = self._match_export_paths(export_paths or {}), aliases or {}
        others = (name for name in written if name not in exported)
        fits = {name: fit for name in others if (fit := self._find_fit(name, aliases.get(name)))}
        fits = _reject_other_images(fits, source_name)
        fits |= {name: _Fit((-1, 0), image_names, name) for name, image_names in exported.items() if image_names}
        claims: dict[str, list[tuple[tuple[int, int], str]]] = defaultdict(list)
        for name, fit in fits.items():
            if len(fit.names) > 1:
                problem = f"{truncate_text(name)} could be any of {format_names(sorted(fit.names))}"
                raise GramsldError(f"{source_name}: {problem}; {_LABEL_FILE_HINT if is_label_file(name) else _HINT}.")
            claims[fit.names[0]].append((fit.distance, name))
        matches: dict[str, NameMatch] = {}
        for image_name, candidates in claims.items():
            if not (allow_duplicate_files and all(is_label_file(name) for _, name in candidates)):
                closest = min(candidates)[0]
                candidates = [(distance, name) for distance, name in candidates if distance == closest]
                if len(candidates) > 1:
                    names = format_names([name for _, name in candidates])
                    raise GramsldError(f"{source_name}: {names} all match the one image {image_name}.")
            matches |= {name: NameMatch(image_name, renamed=distance[0] > 0) for distance, name in candidates}
        return matches

    def _find_fit(self, written: str, alias: str | None) -> _Fit | None:
        fit = self._fit_name(written)
        if not alias or (fit and len(fit.names) == 1) or not (alias_fit := self._fit_name(alias)):
            return fit
        if not fit:
            return alias_fit
        return fit._replace(names=[name for name in fit.names if name in alias_fit.names] or fit.names)

    def _fit_name(self, written: str) -> _Fit | None:
        for exact in (written, posixpath.normpath(written.replace("\\", "/"))):
            if exact in self._names:
                return _Fit((-1, 0), [exact], written)
        label_file = is_label_file(written)
        split = _split_content_path if label_file else _split_path
        for change, (path, candidates) in enumerate(self._iterate_candidates(written, label_file)):
            parts = split(path)
            candidates = self._select_closest(candidates, parts, split)
            ranks = {name: _compute_rank(parts, split(name), renamed=change > 0) for name in candidates}
            # b/001.jpg is not a/001.jpg, if the pool has a directory b. A label file's directory may be a split.
            if len(parts) > 1 and parts[-2] in self._directories:
                ranks = {name: rank for name, rank in ranks.items() if rank[0] > 1 or (label_file and rank[1])}
            if ranks:
                best = max(ranks.values())
                names = [name for name, rank in ranks.items() if rank == best]
                if len(names) > 1 and len(set(map(posixpath.dirname, names))) == 1:
                    names = _prefer_exact_spelling(names, path)
                return _Fit((change, -best[0]), names, path)
        return None

    def _select_closest(self, same_name_files: list[str], parts: list[str], split: _Split) -> list[str]:
        """Return the files with the most directories in common with `parts`. Many cameras can each have 0001.jpg."""
        if len(same_name_files) <= _FEW_SAME_NAME_FILES:
            return same_name_files
        # The lists belong to `_by_key`, so their ids stay valid.
        if (key := (id(same_name_files), split)) not in self._by_directories:
            self._by_directories[key] = defaultdict(list)
            for name in same_name_files:
                for directories in _iterate_directory_suffixes(split(name)):
                    self._by_directories[key][directories].append(name)
        matches = map(self._by_directories[key].get, _iterate_directory_suffixes(parts))
        return next(filter(None, matches), same_name_files)

    def _iterate_candidates(self, written: str, label_file: bool) -> Iterator[tuple[str, list[str]]]:
        """Yield a path and the images with its file name, for increasingly loose normalisations of `written`."""
        if label_file:
            written = written.rpartition(".")[0]
            stem = _split_path(written)[-1]
            yield written, self._find_by_key(_get_exact_stem, stem) or self._find_by_key(str, stem)
        else:
            yield written, self._find_by_key(str, _split_path(written)[-1])
        path = unquote(written.rpartition("?d=")[2].partition("?")[0])
        originals = [_ROBOFLOW_SUFFIX.sub(r".\1", _split_path(path)[-1])]
        for _ in range(2):  # Label Studio renames on upload, and again on export.
            prefix = _LABEL_STUDIO_PREFIX.match(originals[-1])
            originals.append(originals[-1][prefix.end() if prefix else 0 :])
        # The second pair matches an exported copy: scan.tif becomes scan.tif.png.
        for index_key, key in ((str, str), (str, _remove_suffix), (_slugify, _slugify), (_slugify_stem, _slugify_stem)):
            for original in originals:
                yield path, self._find_by_key(index_key, key(original))

    @cached_property
    def _directories(self) -> set[str]:
        return {part for name in self._names for part in _split_path(name)[:-1]}

    def _find_by_key(self, key: Callable[[str], str], value: str) -> list[str]:
        """Return the images whose normalised file name `key` maps to `value`. Each index is built on first use."""
        if key not in self._by_key:
            self._by_key[key] = defaultdict(list)
            for name in self._names:
                self._by_key[key][key(_split_path(name)[-1])].append(name)
        return self._by_key[key].get(value, [])

    def _match_export_paths(self, export_paths: Mapping[str, str]) -> dict[str, list[str]]:
        """Return the source images of exported label files, unless the pool is the export's `images/` directory.

        A split directory can have the name of a pool directory: `labels/train/1.txt` can belong to `1.jpg`.
        """
        by_stem = defaultdict(list)
        for name in self._names if export_paths else ():
            by_stem[name].append(name)
            by_stem[posixpath.splitext(name)[0]].append(name)
        sources = {file: by_stem.get(path.partition("/")[2], []) for file, path in export_paths.items()}
        copies = {file for file, path in export_paths.items() if path in by_stem}
        if len(copies) > sum(map(bool, sources.values())):
            return {}
        return {file: names for file, names in sources.items() if names or file in copies}


def _reject_other_images(fits: dict[str, _Fit], source_name: str) -> dict[str, _Fit]:
    """Remove the candidates that share a file name with the labelled image but are another file."""
    if all(fit.distance[0] < 0 for fit in fits.values()):
        return fits
    compare = cache(compare_directories)
    comparisons = {
        (written, name): compare(tuple(_get_directories(written, fit, source_name)), tuple(_split_path(name)[:-1]))
        for written, fit in fits.items()
        for name in fit.names[:_FEW_SAME_NAME_FILES]
    }
    unambiguous = {written: fit for written, fit in fits.items() if len(fit.names) == 1}
    layout = SourceLayout(comparisons[written, fit.names[0]] for written, fit in unambiguous.items())
    unchanged_suffixes = {_get_suffix(fit.path) for fit in unambiguous.values() if fit.distance[0] <= 0}
    accepted = {}
    for written, fit in fits.items():
        label_file, suffix = is_label_file(written), _get_suffix(fit.path)
        # Tools that rename files also flatten directories.
        renamed_by_tool, names = _is_renamed_by_tool(fit.path), fit.names
        if not renamed_by_tool:
            compared = {name: comparisons.get((written, name)) for name in names}
            names = [name for name, result in compared.items() if not result or layout.accepts(result, label_file)]
        # Where other entries kept this suffix, the images were not converted, so x.jpg is not x.png.
        if not label_file and not renamed_by_tool and suffix in _COMMON_SUFFIXES and suffix in unchanged_suffixes:
            names = [name for name in names if not _is_other_file_type(name, fit.path)]
        if names:
            accepted[written] = fit._replace(names=names)
    return accepted


def _get_directories(written: str, fit: _Fit, source_name: str) -> list[str]:
    """The directories of `written`; for a per-image label file, those below the source `source_name`."""
    if not is_label_file(written):
        return _split_path(fit.path)[:-1]
    return _split_path(written[len(source_name) + 1 :])[:-1] if written.startswith(f"{source_name}/") else []


def _is_renamed_by_tool(path: str) -> bool:
    file_name = _split_path(path)[-1]
    return bool(_HEXADECIMAL_PREFIX.match(file_name) or _ROBOFLOW_SUFFIX.search(file_name))


def _is_other_file_type(name: str, path: str) -> bool:
    """Whether only the suffix differs. The copy x.jpg.jpg and a JPEG made from x.heic are the same image."""
    suffix, file_name = _get_suffix(name), _split_path(path)[-1]
    label_suffixes = _get_suffix(file_name), _get_suffix(_remove_suffix(file_name))
    return suffix in _COMMON_SUFFIXES and suffix not in label_suffixes


def _get_suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def _prefer_exact_spelling(names: list[str], path: str) -> list[str]:
    """Resolve a tie between `names` that differ in letter case or surrounding spaces."""
    file_name = posixpath.basename(path)
    spellings = (file_name, posixpath.splitext(file_name)[0])
    base_names = {name: posixpath.basename(name) for name in names}
    exact = [name for name, base in base_names.items() if base in spellings or posixpath.splitext(base)[0] == file_name]
    return exact or names


def _split_path(name: str) -> list[str]:
    folded = unicodedata.normalize("NFC", name).casefold()
    return [part.strip() for part in posixpath.normpath(folded.replace("\\", "/")).split("/")]


def _iterate_directory_suffixes(parts: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield each suffix of the directories in `parts`, longest first."""
    return (tuple(parts[start:-1]) for start in range(len(parts) - 1))


def _split_content_path(name: str) -> list[str]:
    """Split `name`, without the directories that only separate labels from images."""
    *directories, file_name = _split_path(name)
    return [*(directory for directory in directories if directory not in _LAYOUT_DIRECTORIES), file_name]


def _remove_suffix(file_name: str) -> str:
    return file_name.rpartition(".")[0] if file_name.endswith(IMAGE_SUFFIXES) else file_name


def _get_exact_stem(file_name: str) -> str:
    return _remove_suffix(file_name).strip()


def _slugify(file_name: str) -> str:
    """Normalise `file_name` as uploads do: they replace spaces and punctuation, and some drop accents."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", file_name))
    return re.sub(r"[\s!-/:-@\[-`{-~]+", "_", plain)


def _slugify_stem(file_name: str) -> str:
    return _slugify(_remove_suffix(file_name))


def _compute_rank(written: list[str], image_parts: list[str], renamed: bool) -> tuple[int, bool]:
    """Return how many trailing path parts agree, and whether they cover all of `image_parts`."""
    shared_count, max_count = 1, min(len(written), len(image_parts))
    while shared_count < max_count and written[-shared_count - 1] == image_parts[-shared_count - 1]:
        shared_count += 1
    # Tools that rename also flatten directories, so the top directory then has no precedence.
    return shared_count, shared_count == len(image_parts) and not renamed
