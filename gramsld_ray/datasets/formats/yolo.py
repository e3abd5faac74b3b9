"""Reading YOLO, as Ultralytics and Darknet lay it out: a text file for each image, and a list of class names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawLabels, Shape
from gramsld_ray.datasets.formats.schema import Text, validate_field
from gramsld_ray.datasets.formats.sources import SourceFile
from gramsld_ray.datasets.formats.syntax import parse_text
from gramsld_ray.datasets.formats.yolo_config import YAML_SUFFIXES, find_split_members, read_config
from gramsld_ray.datasets.formats.yolo_rows import Row, convert_to_shape, infer_task, parse_row
from gramsld_ray.datasets.formats.yolo_status import STATUS_FILE, StatusIndex
from gramsld_ray.errors import GramsldError

CLASS_FILES = ("notes.json", "data.yaml", "dataset.yaml", "obj.names", "classes.txt", "labels.txt")

_SUFFIX_PRIORITY = ("notes.json", ".yaml", ".yml", ".names", ".labels", ".txt")
_OTHER_TEXT = re.compile(r"(readme|licen[cs]e|labelmap|train|val|valid|trainval|test|default)\b.*")
_BOX_LINE = re.compile(r"^[ \t]*\S{1,80}?([ \t,;]{1,80}[-+.\deE]{1,80}){4}", re.MULTILINE)
_NUMERIC_ROW = re.compile(r"\d+([ \t]+[-+.\deE]+){4}")
_ULTRALYTICS_OUTPUT = re.compile(r"/runs/(detect|segment|pose|obb|classify|track|train|val)/")


class _Category(BaseModel):
    id: int
    name: Text


@dataclass(frozen=True)
class _ClassList:
    file: SourceFile
    by_id: dict[int, str]
    task: str | None = None
    """Ultralytics' task, if the file declares it."""


def is_class_file(member: SourceFile) -> bool:
    """Whether `member` can list class names. The label file of an image named classes.jpg does not."""
    if member.name in CLASS_FILES and member.name.endswith(".txt"):
        text = member.read_text().strip()
        return bool(text) and not _NUMERIC_ROW.match(text)
    if member.name == STATUS_FILE:
        return False
    return member.name in CLASS_FILES or member.name.endswith((*YAML_SUFFIXES, ".names", ".labels"))


def select_dataset_members(
    members: list[SourceFile], source: Location, config: str | None, warnings: WarningCollector
) -> list[SourceFile]:
    """Remove Ultralytics' output directories, and the files outside the splits that a dataset YAML file names.

    `config` is the path of the file in `source` that the user gave. Other YAML files in its directory are ignored.
    """
    root = str(source)
    selected = [member for member in members if not _ULTRALYTICS_OUTPUT.search(member.path.removeprefix(root))]
    selected = selected or members
    is_config_given = config is not None and config.lower().endswith(YAML_SUFFIXES)
    configs = [member for member in selected if member.name.endswith(YAML_SUFFIXES) and member.name != STATUS_FILE]
    if is_config_given:
        configs = [member for member in configs if member.path == config]
        selected = [m for m in selected if m in configs or m.directory != root or not m.name.endswith(YAML_SUFFIXES)]
    in_splits = {path for member in configs for path in find_split_members(member, selected)}
    if in_splits:
        in_splits |= {m.path for m in selected if m.name == STATUS_FILE or is_class_file(m)}
        selected = [m for m in selected if m.path in in_splits or not (is_config_given or m.name.endswith(".txt"))]
    kept = {member.path for member in selected}
    skipped = (m for m in members if m.path not in kept and m.name.endswith(".txt"))
    skipped_paths = (member.path for member in skipped if not _OTHER_TEXT.fullmatch(member.name))
    warnings.add("Text files outside the dataset's splits were skipped", *skipped_paths)
    return selected


def read_label_texts(
    members: Iterable[SourceFile], warnings: WarningCollector, has_other_formats: bool
) -> dict[str, str]:
    """The contents of the label files, by path. With `has_other_formats`, none unless one of them has a box."""
    texts = {}
    for member in members:
        if not member.name.endswith(".txt") or is_class_file(member) or "/imagesets/" in member.path.lower():
            continue
        directories, has_reserved_name = member.directory.lower().split("/"), _OTHER_TEXT.fullmatch(member.name)
        content, in_labels = member.read(), "labels" in directories[-2:]
        try:
            text = parse_text(content, member.path)
        except GramsldError:
            # A text file that is not a label file can be in any encoding.
            if content[:1].isdigit() or (in_labels and not has_reserved_name):
                raise
            is_label_file = False
        else:
            start = text.lstrip()
            if has_reserved_name:
                is_label_file = bool(_NUMERIC_ROW.match(start)) or (not start and "labels" in directories[-4:])
            else:
                is_label_file = in_labels or not start or start[0].isdigit() or bool(_BOX_LINE.search(start))
        if is_label_file:
            texts[member.path] = text
        elif not has_reserved_name:
            warnings.add("Files that hold no labels were skipped", member.path)
    has_labels = any(_BOX_LINE.search(text) if has_other_formats else text.strip() for text in texts.values())
    return texts if has_labels else {}


def parse_yolo(
    texts: dict[str, str], members: Sequence[SourceFile], source: Location, warnings: WarningCollector
) -> RawLabels:
    """Parse the `texts` of `read_label_texts`, with the class lists and status files among or above `members`."""
    class_lists = [entry for file in _find_class_files(members, source, warnings) if (entry := _read_class_list(file))]
    class_lists.sort(key=lambda entry: [entry.file.name.endswith(end) for end in _SUFFIX_PRIORITY].index(True))
    status_files = [member for member in members if member.name == STATUS_FILE]
    if str(source) in texts and (source.parent / STATUS_FILE).is_file():
        status_files.append(SourceFile.from_location(source.parent / STATUS_FILE))
    statuses, builder = StatusIndex(status_files), AnnotationBuilder(str(source), warnings)
    paths_by_directory = defaultdict(list)
    for path in texts:
        paths_by_directory[posixpath.dirname(path)].append(path)
    paths_by_list: dict[str, tuple[_ClassList | None, list[str]]] = {}
    for directory, paths in paths_by_directory.items():
        class_list = _select_class_list(directory, class_lists, warnings)
        paths_by_list.setdefault(class_list.file.path if class_list else "", (class_list, []))[1].extend(paths)
    for class_list, paths in paths_by_list.values():
        builder.declare_classes(class_list.by_id.values() if class_list else ())
        rows = (row for path in paths for row in _parse_rows(texts[path], path))
        task = (class_list and class_list.task) or infer_task(rows)
        for path in paths:
            shapes = [_build_shape(row, class_list, task) for row in _parse_rows(texts[path], path)]
            builder.add(path, (0, 0), shapes, statuses.get_status(path, texts[path]), in_fractions=True)
    for image in builder.images:
        image.export_path = statuses.get_export_path(image.name)
    from_label_studio = any(entry.file.name == "notes.json" for entry in class_lists)
    return replace(builder.build(), from_label_studio=from_label_studio)


def _parse_rows(text: str, path: str) -> list[Row]:
    lines = enumerate((line.partition("#")[0].split() for line in text.splitlines()), 1)
    return [parse_row(words, f"{path}, line {number}") for number, words in lines if words]


def _build_shape(row: Row, class_list: _ClassList | None, task: str) -> Shape:
    label = class_list.by_id.get(row.class_id, "") if class_list else str(row.class_id)
    if class_list and not label.strip():
        raise GramsldError(f"{row.position} has class {row.class_id}, which {class_list.file.path} does not name.")
    return convert_to_shape(row, label, task)


def _find_class_files(members: Sequence[SourceFile], source: Location, warnings: WarningCollector) -> list[SourceFile]:
    """Users give `train/labels`, or one of its files, and the class list is in a parent directory."""
    if inside := [member for member in members if is_class_file(member)]:
        return inside
    directory = source.parent
    for _ in range(2 if source.is_directory() else 3 if source.name.lower().endswith(".txt") else 1):
        files = (SourceFile.from_location(directory / name) for name in CLASS_FILES if (directory / name).is_file())
        if outside := list(filter(is_class_file, files)):
            warnings.add("Class names were taken from outside the labels given", outside[0].path)
            return outside
        directory = directory.parent
    return []


def _read_class_list(file: SourceFile) -> _ClassList | None:
    if file.name.endswith(".json"):
        document = file.read_json()
        if not isinstance(document, dict) or "categories" not in document:
            return None
        categories = validate_field(list[_Category], document, "categories", file.path)
        return _ClassList(file, {category.id: category.name for category in categories})
    if not file.name.endswith(YAML_SUFFIXES):
        lines = file.read_text().strip().splitlines()
        return _ClassList(file, dict(enumerate(line.strip() for line in lines)))
    if not (config := read_config(file)):
        return None
    names = validate_field(list[str] | dict[int, str], config, "names", file.path)
    by_id = dict(enumerate(names)) if isinstance(names, list) else dict(sorted(names.items()))
    task = "pose" if "kpt_shape" in config else config.get("task")
    return _ClassList(file, by_id, task if task in ("pose", "segment", "obb") else None)


def _select_class_list(directory: str, class_lists: list[_ClassList], warnings: WarningCollector) -> _ClassList | None:
    """The nearest list at or above `directory`; among those, the first by `_SUFFIX_PRIORITY`."""
    if not class_lists:
        warnings.add("Classes are named by their numbers, without a data.yaml, obj.names or classes.txt", directory)
        return None
    above = [entry for entry in class_lists if f"{directory}/".startswith(f"{entry.file.directory}/")]
    selected = max(above, key=lambda entry: len(entry.file.directory)) if above else class_lists[0]
    for other in above or class_lists:
        if other.by_id != selected.by_id:
            warnings.add("Lists of class names disagree", f"{selected.file.path} was taken over {other.file.name}")
    return selected
