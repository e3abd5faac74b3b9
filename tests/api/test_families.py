"""`label` with an end-to-end detector and with a plug-in detector."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import gramsld_ray
from gramsld_ray import GramsldError
from gramsld_ray.config.settings import load_settings
from gramsld_ray.data.images import read_image
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.training.optimisers import build_optimisers

PLUGIN_SOURCE = re.search(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/families.md").read_text(), re.DOTALL
)[1]


@pytest.fixture(scope="module")
def tiny_settings(tmp_path_factory):
    """Settings with a backbone of random weights. Fetching the frozen backbone would fail."""
    directory = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    safetensors.torch.save_model(
        timm.create_model("test_resnet", zero_init_last=False), directory / "model.safetensors"
    )
    (directory / "config.json").write_text('{"architecture": "test_resnet"}')
    return {"backbone": str(directory), "frozen_backbone": "not/there", "selection": "paper", "train_workers": 1}


@pytest.fixture(scope="module")
def shared_run(ray_started, tmp_path_factory):
    """The second test reuses the first test's pool embeddings and resized images."""
    return tmp_path_factory.mktemp("pixels")


@pytest.mark.usefixtures("in_process")
def test_label_runs_paper_preset(synthetic_dataset, shared_run, tiny_settings, tmp_path):
    settings = tiny_settings | {
        "input_size": 128,
        "steps": 60,
        "round_steps": 2,
        "batch_size": 4,
        "learning_rate": 3e-3,
    }
    settings |= {"delta_acc": 0.1, "rho": 0.1, "max_rounds": 1}
    result = gramsld_ray.label(
        synthetic_dataset.images, shared_run, synthetic_dataset.labels, preset="paper", settings=settings, quiet=True
    )
    assert 0 == result.rounds[0].pseudo_labelled_count < result.rounds[1].pseudo_labelled_count
    assert load_settings(config=shared_run / "settings.yaml") == load_settings("paper", overrides=settings)
    assert "How the two branches differ" in (shared_run / "report.html").read_text()
    assert len(list((shared_run / "model").glob("*.safetensors"))) == 1
    assert len(gramsld_ray.review(shared_run, 4).audit) == 2

    image = max(
        read_dataset(shared_run / "labels.json").images.values(),
        key=lambda image: image.boxes.score.sum() * (image.status != "human"),
    )
    # The pool pass decodes a JPEG at a reduced size.
    predictions = gramsld_ray.load(shared_run)(
        read_image(Location.parse(synthetic_dataset.images / image.name), 128**2).rgb
    )
    assert len(predictions) and predictions.scores[0] == pytest.approx(image.boxes.score.max(), abs=0.02)
    with pytest.raises(GramsldError, match="retinanet model cannot be exported to ONNX"):
        gramsld_ray.export(shared_run, "onnx", tmp_path / "model.onnx")


@pytest.fixture
def my_module(tmp_path, monkeypatch):
    (tmp_path / "my_module.py").write_text(PLUGIN_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("my_module", None)


def test_label_runs_documented_plugin_with_cooccurrence_preset(synthetic_dataset, shared_run, tiny_settings, my_module):
    settings = tiny_settings | {
        "detector": "my_module:MyDetector",
        "input_size": 128,
        "steps": 40,
        "learning_rate": 1e-2,
    }
    settings |= {"rho": 0.2, "rho_co": 0.1}
    previous_steps = set(shared_run.glob("steps/training-*"))
    # A new network trains for `steps`, so `round_steps` does not invalidate a step.
    for round_steps in (1, 2):
        options = {"preset": "cooccurrence", "settings": settings | {"round_steps": round_steps}, "quiet": True}
        result = gramsld_ray.label(synthetic_dataset.images, shared_run, synthetic_dataset.labels, **options)
    assert [(round_result.pseudo_labelled_count > 0, round_result.agreement) for round_result in result.rounds] == [
        (False, 1),
        (True, 1),
    ]
    assert len(set(shared_run.glob("steps/training-*")) - previous_steps) == 2
    assert json.loads((shared_run / "model/model.json").read_text())["branches"] == 1

    del sys.modules["my_module"]
    with pytest.raises(GramsldError, match="if you trust it, add `--detector my_module:MyDetector`"):
        gramsld_ray.load(shared_run)
    with pytest.raises(GramsldError, match="cannot be exported"):
        gramsld_ray.export(shared_run, "onnx", "model.onnx")
    assert "my_module" not in sys.modules
    assert len(gramsld_ray.load(shared_run, "my_module:MyDetector")(np.zeros((90, 50, 3), np.uint8), min_score=0))


def test_build_optimisers_scales_backbone_learning_rate_in_module_list(my_module):
    detector = DetectorConfig("my_module:MyDetector", 2, PretrainedWeights("test_resnet", None), 64).build()
    (optimiser,) = build_optimisers(torch.nn.ModuleList([detector]), 1.0)
    groups = {group["lr"]: group["params"] for group in optimiser.param_groups}
    assert groups.keys() == {0.2, 1.0} and set(groups[0.2]) == set(detector.backbone.parameters())


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("no_such_module:Net", "Cannot import the detector no_such_module:Net: ModuleNotFoundError"),
        ("my_module:Net", "my_module has no Net"),
        ("my_module:decode_boxes", "must be a subclass"),
        ("my_module:Backbone", "must be a subclass"),
        ("my_module:Detector", "lacks detect and losses"),
        ("__main__:Net", "move it from the script"),
    ],
)
def test_detector_config_rejects_invalid_import_path(my_module, path, message):
    with pytest.raises(GramsldError, match=message):
        DetectorConfig(path, 2, None, 64).build()
