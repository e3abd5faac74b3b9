"""Time two commands that need neither Ray nor torch: `gramsld --help` and `gramsld convert`.

Usage: python benchmarks/start_up.py [IMAGES]

`convert` reads a COCO file for IMAGES (100,000) JPEG files with a camera's EXIF, checks it against their headers and
writes COCO. pycocotools only loads that file. Each time is for a complete process, the best of a few interleaved runs.
"""

import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import Row, measure_python, print_rows
from PIL import ExifTags, Image

_SIZE_WH, _CLASS_COUNT = (640, 480), 80
_BOXES_PER_IMAGE = 7.3  # As in COCO.


def write_dataset(directory: Path, count: int) -> None:
    """Write `images/` and `labels.json`."""
    exif, jpeg, rng = Image.Exif(), io.BytesIO(), np.random.default_rng(0)
    tags = ExifTags.Base
    exif.update({tags.Make: "Maker", tags.Model: "Camera", tags.Orientation: 1, tags.DateTime: "2020:01:01 12:00:00"})
    Image.new("L", _SIZE_WH).save(jpeg, "JPEG", exif=exif, optimize=True)
    (directory / "images").mkdir()
    images = [{"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480} for i in range(1, count + 1)]
    for image in images:
        (directory / f"images/{image['file_name']}").write_bytes(jpeg.getvalue())
    image_ids = rng.permutation(np.repeat(np.arange(1, count + 1), 1 + rng.poisson(_BOXES_PER_IMAGE - 1, count)))
    bboxes = rng.uniform((0, 0, 10, 10), (440, 280, 200, 200), (len(image_ids), 4)).round(2)
    columns = image_ids.tolist(), rng.integers(1, _CLASS_COUNT + 1, len(image_ids)).tolist(), bboxes.tolist()
    annotations = [
        {"id": i, "image_id": image, "category_id": c, "bbox": b, "area": round(b[2] * b[3], 2), "iscrowd": 0}
        for i, (image, c, b) in enumerate(zip(*columns, strict=True), 1)
    ]
    categories = [{"id": i, "name": f"class {i}"} for i in range(1, _CLASS_COUNT + 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(document))


def measure_help() -> Row:
    commands = ("-m", "gramsld_ray", "--help"), ("-c", "import torch")
    seconds, torch_seconds = np.min([[_measure_seconds(*command) for command in commands] for _ in range(3)], axis=0)
    return (
        "`gramsld --help`",
        f"{seconds:.2f} s",
        f"`import torch`: {torch_seconds:.2f} s",
        f"{seconds / torch_seconds:.2f}",
    )


def measure_convert(count: int) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        directory, labels = Path(scratch), Path(scratch, "labels.json")
        write_dataset(directory, count)
        convert = "-m", "gramsld_ray", "convert", labels, "--images", directory / "images", "--to", "coco", "--out"
        load = "-c", "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])", labels
        attempts = [
            (_measure_seconds(*convert, directory / f"{number}.json"), _measure_seconds(*load)) for number in range(2)
        ]
    seconds, baseline_seconds = np.min(attempts, axis=0)
    title = f"`convert` of {count:,} images' labels"
    return (
        title,
        f"{seconds:.1f} s",
        f"pycocotools loading them: {baseline_seconds:.1f} s",
        f"{seconds / baseline_seconds:.1f}",
    )


def _measure_seconds(*arguments: object) -> float:
    return measure_python(*arguments, quiet=True).seconds


def measure_rows(images: int = 100_000) -> list[Row]:
    return [measure_help(), measure_convert(images)]


if __name__ == "__main__":
    print_rows(measure_rows(*map(int, sys.argv[1:])))
