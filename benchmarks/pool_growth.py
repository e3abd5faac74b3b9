"""Measure how the time and driver memory of `select` and `label` scale with the pool size.

Usage: python benchmarks/pool_growth.py [SMALL LARGE]

The images are small colour-jittered copies of synthetic scenes. `select` requests 5%, which are annotated from the
ground truth. `label` uses a tiny backbone with random weights, a short training and no refiner, and otherwise defaults.
"""

import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from measuring import Row, measure_command, print_rows

from gramsld_ray.data.augmentation import jitter_colour, resize_image
from gramsld_ray.data.labelled_images import LabelledImage, Labels
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.formats.coco_writer import write_coco
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.datasets.synthetic import generate_dataset

_SCENE_COUNT, _SIZE_WH, _ARCHITECTURE = 100, (160, 120), "test_vit"
_SETTINGS = {"input_size": 128, "refine": False, "steps": 200, "round_steps": 75}


def write_tiny_backbone(directory: Path) -> None:
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    directory.mkdir()
    safetensors.torch.save_file(timm.create_model(_ARCHITECTURE).state_dict(), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"architecture": _ARCHITECTURE}))


def write_jittered_copies(scenes: Path, directory: Path, count: int) -> Labels:
    """Write `count` colour-jittered copies of `scenes` to `directory`, and return their ground truth."""
    ground_truth, rng, images = read_dataset(scenes / "train.json"), np.random.default_rng(0), {}
    originals = [
        (
            resize_image(np.asarray(cv2.imread(str(scenes / "train" / name)), np.uint8), _SIZE_WH),
            image.boxes.scale(np.divide(_SIZE_WH, image.size_wh)),
        )
        for name, image in ground_truth.images.items()
    ]
    directory.mkdir(parents=True)
    for index in range(count):
        name, (pixels, boxes) = f"{index:07}.jpg", originals[index % len(originals)]
        cv2.imwrite(str(directory / name), jitter_colour(pixels, rng))
        images[name] = LabelledImage(name, _SIZE_WH, boxes)
    return Labels(ground_truth.classes, images)


def measure_job(scratch: Path, count: int) -> tuple[float, float]:
    """Run `select` and `label` on `count` images. Return the seconds and the driver's peak RSS in GB."""
    images, run, labels = (scratch / str(count) / name for name in ("images", "run", "labels.json"))
    ground_truth = write_jittered_copies(scratch / "scenes", images, count)
    options = [f"--set={name}={value}" for name, value in (_SETTINGS | {"backbone": scratch / "backbone"}).items()]
    select = measure_command("select", images, "--run", run, *options)
    requested_names = (run / "to_label.txt").read_text().splitlines()
    write_coco(Location.parse(labels), ground_truth.classes, (ground_truth.images[name] for name in requested_names))
    label = measure_command("label", images, "--run", run, "--labels", labels, *options)

    summary = json.loads((run / "summary.json").read_bytes())
    if sum(summary["boxes"].values()) < count / 10 or not summary["rounds"][-1]["admitted"]:
        raise RuntimeError("The detector produced too few boxes or pseudo-labels for a representative measurement.")
    print(f"{count} images: select {select}, label {label}", file=sys.stderr)
    return select.seconds + label.seconds, max(select.driver_gb, label.driver_gb)


def measure_rows(small: int = 5_000, large: int = 50_000) -> list[Row]:
    with tempfile.TemporaryDirectory() as directory:
        generate_dataset(Path(directory, "scenes"), _SCENE_COUNT, 0, seed=0)
        write_tiny_backbone(Path(directory, "backbone"))
        (small_s, small_gb), (large_s, large_gb) = (measure_job(Path(directory), count) for count in (small, large))
    title = f"`select` and `label` on {large:,} files"
    return [
        (title, f"{large_s:.0f} s", f"{small:,}: {small_s:.0f} s", f"{large_s / small_s:.1f}"),
        ("Driver memory", f"{large_gb:.2f} GB", f"{small:,}: {small_gb:.2f} GB", f"{large_gb / small_gb:.2f}"),
    ]


if __name__ == "__main__":
    print_rows(measure_rows(*map(int, sys.argv[1:])))
