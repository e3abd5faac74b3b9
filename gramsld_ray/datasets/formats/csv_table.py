"""A CSV table with one box in each row."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from gramsld_ray.data.messages import WarningCollector, truncate_text
from gramsld_ray.datasets.formats.bbox_conventions import MAX_FRACTION
from gramsld_ray.datasets.formats.csv_layout import CORNERS, Layout, read_rows
from gramsld_ray.datasets.formats.geometry import compute_rectangle_corners, convert_cxcywh, convert_xywh
from gramsld_ray.datasets.formats.raw import AnnotationBuilder, RawLabels, Shape, make_sibling_alias
from gramsld_ray.datasets.formats.schema import Flag, Number, Side, is_placeholder, validate_field
from gramsld_ray.errors import GramsldError

_Row = dict[str, Any]

_BOX_FIELDS = (CORNERS, ("cx", "cy", "width", "height"), ("xmin", "ymin", "width", "height"))
_NUMERIC_FIELDS = {*CORNERS, "cx", "cy", "width", "height", "image_width", "image_height", "score"}
_GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def parse_csv(text: str, layout: Layout, source_name: str, warnings: WarningCollector) -> RawLabels:
    """Parse the table `text`, with the `layout` of `find_layout`. `source_name` names it in messages."""
    box_fields = _select_box_fields(layout, source_name)
    records = _read_records(text, layout, source_name)
    numbers = (value for record in records.values() for field, value in record.items() if field in _NUMERIC_FIELDS)
    decimal_mark = _infer_decimal_mark(numbers, layout.separator)
    shapes: dict[str, list[Shape]] = {}
    first_rows: dict[str, tuple[_Row, str]] = {}
    has_box_sizes = True
    for position, record in records.items():
        if not record["file"]:
            raise GramsldError(f"{position} has no file name; every row needs one.")
        row = _parse_row(record, decimal_mark, position)
        first_rows.setdefault(record["file"], (row, record.get("status", "")))
        image_shapes = shapes.setdefault(record["file"], [])
        blank_fields = [field for field in box_fields if _is_blank(record[field])]
        if len(blank_fields) == len(box_fields) or (not record["class"] and not any(_get_xyxy(row, box_fields))):
            continue  # The row lists an image without objects.
        if blank_fields or not record["class"]:
            raise GramsldError(f"{position}: `{(blank_fields or ['class'])[0]}` is blank.")
        left, top, right, bottom = xyxy = _get_xyxy(row, box_fields)
        if not layout.header_line and (right <= left or bottom <= top):
            raise GramsldError(f"{position} is not xmin, ymin, xmax, ymax; add a header that names the columns.")
        has_box_sizes &= max(abs(row["width"] - abs(right - left)), abs(row["height"] - abs(bottom - top))) <= 1
        image_shapes.append(Shape(record["class"], compute_rectangle_corners(xyxy), row["ignore"], row["score"]))
    if not layout.header_line:
        warnings.add("The table has no header, so its four numbers were read as xmin, ymin, xmax, ymax", source_name)
    coordinates = [abs(value) for shape in chain(*shapes.values()) for point in shape.points for value in point]
    in_fractions = bool(coordinates) and max(coordinates) <= MAX_FRACTION
    if in_fractions and layout.has_bare_x and box_fields == _BOX_FIELDS[-1]:
        raise GramsldError(
            f"{source_name}: normalised `x` and `y` could be the centre, as in YOLO, or the top left corner; "
            "name the columns `cx` and `cy`, or `xmin` and `ymin`."
        )
    builder = AnnotationBuilder(source_name, warnings)
    for name, (row, status) in first_rows.items():
        size_wh = (row["image_width"], row["image_height"])
        # With corners, `width` and `height` are the image's, as in TensorFlow's tables, unless they equal the box's.
        if box_fields == CORNERS and not has_box_sizes and not all(size_wh):
            size_wh = (row["width"], row["height"])
        alias = make_sibling_alias(name, source_name)
        builder.add(name, size_wh, shapes[name], status, alias, in_fractions)
    return builder.build()


def _select_box_fields(layout: Layout, source_name: str) -> tuple[str, ...]:
    box_fields = next((fields for fields in _BOX_FIELDS if layout.columns.keys() >= set(fields)), CORNERS)
    if missing := [field for field in ("file", "class", *box_fields) if field not in layout.columns]:
        raise GramsldError(
            f"{source_name} is a table in an unsupported layout: no column is recognised as {', '.join(missing)}; "
            "name the columns in a header such as `file,class,xmin,ymin,xmax,ymax`."
        )
    return box_fields


def _read_records(text: str, layout: Layout, source_name: str) -> dict[str, dict[str, str]]:
    """Each data row's cells by field, under its position."""
    records, header = {}, None
    for line_number, cells in read_rows(text, layout.separator, source_name):
        if line_number == layout.header_line:
            header = cells
        is_comment = cells[0].startswith(("#", "sep=")) and not any(cells[1:])
        # Concatenated files repeat the header.
        if line_number <= layout.header_line or cells == header or is_comment:
            continue
        position = f"{source_name}, line {line_number}"
        if header and any(cells[len(header) :]):
            raise GramsldError(
                f"{position} has {len(cells)} cells, but the header has {len(header)}; "
                f"quote any value that contains {layout.separator!r}."
            )
        records[position] = {field: cells[i] if i < len(cells) else "" for field, i in layout.columns.items()}
    return records


def _infer_decimal_mark(numbers: Iterable[str], separator: str) -> str | None:
    """The mark that some number proves. None if each one with a mark could also have grouped digits, as 1,234 does."""
    marks: set[str] = set()
    grouped_marks: set[str] = set()
    for number in numbers:
        if mark := re.search(r"[.,](?=\d*(e[-+]?\d+)?$)", number, re.IGNORECASE):
            (grouped_marks if _GROUPED_DIGITS.fullmatch(number) else marks).add(mark[0])
    if marks:
        return marks.pop() if len(marks) == 1 else None
    # Spreadsheets that write a decimal comma separate cells with a semicolon.
    return "." if grouped_marks <= {"."} and separator != ";" else None


def _parse_row(record: dict[str, str], decimal_mark: str | None, position: str) -> _Row:
    row: _Row = dict.fromkeys(_NUMERIC_FIELDS, 0.0) | {"score": 1.0}
    for field in filter(_NUMERIC_FIELDS.__contains__, record):
        if _is_blank(record[field]):
            continue
        number = re.sub(r"(?<=\d)[\s'’](?=\d{3}\b)", "", record[field]).replace("−", "-")
        if decimal_mark is None and _GROUPED_DIGITS.fullmatch(number):
            raise GramsldError(
                f"{position}: `{field}` is {truncate_text(number)}, which could have a decimal or a thousands "
                "separator; save the table with commas between cells, decimal points, and no thousands separators."
            )
        if decimal_mark:
            number = re.sub(rf"[{'.' if decimal_mark == ',' else ','}](?=\d{{3}}\b)", "", number)
        schema = Side if field.startswith("image_") else Number
        row[field] = validate_field(schema, {field: number.replace(",", ".")}, field, position)
    return row | {"ignore": validate_field(Flag, {"ignore": ""} | record, "ignore", position)}


def _is_blank(cell: str) -> bool:
    return cell != "-1" and is_placeholder(cell)


def _get_xyxy(row: _Row, box_fields: tuple[str, ...]) -> Sequence[float]:
    values = [row[field] for field in box_fields]
    return values if box_fields == CORNERS else (convert_cxcywh if "cx" in box_fields else convert_xywh)(*values)
