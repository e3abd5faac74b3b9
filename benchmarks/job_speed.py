"""Time `select`, `label` and a second `label` after a review, against one DINOv2-S forward pass over the pool.

Usage: python benchmarks/job_speed.py SET [RUN]

SET has train/ and train.json (COCO). RUN must not exist yet; without it, nothing is kept.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from measuring import Row, Usage, measure_command, print_rows

_CORRECTED_IMAGE_COUNT = 30


def measure_baseline_seconds(image_count: int) -> float:
    """Time timm's unmodified network on `image_count` in-memory tensors of 336 × 252, on all cores or the GPU."""
    import timm
    import torch

    from gramsld_ray.detectors.hardware import get_compute_dtype, get_device

    network: Any = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, dynamic_img_size=True)
    network = network.eval().to(get_device(), get_compute_dtype())
    batch = torch.randn(8, 3, 252, 336).to(get_device(), get_compute_dtype())
    with torch.inference_mode():
        network.forward_features(batch)
        start = time.perf_counter()
        for offset in range(0, image_count, len(batch)):
            tokens = network.forward_features(batch[: image_count - offset])
        tokens.cpu()
    return time.perf_counter() - start


def annotate_and_label(dataset: Path, run: Path) -> Usage:
    """Annotate the images in `to_label.txt` from the ground truth, and measure `label`."""
    ground_truth = json.loads((dataset / "train.json").read_bytes())
    requested_names = set((run / "to_label.txt").read_text().splitlines())
    images = {image["id"]: image for image in ground_truth["images"] if image["file_name"] in requested_names}
    boxes = [box for box in ground_truth["annotations"] if box["image_id"] in images]
    export = run.with_name(f"{run.name}-export-{time.time_ns()}.json")
    export.write_text(json.dumps(ground_truth | {"images": list(images.values()), "annotations": boxes}))
    usage = measure_command("label", dataset / "train", "--run", run, "--labels", export)
    export.unlink()
    stages = json.loads((run / "summary.json").read_bytes())["seconds"]
    print("label:", ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in stages.items()), file=sys.stderr)
    return usage


def measure_first_run(dataset: Path, run: Path) -> tuple[float, Row]:
    if run.exists():
        sys.exit(f"{run} exists, and its finished steps would be reused.")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        baseline = process.submit(measure_baseline_seconds, len(list((dataset / "train").iterdir()))).result()
    select, label = measure_command("select", dataset / "train", "--run", run), annotate_and_label(dataset, run)
    seconds, title = select.seconds + label.seconds, f"`select` and `label` on `{dataset.name}`"
    result = f"{select.seconds:.0f} + {label.seconds:.0f} s, {max(select.all_gb, label.all_gb):.1f} GB"
    return seconds, (title, result, f"One DINOv2-S forward pass: {baseline:.0f} s", f"{seconds / baseline:.2f}")


def measure_second_run(dataset: Path, run: Path, first_seconds: float) -> Row:
    measure_command("review", run, "--budget", _CORRECTED_IMAGE_COUNT)
    seconds, title = (
        annotate_and_label(dataset, run).seconds,
        f"`label` again after {_CORRECTED_IMAGE_COUNT} corrected images",
    )
    return title, f"{seconds:.0f} s", f"The first run: {first_seconds:.0f} s", f"{seconds / first_seconds:.2f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        dataset, run = Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else Path(directory, "run")
        seconds, row = measure_first_run(dataset, run)
        print_rows([row, measure_second_run(dataset, run, seconds)])
