"""The separator and the columns of a table of boxes, from its header or, without one, from its cells."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gramsld_ray.data.listing import IMAGE_SUFFIXES
from gramsld_ray.errors import GramsldError

CORNERS = ("xmin", "ymin", "xmax", "ymax")

_SEPARATORS = ",;\t| "
_MAX_HEADER_ROW = 30
_SNIFF_CHARACTERS = 1 << 16
_HEADINGS = {
    "file": "filename file imagename imagefilename imagefile imagepath filepath image img imgname imgpath path photo "
    "picture imageurl url frame imageid",
    "class": "classname labelname categoryname class label category classlabel objectclass annotationtag tag "
    "objectname object species name type classid labelid categoryid cls classes labels",
    "xmin": "xmin x1 x0 left xtl minx xleft topleftx upperleftx upperleftcornerx startx xstart x",
    "ymin": "ymin y1 y0 top ytl miny ytop toplefty upperlefty upperleftcornery starty ystart y",
    "xmax": "xmax x2 right xbr maxx xright bottomrightx lowerrightx lowerrightcornerx endx xend x1",
    "ymax": "ymax y2 bottom ybr maxy ybottom bottomrighty lowerrighty lowerrightcornery endy yend y1",
    "cx": "cx xc xcenter xcentre centerx centrex",
    "cy": "cy yc ycenter ycentre centery centrey",
    "width": "boxwidth boxw w width",
    "height": "boxheight boxh h height",
    "image_width": "imagewidth imgwidth imagew imgw width",
    "image_height": "imageheight imgheight imageh imgh height",
    "score": "score confidence conf",
    "ignore": "difficult iscrowd ignore isgroupof",
    "status": "status",
}
"""For each field, its normalised headings in order of precedence. A column serves the first field that lists it."""
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*")


class Layout(NamedTuple):
    separator: str
    columns: dict[str, int]
    header_line: int
    """The line on which the header ends, or 0 if there is none."""
    has_bare_x: bool = False
    """Whether a heading is just `x`, which does not say if it is the left edge or the centre."""


def read_rows(text: str, separator: str, source_name: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and stripped cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise GramsldError(f"{source_name}, line {reader.line_num} is not valid CSV ({error}).") from None


def find_layout(text: str, source_name: str) -> Layout | None:
    """None if `text` is not a table of boxes. The layout may still lack a required field."""
    start = text[:_SNIFF_CHARACTERS]
    samples = {each: list(islice(read_rows(start, each, source_name), _MAX_HEADER_ROW)) for each in _SEPARATORS}
    headers = [
        Layout(separator, columns, line_number, "x" in map(str.lower, cells))
        for separator, rows in samples.items()
        for index, (line_number, cells) in enumerate(rows)
        if len((columns := _match_headings(cells, rows[index + 1 :])).keys() & {*CORNERS, "cx", "cy"}) >= 2
    ]
    if headers:
        return max(headers, key=lambda layout: len(layout.columns))
    for separator, rows in samples.items():
        for _, cells in rows:
            if any(map(_is_image_name, cells)) and sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 4:
                return Layout(separator, _infer_columns(cells), 0)
    return None


def _match_headings(cells: list[str], rows_below: list[tuple[int, list[str]]]) -> dict[str, int]:
    headings = [_normalize_heading(cell) for cell in cells]
    columns: dict[str, int] = {}
    for field, candidates in _HEADINGS.items():
        # With x0, x1 is the right edge.
        names = sorted(candidates.split(), key=lambda name: name not in ("x0", "y0"))
        unused = [(index, heading) for index, heading in enumerate(headings) if index not in columns.values()]
        indices = [index for name in names for index, text in unused if name in (text, text.removeprefix("box"))]
        if field == "file" and rows_below:
            image_indices = [index for index, cell in enumerate(rows_below[0][1]) if _is_image_name(cell)]
            indices = [index for index in indices if index in image_indices] or image_indices or indices
        if indices:
            columns[field] = indices[0]
    if any(heading == "x3" for heading in headings):  # A quadrilateral: x2 is not the right edge.
        return {field: index for field, index in columns.items() if field not in ("xmax", "ymax", "width", "height")}
    return columns


def _normalize_heading(cell: str) -> str:
    without_unit = re.sub(r"\(.*\)|\[.*\]|[ _](px|pixels)$", "", cell.lower())
    return re.sub(r"^(bounding|bnd|b)box", "box", re.sub(r"[\W_]", "", without_unit))


def _infer_columns(cells: list[str]) -> dict[str, int]:
    """Without a header, only a file name, a class name and four numbers can be told apart."""
    number_indices = [index for index, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    file_index = next(index for index, cell in enumerate(cells) if _is_image_name(cell))
    other_indices = [index for index, cell in enumerate(cells) if cell and index not in (*number_indices, file_index)]
    if len(number_indices) != 4 or len(other_indices) != 1:
        return {"file": file_index}
    return {"file": file_index, "class": other_indices[0], **dict(zip(CORNERS, number_indices, strict=True))}


def _is_image_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)
