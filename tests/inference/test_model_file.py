import json
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import gramsld_ray
from gramsld_ray.config.model_config import FORMAT_1_CONFIG, IMAGENET
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.errors import GramsldError
from gramsld_ray.inference.model import Model


@pytest.fixture
def saved(format_1):
    """The format 1 model, saved again in the current format."""
    Model.read(Location.parse(format_1 / "run/model")).save(Location.parse(format_1 / "saved"))
    return format_1 / "saved"


def predict_rows(model_directory):
    with portable():
        image = np.array(Image.open(model_directory.parent / "test/test_0001.jpg"))
        predictions = gramsld_ray.load(model_directory)(image, 0)
    return np.column_stack([predictions.boxes, predictions.scores]).tolist()


def edit_model_file(model_directory, path, value):
    """A `value` of None deletes the field."""
    content = json.loads((model_directory / "model.json").read_text())
    *parents, name = path.split(".")
    section = content
    for parent in parents:
        section = section[parent]
    if value is None:
        del section[name]
    else:
        section[name] = value
    (model_directory / "model.json").write_text(json.dumps(content))


def test_read_migrates_format_1_and_save_keeps_its_values(format_1, saved):
    assert json.loads((saved / "model.json").read_text())["format"] == 2
    old, new = (Model.read(Location.parse(directory)) for directory in (format_1 / "run/model", saved))
    assert old.detector_config.config == new.detector_config.config == FORMAT_1_CONFIG
    assert old.thresholds.to_json() == new.thresholds.to_json()
    # timm gives the refiner's architecture a mean of 0.5, but format 1 trained it with ImageNet's.
    assert old.refiner.normalisation == new.refiner.normalisation == IMAGENET


def test_load_computes_with_the_stored_values(saved):
    baseline, original = predict_rows(saved), (saved / "model.json").read_text()
    edits = {
        "config.encoder.block_depths": [0.5, 1, 1],
        "config.candidates.class_count": 1,
        "config.dense.logit_scale": 20,
        "config.dense.nms_iou": 0.2,
        "config.refiner.crop_context": 1.6,
        "config.refiner.class_weight": 0.1,
        "rules.same_object_iou": 0.95,
        "parts.backbone.normalisation.mean": [0.5, 0.5, 0.5],
        "parts.refiner.normalisation.std": [0.5, 0.5, 0.5],
    }
    for path, value in edits.items():
        (saved / "model.json").write_text(original)
        edit_model_file(saved, path, value)
        assert predict_rows(saved) != baseline, path
    (saved / "model.json").write_text(original)
    assert predict_rows(saved) == baseline


def test_read_names_the_missing_or_invalid_field(saved):
    original = (saved / "model.json").read_text()
    for path, value in [
        ("config.dense.logit_scale", None),
        ("parts.backbone.normalisation", None),
        ("config.dense.unknown", 1),
        ("rules.rho", 50),
        ("rules.prior", [[1]]),
        ("parts.detector.file", "../weights.safetensors"),
    ]:
        (saved / "model.json").write_text(original)
        edit_model_file(saved, path, value)
        with pytest.raises(GramsldError, match=f"model.json is damaged.*{path}"):
            Model.read(Location.parse(saved))


def test_read_refuses_a_run_from_before_the_encoder_changed(format_1):
    summary = json.loads((format_1 / "run/summary.json").read_text())
    for entry in summary["rounds"]:
        del entry["scored"]
    (format_1 / "run/summary.json").write_text(json.dumps(summary))
    with pytest.raises(GramsldError, match="other encoder blocks"):
        gramsld_ray.load(format_1 / "run")


def test_load_passes_torch_no_read_only_array(format_1):
    image = np.asarray(Image.open(format_1 / "test/test_0000.jpg"))
    assert not image.flags.writeable
    detector = gramsld_ray.load(format_1 / "run")
    # torch gives this warning only once in a process, unless told otherwise.
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert len(detector(image))
    finally:
        torch.set_warn_always(False)
    assert not [warning for warning in caught if "not writable" in str(warning.message)]
