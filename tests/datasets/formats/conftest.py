import json
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from PIL import Image

from gramsld_ray.data.images import read_image
from gramsld_ray.data.listing import list_images
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_labels


class Result(NamedTuple):
    boxes: dict
    """By image: (class, x1, y1, x2, y2), with the class "ignore" for an ignore region."""
    classes: list
    warnings: str


@pytest.fixture
def read_export(tmp_path):
    """Write `files` under export/ and 100×60 images under images/, then read `source` as labels."""

    def read_export(files, source="", image_names=("a.jpg", "b.jpg", "c.jpg"), frames_per_second=1, **options):
        for name in image_names:
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (100, 60)).save(tmp_path / "images" / name)
        for name, content in files.items():
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            Location.parse(tmp_path / "export" / name).write(content.encode() if isinstance(content, str) else content)
        directory = Location.parse(tmp_path / "images")
        pool = list_images(directory, None, frames_per_second)
        labels = read_labels([tmp_path / "export" / source], directory, pool, **options)
        boxes = {
            name: [
                ("ignore" if ignore else labels.classes[class_id], *xyxy)
                for xyxy, class_id, ignore in zip(
                    image.boxes.xyxy.round(2).tolist(), image.boxes.class_id, image.boxes.ignore, strict=True
                )
            ]
            for name, image in labels.images.items()
        }
        return Result(boxes, labels.classes, " ".join(labels.warnings))

    return read_export


@pytest.fixture
def write_bar_video(tmp_path):
    """Write a video under images/, whose frame with decode index i has a white bar from x = 2i to 2i + 8.

    `timestamps` are in units of 1 / `rate` seconds.
    """

    def write_bar_video(name, timestamps, rate=30, size_wh=(200, 40)):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        codec, parameters = cv2.VideoWriter_fourcc(*"MJPG"), [cv2.VIDEOWRITER_PROP_RAW_VIDEO, 1]
        writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, rate, size_wh, parameters)
        for index, timestamp in enumerate(timestamps):
            frame = np.zeros((*size_wh[::-1], 3), np.uint8)
            frame[:, 2 * index : 2 * index + 8] = 255
            writer.set(cv2.VIDEOWRITER_PROP_PTS, timestamp)
            writer.set(cv2.VIDEOWRITER_PROP_KEY_FLAG, 1)
            writer.write(cv2.imencode(".jpg", frame)[1].reshape(1, -1))
        writer.release()

    return write_bar_video


@pytest.fixture
def find_bar(tmp_path):
    """The left edge of the bar in a frame of such a video."""
    return lambda name: int(np.argmax(read_image(Location.parse(tmp_path / "images" / name)).rgb[20, :, 0] > 127))
