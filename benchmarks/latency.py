"""Measure the latency from one decoded image to its boxes, in torch and in onnxruntime.

Usage: python benchmarks/latency.py RUN MODEL.onnx IMAGES

Both use all cores; torch uses a GPU or bfloat16 if there is one. The refiner's time depends on the object count,
so IMAGES must show the run's classes.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import joblib
import onnxruntime
import torch
from measuring import Row, print_rows

import gramsld_ray
from gramsld_ray.data.images import read_image
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.hardware import get_compute_dtype, get_device


def measure_rows(run: Path, onnx_file: Path, images: Path, limit: int = 20) -> list[Row]:
    directory, options = Location.parse(images), onnxruntime.SessionOptions()
    files = list_images(directory)
    decoded_images = [read_image(directory / file.name).rgb for file in files[:: max(len(files) // limit, 1)][:limit]]

    def measure_median_ms(detect: Callable) -> float:
        times = []
        for rgb in [decoded_images[0], *decoded_images]:
            start = time.perf_counter()
            detect(rgb)
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times[1:])

    options.intra_op_num_threads = joblib.cpu_count()
    torch.set_num_threads(joblib.cpu_count())
    torch_ms = measure_median_ms(gramsld_ray.load(run))
    session = onnxruntime.InferenceSession(onnx_file, options, providers=["CPUExecutionProvider"])
    onnx_ms = measure_median_ms(lambda rgb: session.run(None, {"image": rgb}))
    hardware = f"{get_device().type}, {str(get_compute_dtype()).removeprefix('torch.')}"
    cells = f"torch ({hardware}): {torch_ms:.0f} ms", f"onnxruntime (cpu, float32): {onnx_ms:.0f} ms"
    return [("One image, median", *cells, f"{torch_ms / onnx_ms:.2f} of the time")]


if __name__ == "__main__":
    print_rows(measure_rows(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])))
