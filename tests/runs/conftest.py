import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gramsld_ray.api.inputs import open_run
from gramsld_ray.config.settings import Settings
from gramsld_ray.progress.reporter import Reporter


@dataclass
class Workspace:
    """A pool and a run, for everything that `label` does before it starts Ray."""

    images: Path
    run: Path | str

    def write_image(self, name, seed):
        """BMP, so that all images have the same byte count."""
        (self.images / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(60, 80, 3), dtype=np.uint8)).save(
            self.images / name
        )

    def write_export(self, file_name, boxes_by_image):
        """A COCO file. Each box is (class name, x), and 10 pixels wide."""
        classes = list(dict.fromkeys(name for boxes in boxes_by_image.values() for name, _ in boxes))
        boxes = [(index, *box) for index, boxes in enumerate(boxes_by_image.values()) for box in boxes]
        document = {
            "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
            "images": [{"id": index, "file_name": name} for index, name in enumerate(boxes_by_image)],
            "annotations": [
                {"id": index, "image_id": image_id, "category_id": classes.index(name), "bbox": [x, 5, 10, 10]}
                for index, (image_id, name, x) in enumerate(boxes)
            ],
        }
        (file := self.images.parent / file_name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(document))
        return file

    def import_labels(self, *sources, **settings):
        with open_run(self.images, self.run, sources, Settings(**settings), Reporter(), lambda *_: None) as opened:
            return opened.labels

    def import_boxes(self, *sources, **settings):
        """All of the run's labels after the import, in the form that `write_export` takes."""
        labels = self.import_labels(*sources, **settings)
        return {
            name: [
                (labels.classes[class_id], box[0])
                for class_id, box in zip(image.boxes.class_id, image.boxes.xyxy.tolist(), strict=True)
            ]
            for name, image in labels.images.items()
        }

    def read_run_files(self):
        return {path: path.read_bytes() for path in self.run.rglob("*") if path.is_file() and path.name != "lock"}


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path / "images", tmp_path / "run")
    for seed, name in enumerate("abcd"):
        workspace.write_image(f"{name}.bmp", seed)
    return workspace


@pytest.fixture
def format_1_workspace(format_1):
    """A finished run of format 1: 14 human and 10 automatic images, and one audit."""
    return Workspace(format_1 / "train", format_1 / "run")
