"""Measure the distance between an exported model's boxes and torch's, as the largest edge offset in pixels.

Usage: python benchmarks/onnx_agreement.py RUN MODEL.onnx IMAGES
"""

import sys

import numpy as np
import onnxruntime

import gramsld_ray
from gramsld_ray.data.images import read_image
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.hardware import get_compute_dtype, portable


def main(run: str, onnx_file: str, images: str, limit: int = 50) -> None:
    session, directory = onnxruntime.InferenceSession(onnx_file), Location.parse(images)
    default_detector = gramsld_ray.load(run)
    with portable():
        float32_detector = gramsld_ray.load(run)
    titles = ("onnxruntime", f"torch's default here ({get_compute_dtype()})")
    distances: dict[str, list[float]] = {title: [] for title in titles}
    mismatch_counts = dict.fromkeys(titles, 0)
    files = list_images(directory)
    files = files[:: max(len(files) // limit, 1)][:limit]
    for file in files:
        rgb = read_image(directory / file.name).rgb
        with portable():
            expected = float32_detector(rgb)
        default = default_detector(rgb)
        outputs = session.run(["boxes", "class_ids"], {"image": rgb}), (default.boxes, default.class_ids)
        for title, (boxes, class_ids) in zip(titles, outputs, strict=True):
            if sorted(class_ids) != sorted(expected.class_ids):
                mismatch_counts[title] += 1
                continue
            for box, class_id in zip(expected.boxes, expected.class_ids, strict=True):
                distances[title].append(np.abs(boxes[class_ids == class_id] - box).max(axis=1).min())
    for title, pixels in distances.items():
        print(
            f"{title} against torch in float32: different classes in {mismatch_counts[title]} of {len(files)} images; "
            f"{len(pixels)} boxes off by {np.median(pixels):.3f} px (median), {max(pixels):.3f} px (maximum), "
            f"{sum(distance > 1 for distance in pixels)} by over a pixel"
        )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3])
