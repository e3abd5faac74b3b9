"""Signatures of label formats that have no reader, so that the error can name them."""

import posixpath
import re
from typing import Any
from xml.etree.ElementTree import Element

from gramsld_ray.errors import GramsldError

_SUPPORTED = (
    "COCO, YOLO, Pascal VOC, CVAT XML, Label Studio JSON, LabelMe, CSV, Create ML, KITTI, Hugging Face JSON Lines"
)
_BY_SUFFIX = {
    **dict.fromkeys((".tfrecord", ".tfrecords", ".record"), "TFRecord"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet workbook, which can be saved as CSV"),
    **{".parquet": "Parquet", ".mat": "MATLAB", ".vott": "VoTT", ".manifest": "SageMaker Ground Truth"},
}
_BY_KEYS = (
    ("VIA", {"_via_img_metadata"}),
    ("VIA", {"filename", "regions"}),
    ("VIA", {"project", "file", "metadata"}),
    ("VoTT", {"asset", "regions"}),
    ("VoTT", {"assets", "tags"}),
    ("Supervisely", {"objects", "size"}),
    ("Datumaro", {"items", "categories"}),
    ("V7 Darwin", {"item", "annotations"}),
    ("SuperAnnotate", {"instances", "metadata"}),
    ("Labelbox", {"data_row"}),
    ("SageMaker Ground Truth", {"source-ref"}),
    ("Cityscapes", {"imgHeight", "objects"}),
    ("BDD100K", {"name", "labels"}),
    ("GeoJSON", {"type", "features"}),
)
_NUMBER = r"-?\d{1,9}(\.\d{0,20})?"
_BY_ROW = {
    "DOTA": re.compile(rf"imagesource:.*|({_NUMBER} +){{8}}[^\W\d]\S*( +\d)?"),
    "MOT or VisDrone": re.compile(rf"(-?\d+, ?){{2}}({_NUMBER}, ?){{4,8}}{_NUMBER},?"),
    "KITTI tracking": re.compile(rf"\d+ -?\d+ [^\W\d]\S*( {_NUMBER}){{14,15}}"),
    "Keras YOLO": re.compile(r"\S+\.\w{3,4}( (\d+,){4}\d+)+"),
    "WIDER FACE": re.compile(r"\d+--\w+/\S+\.jpg"),
    "class names with pixel coordinates": re.compile(rf"[^\W\d]\S*( {_NUMBER}){{2,3}}( \d{{2,9}}(\.\d*)?){{2}}"),
    "VIA": re.compile(r".*\bregion_shape_attributes\b.*"),
    "Label Studio CSV": re.compile(r".*\bannotation_id\b.*\blead_time\b.*"),
}


def identify_by_suffix(name: str) -> str | None:
    return _BY_SUFFIX.get(posixpath.splitext(name)[1])


def identify_by_row(line: str) -> str | None:
    """The format of a text file whose first row is `line`."""
    return next((name for name, pattern in _BY_ROW.items() if pattern.fullmatch(line.strip()[:2000])), None)


def identify_by_document(document: Any) -> str | None:
    if isinstance(document, Element):
        return "dlib XML" if document.find("images/image") is not None else None
    entry = document[0] if isinstance(document, list) and document else document
    if not isinstance(entry, dict):
        return None
    # VIA's export is keyed by image.
    for candidate in (entry, next(iter(entry.values()), None)):
        for name, keys in _BY_KEYS:
            if isinstance(candidate, dict) and candidate.keys() >= keys:
                return name
    return None


def make_unsupported_error(source_name: str, format_name: str | None) -> GramsldError:
    problem = f"is in an unsupported format ({format_name}); convert it to" if format_name else "holds no boxes in"
    suffix = "" if format_name else " Other formats are unsupported."
    return GramsldError(f"{source_name} {problem} a format that is known: {_SUPPORTED}.{suffix}")
