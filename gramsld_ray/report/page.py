"""Renders the self-contained report. Every list in it is truncated, so its size does not grow with the pool."""

from dataclasses import dataclass
from itertools import islice

import jinja2
import numpy as np

from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.messages import truncate_text
from gramsld_ray.data.storage import Location
from gramsld_ray.data.visualisation import format_class_colour
from gramsld_ray.evaluation.assessment import MIN_BOXES_PER_CLASS
from gramsld_ray.evaluation.results import LabelResult
from gramsld_ray.method.cooccurrence import count_pairs
from gramsld_ray.report.statistics import LabelStatistics, TopImages
from gramsld_ray.report.thumbnails import Thumbnail, render_heat_maps, render_thumbnail

_MAX_CROPS = 40
_TABLE_ROWS = 100
_MATRIX_CLASSES = 20


@dataclass(frozen=True)
class ReportData:
    result: LabelResult
    labelled_boxes: dict[str, int]
    """By class."""
    labelled: list[LabelledImage]
    statistics: LabelStatistics
    grams: list[list[float]]
    unreadable: dict[str, str]


def write_report(out: Location, images: Location, report_data: ReportData) -> None:
    """Write the page to `out`, with thumbnails from the directory `images`."""
    result, statistics = report_data.result, report_data.statistics
    classes = list(result.boxes)
    by_frequency = sorted(range(len(classes)), key=lambda class_id: -statistics.boxes[class_id])
    crop_classes = [class_id for class_id in by_frequency if statistics.boxes[class_id]][:_MAX_CROPS]
    matrix_classes = by_frequency[:_MATRIX_CLASSES]
    pair_counts = count_pairs((image.boxes for image in report_data.labelled), len(classes))

    def render_gallery(top_images: TopImages, class_id: int | None = None) -> list[Thumbnail]:
        selected = top_images.images[: None if class_id is None else _MAX_CROPS // len(crop_classes)]
        return [thumbnail for image in selected if (thumbnail := render_thumbnail(images, image, class_id))]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["truncate_text"] = truncate_text
    page = environment.get_template("page.html").render(
        result=result,
        classes=classes,
        statistics=statistics,
        colour=format_class_colour,
        render_gallery=render_gallery,
        crops={class_id: render_gallery(statistics.by_class[class_id], class_id) for class_id in crop_classes},
        table_classes=by_frequency[:_TABLE_ROWS],
        labelled_boxes=report_data.labelled_boxes,
        min_box_count=MIN_BOXES_PER_CLASS,
        matrix=dict(zip(matrix_classes, pair_counts[np.ix_(matrix_classes, matrix_classes)].tolist(), strict=True)),
        heat_maps=render_heat_maps(report_data.grams),
        unreadable=list(islice(report_data.unreadable.items(), _TABLE_ROWS)),
    )
    out.write(page.encode())
