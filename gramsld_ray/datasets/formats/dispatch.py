"""Detection of a label source's format from its content, and dispatch to the reader."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats import cvat, kitti, label_studio, unsupported, voc, yolo
from gramsld_ray.datasets.formats.coco import parse_coco
from gramsld_ray.datasets.formats.createml import collect_createml, is_createml
from gramsld_ray.datasets.formats.csv_layout import find_layout
from gramsld_ray.datasets.formats.csv_table import parse_csv
from gramsld_ray.datasets.formats.hugging_face import is_hugging_face_record, parse_hugging_face
from gramsld_ray.datasets.formats.labelme import collect_labelme
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawLabels
from gramsld_ray.datasets.formats.sources import SourceFile, open_source
from gramsld_ray.datasets.formats.syntax import parse_json, parse_json_lines, parse_text, parse_xml
from gramsld_ray.errors import GramsldError

_CONFIG_FILES = ("notes.json", "dataset_meta.json", cvat.LABEL_LIST, label_studio.CONFIG)
# Prefixes of the files without boxes in a full COCO export.
_OTHER_COCO = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_", "labels_")
_COCO_KEYS = {"images", "annotations", "categories", "info", "licenses"}
_CVAT_EXPORT_FILES = (voc.LABEL_MAP, "obj.data", "train.txt", "label_colors.txt")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".txt", *_TABLE_SUFFIXES, *_JSON_LINES_SUFFIXES)
_SNIFFED_FILE_COUNT = 3
"""Of the text files in one directory. Reading them all twice would be slow in an object store."""
_SKIPPED = "Files that hold no labels were skipped"


def read_source(source: Location, warnings: WarningCollector, yolo_config: str | None = None) -> list[RawLabels]:
    """Read the file, directory or zip `source`. `yolo_config` is the path of the dataset file that was given.

    Return one entry for each file that covers many images, or one entry for all per-image files.
    """
    with open_source(source) as members:
        is_single_file = [member.path for member in members] == [str(source)]
        if is_single_file and (yolo.is_class_file(members[0]) or members[0].name.endswith(".data")):
            return read_source(source.parent, warnings, str(source))
        members = yolo.select_dataset_members(members, source, yolo_config, warnings)
        source_name = str(source)
        is_from_cvat = any(member.name in _CVAT_EXPORT_FILES for member in members)
        reader = _SourceReader(source_name, warnings)
        members = reader.read_text_files(members)
        reader.read_documents(members, is_single_file)
        if texts := yolo.read_label_texts(members, warnings, has_other_formats=bool(reader.first_files)):
            reader.first_files["YOLO"] = next(iter(texts))
        raws = reader.finish()
        if texts:
            raws = [yolo.parse_yolo(texts, members, source, warnings)]
        is_text_file = is_single_file and members and members[0].name.endswith(".txt")
        if not raws and is_text_file and not members[0].read_text().strip():
            reader.builder.add(source_name, (0, 0), [])
            return [reader.builder.build()]
        if not raws:
            raise unsupported.make_unsupported_error(*next(iter(reader.unsupported_files.items()), (source_name, None)))
        if is_from_cvat and reader.first_files.keys() & {"YOLO", "Pascal VOC", "KITTI"}:
            return [replace(raw, cvat_video="") for raw in raws]
        return raws


def read_json(source: Location) -> Any:
    """The document of a source that holds a single JSON file, or else None."""
    with open_source(source) as members:
        files = [member for member in members if member.name.endswith(".json")]
        return files[0].read_json() if len(files) == 1 else None


class _SourceReader:
    """Dispatches each file of one source to the reader of its format, except YOLO's."""

    def __init__(self, source_name: str, warnings: WarningCollector) -> None:
        self.source_name, self.warnings = source_name, warnings
        self.first_files: dict[str, str] = {}
        """The first file of each format found."""
        self.unsupported_files: dict[str, str] = {}
        """The format of each file that has no reader."""
        self.builder = AnnotationBuilder(source_name, warnings)
        """For the formats with one file for each image."""
        self._raws: list[RawLabels] = []
        self._tasks: dict[str, Any] = {}
        self._tables: list[SourceFile] = []

    def read_text_files(self, members: list[SourceFile]) -> list[SourceFile]:
        """Read the `.txt` files that are not YOLO's, and return all other members."""
        by_directory: dict[str, list[SourceFile]] = defaultdict(list)
        for member in members:
            if member.name == voc.LABEL_MAP:
                self.builder.declare_classes(voc.parse_label_map(member.read_text()))
            elif member.name.endswith(".txt") and not yolo.is_class_file(member):
                by_directory[member.directory].append(member)
        handled: list[SourceFile] = []
        kitti_files: list[SourceFile] = []
        for files in by_directory.values():
            files = [file for file in files if not file.name.startswith(("readme", "license", "licence"))]
            samples = {file: _sniff_text(file) for file in [file for file in files if file.size][:_SNIFFED_FILE_COUNT]}
            rows = {file: text.strip().splitlines()[0] for file, text in samples.items() if text.strip()}
            if any(map(kitti.is_kitti_row, rows.values())):
                kitti_files += [file for file in files if file.name not in _CVAT_EXPORT_FILES]
            elif names := {file.path: name for file, row in rows.items() if (name := unsupported.identify_by_row(row))}:
                self.unsupported_files |= names
                handled += files if len(names) == len(rows) else [file for file in files if file.path in names]
            else:
                self._tables += [file for file in rows if _is_box_table(samples[file], file.path)]
        if kitti_files:
            self.first_files["KITTI"] = kitti_files[0].path
            texts = {file.path: file.read_text() for file in kitti_files}
            self._raws.append(kitti.parse_kitti(texts, self.source_name, self.warnings))
            handled += [member for member in members if member.directory.endswith(kitti.SENSOR_DIRECTORIES)]
        paths = {member.path for member in (*handled, *kitti_files, *self._tables)}
        return [member for member in members if member.path not in paths]

    def read_documents(self, members: list[SourceFile], is_single_file: bool) -> None:
        self._tables += [member for member in members if member.name.endswith(_TABLE_SUFFIXES + _JSON_LINES_SUFFIXES)]
        if is_single_file and members and (name := unsupported.identify_by_suffix(members[0].name)):
            self.unsupported_files[self.source_name] = name
            return
        for member, document in _parse_documents(members, is_single_file):
            if kind := _identify_format(document, member.path):
                self.first_files.setdefault(kind, member.path)
                self._read_document(kind, document, member.path)
            elif name := unsupported.identify_by_document(document):
                self.unsupported_files[member.path] = name
            elif member.name not in _CONFIG_FILES:
                self.warnings.add(_SKIPPED, member.path)

    def finish(self) -> list[RawLabels]:
        """Tables are read only if nothing else holds labels: datasets often ship a summary table with them."""
        if self.first_files:
            self.warnings.add("Tables next to labels in another format were skipped", *(m.path for m in self._tables))
        else:
            for member in self._tables:
                self._read_table(member)
        if len(self.first_files) > 1:
            formats = " and ".join(f"{kind} ({file})" for kind, file in self.first_files.items())
            raise GramsldError(f"{self.source_name} holds {formats}; give the files of one format.")
        skipped = (f"{path} ({name})" for path, name in self.unsupported_files.items())
        self.warnings.add("Files in an unsupported format were skipped", *skipped)
        if self._tasks:
            self._raws.append(label_studio.parse_label_studio(self._tasks, self.source_name, self.warnings))
        labels = self.builder.build()
        return [*self._raws, labels] if labels.images or (self.first_files and not self._raws) else self._raws

    def _read_document(self, kind: str, document: Any, source_name: str) -> None:
        if kind == "COCO":
            self._raws.append(parse_coco(document, source_name, self.warnings))
        elif kind == "CVAT XML":
            self._raws.append(cvat.parse_cvat(document, source_name, self.warnings))
        elif kind == "Label Studio" and isinstance(document, list):
            tasks = {f"{source_name}, task {number}": task for number, task in enumerate(document, 1)}
            self._raws.append(label_studio.parse_label_studio(tasks, source_name, self.warnings))
        elif kind == "Label Studio":
            # Annotations of one task may be in several files, so these are read together.
            self._tasks[source_name] = label_studio.convert_to_task(document, source_name)
        elif kind == "Hugging Face":
            entries = document if isinstance(document, list) else [document]
            records = {f"{source_name}, record {number}": record for number, record in enumerate(entries, 1)}
            self._raws.append(parse_hugging_face(records, source_name, self.warnings))
        elif kind == "Create ML" and len(document) > 1:
            builder = AnnotationBuilder(source_name, self.warnings)
            collect_createml(document, source_name, builder)
            self._raws.append(builder.build())
        else:
            collect = {"Create ML": collect_createml, "LabelMe": collect_labelme, "Pascal VOC": voc.collect_voc}[kind]
            collect(document, source_name, self.builder)  # type: ignore[operator]

    def _read_table(self, member: SourceFile) -> None:
        source_name = member.path
        text = parse_text(member.read(), source_name)
        if member.name.endswith(_JSON_LINES_SUFFIXES):
            records = parse_json_lines(text, source_name)
            if any(map(is_hugging_face_record, records.values())):
                self.first_files.setdefault("Hugging Face", source_name)
                self._raws.append(parse_hugging_face(records, source_name, self.warnings))
            elif records:
                name = unsupported.identify_by_document(next(iter(records.values())))
                self.unsupported_files[source_name] = name or "JSON Lines without `file_name` and `objects.bbox`"
        elif name := unsupported.identify_by_row(text.lstrip().partition("\n")[0]):
            self.unsupported_files[source_name] = name
        elif layout := find_layout(text, source_name):
            self.first_files.setdefault("CSV", source_name)
            self._raws.append(parse_csv(text, layout, source_name, self.warnings))
        else:
            self.unsupported_files[source_name] = "a table without columns such as `file,class,xmin,ymin,xmax,ymax`"


def _sniff_text(member: SourceFile) -> str:
    """For format detection only: empty if the file is not UTF-8 or UTF-16 text."""
    content = member.read()
    with suppress(GramsldError):
        return parse_text(content, member.path)
    return ""


def _is_box_table(text: str, source_name: str) -> bool:
    """Stricter than for a `.csv` file, because prose can contain headings such as `top` and `left`."""
    layout = find_layout(text, source_name)
    return layout is not None and layout.columns.keys() >= {"file", "class"} and len(layout.columns) >= 6


def _parse_documents(members: list[SourceFile], is_single_file: bool) -> Iterator[tuple[SourceFile, Any]]:
    is_full_coco = any(member.name.startswith("instances_") for member in members)
    for member in members:
        if member.name.endswith(".json"):
            if not (is_full_coco and member.name.startswith(_OTHER_COCO)):
                yield member, member.read_json()
        elif member.name.endswith(".xml"):
            yield member, parse_xml(member.read(), member.path)
        elif (is_single_file or member.name.isdecimal()) and not member.name.endswith(_TEXT_SUFFIXES):
            first_character = _sniff_text(member).lstrip()[:1]
            if parse := {"<": parse_xml, "{": parse_json, "[": parse_json}.get(first_character):
                yield member, parse(member.read(), member.path)


def _identify_format(document: Any, source_name: str) -> str | None:
    if isinstance(document, Element):
        return {"annotation": "Pascal VOC", "annotations": "CVAT XML"}.get(document.tag)
    entries = document if isinstance(document, list) else [document]
    if not entries or not isinstance(entry := entries[0], dict):
        return None
    if isinstance(entry.get("data"), dict) and "images" not in entry:
        return "Label Studio"
    if any(map(is_hugging_face_record, entries)):
        return "Hugging Face"
    if entry is document:
        if entry.keys() >= {"result", "task"}:
            return "Label Studio"
        # Other formats have a key `images` or `annotations` too.
        if entry.keys() & {"images", "annotations"} and (len(entry.keys() & _COCO_KEYS) > 1 or len(entry) == 1):
            return "COCO"
        return "LabelMe" if "shapes" in entry else None
    if "annotation_id" in entry:
        raise GramsldError(f"{source_name} is Label Studio's JSON-MIN, which is unsupported; export as JSON.")
    if is_createml(entries):
        return "Create ML"
    if "image_id" in entry:
        raise GramsldError(f"{source_name} is a COCO results list, which names no images; give a COCO dataset file.")
    return None
