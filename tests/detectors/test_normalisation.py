import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.backbone import Backbone
from gramsld_ray.detectors.crops import prepare_padded_image
from gramsld_ray.detectors.encoder import Encoder, normalised
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.detectors.pretrained import fetch_pretrained
from gramsld_ray.detectors.refiner import Refiner
from gramsld_ray.errors import GramsldError

RGB = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), dtype=np.uint8)
STATISTICS = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 1.0]}


def fetch_directory(directory, architecture, **config):
    safetensors.torch.save_file(timm.create_model(architecture).state_dict(), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"architecture": architecture, **config}))
    return fetch_pretrained(str(directory), Location.parse(directory / "store"))


def record_inputs(module):
    inputs = []
    module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    return inputs


def run_encoder(weights):
    encoder = Encoder(weights, 64)
    inputs = record_inputs(encoder.network.patch_embed)
    encoder(RGB)
    return inputs[0]


def run_backbone(weights):
    """As a plug-in detector calls it."""
    backbone = Backbone(weights)
    inputs = record_inputs(backbone.network)
    backbone(normalised(RGB))
    return inputs[0]


def run_refiner(weights):
    refiner = Refiner(weights, 2, pretrained=True).eval()
    inputs = record_inputs(refiner.stages)
    refiner(prepare_padded_image(RGB[0])[..., 1:-1, 1:-1], torch.zeros(1))
    return inputs[0]


@pytest.mark.parametrize(
    ("architecture", "run_network"),
    [("test_vit", run_encoder), ("test_resnet", run_backbone), ("test_resnet", run_refiner)],
)
@pytest.mark.parametrize(
    ("config", "mean", "std"),
    [({}, 0.5, 0.5), ({"pretrained_cfg": STATISTICS}, *STATISTICS.values()), (STATISTICS, *STATISTICS.values())],
    ids=["timm's registry", "pretrained_cfg", "top level"],
)
def test_network_input_has_the_pretrained_normalisation(tmp_path, architecture, run_network, config, mean, std):
    with portable():
        actual = run_network(fetch_directory(tmp_path, architecture, **config))
    np.testing.assert_allclose(actual.permute(0, 2, 3, 1), (RGB / 255 - mean) / std, atol=1e-5)


@pytest.mark.parametrize("values", [{"mean": [0.5], "std": [0.5]}, {"mean": [0, 0, 0]}, STATISTICS | {"std": [0] * 3}])
def test_fetch_pretrained_rejects_invalid_statistics(tmp_path, values):
    with pytest.raises(GramsldError, match=r"config\.json needs"):
        fetch_directory(tmp_path, "test_resnet", pretrained_cfg=values)
