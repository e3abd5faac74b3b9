"""The report, in a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from gramsld_ray.data.detections import Detections
from gramsld_ray.data.labelled_images import LabelledImage
from gramsld_ray.data.storage import Location
from gramsld_ray.evaluation.assessment import QualitySignals, assess_quality
from gramsld_ray.evaluation.audit import Provenance
from gramsld_ray.evaluation.results import LabelResult, RoundResult
from gramsld_ray.report.page import ReportData, write_report
from gramsld_ray.report.statistics import LabelStatistics

MARKUP = '"><img src=x onerror=alert(1)>'
RED_BOX = [200, 100, 500, 300]


def write_example_report(directory, classes, image_count, unreadable=1):
    """Each image is green with a red box, and is stored on its side, as a phone would."""
    pixels = np.full((600, 800, 3), (0, 255, 0), dtype=np.uint8)
    pixels[100:300, 200:500] = (255, 0, 0)
    exif = Image.Exif()
    exif[0x0112] = 6
    name = f"{MARKUP}.jpg"
    Image.fromarray(np.rot90(pixels)).save(directory / name, exif=exif)
    statistics, outlier = LabelStatistics(), Detections.of([RED_BOX], 0, 2.0)
    boxes = [Detections.of([RED_BOX], class_id) for class_id in range(len(classes))]
    images = [LabelledImage(name, (800, 600), boxes[row % len(classes)], "confident") for row in range(image_count)]
    for row, image in enumerate(images):
        statistics.add(image, row, replace(outlier, score=outlier.score + row))
    labelled_boxes, counts = (
        dict.fromkeys(classes, 1),
        {name: statistics.boxes[row] for row, name in enumerate(classes)},
    )
    provenance, rounds = Provenance("model", len(classes), "", ""), [RoundResult(0, 0, 1, 1, 0.5, 0)]
    assessment = assess_quality(
        QualitySignals(provenance, image_count, labelled_boxes, counts, 0.5, statistics.outlier_image_count, None, [])
    )
    result = LabelResult(
        *(MARKUP, len(classes), image_count, 0, unreadable, counts, 300, rounds, 0, "", {"training": 1.0}),
        *(provenance, assessment, None, []),
    )
    skipped = {f"{MARKUP}{row}": MARKUP for row in range(unreadable)}
    grams = np.random.default_rng(0).random((1, 2 * 96**2)).tolist()
    report_data = ReportData(result, labelled_boxes, images[: len(classes)], statistics, grams, skipped)
    write_report(Location.parse(directory / "report.html"), Location.parse(directory), report_data)
    return directory / "report.html"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize("width", [1400, 360])
def test_write_report_fits_the_viewport_works_offline_and_escapes_names(browser, tmp_path, width):
    file = write_example_report(tmp_path, [MARKUP, "x" * 300, *(f"class {row}" for row in range(20))], 30)
    page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(file.as_uri())
    assert events == [file.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.eval_on_selector_all("section", "all => all.map(section => section.id)") == [
        *("verdict", "typical", "doubtful", "outliers", "per-class", "rounds"),
        *("classes", "cooccurrence", "gram", "times", "skipped"),
    ]
    assert "not good enough" in page.inner_text("h1")
    assert all(MARKUP in page.inner_text(f"#{part}") for part in ("verdict", "typical", "classes", "skipped"))
    assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)") == [96, 96]

    for gallery in ("typical", "per-class"):
        frame = page.locator(f"#{gallery} svg").first
        frame.screenshot(path=tmp_path / "screenshot.png")
        screenshot = np.asarray(Image.open(tmp_path / "screenshot.png").convert("RGB"))
        rows, columns = np.nonzero((screenshot[..., 0] > 200) & (screenshot[..., 1] < 60))
        outer, box = frame.bounding_box(), frame.locator("rect").bounding_box()
        drawn = [box["x"] - outer["x"], box["y"] - outer["y"], box["width"], box["height"]]
        assert drawn == pytest.approx([columns.min(), rows.min(), np.ptp(columns), np.ptp(rows)], abs=8)


def test_write_report_bounds_the_page_size(tmp_path):
    def measure_size(classes, images):
        return (
            write_example_report(tmp_path, [f"class {row}" for row in range(classes)], images, unreadable=images)
            .stat()
            .st_size
        )

    assert measure_size(1000, 20_000) < 1.05 * measure_size(120, 200)
