"""Pins each key to what is computed under it, so that neither can change without the other.

If the features change, raise `FEATURE_REVISION`. If a family's boxes change, stored models change with them: make the
value a field of `ModelConfig`, with the old value in `FORMAT_1_CONFIG`. Then add the fingerprint that the failure
prints to fingerprints.json, under the new key. Never change an entry under its old key.
"""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gramsld_ray.config.families import FAMILIES
from gramsld_ray.config.model_config import DEFAULT_CONFIG, EncoderConfig, Normalisation
from gramsld_ray.config.settings import Settings
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.source_digest import compute_source_digest
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.detectors.stored_keys import map_stored_keys
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.features import FeatureReader
from gramsld_ray.pipeline.context import RunContext
from gramsld_ray.runs.directory import RunDirectory

PINNED = json.loads((Path(__file__).parent / "fingerprints.json").read_text())
IMAGES = Path(__file__).parent / "format_1/test"
PIXEL_FAMILIES = [name for name, family in FAMILIES.items() if family.reads_pixels]


def assert_pinned(key, fingerprint, tolerance):
    assert key in PINNED, f"New key; add {json.dumps({key: np.round(fingerprint, 4).tolist()})}"
    assert fingerprint == pytest.approx(PINNED[key], abs=tolerance), f"The computation changed under the key {key}."


def project_randomly(values):
    """Four random projections, each of about the size of one value."""
    values = values.float().flatten().numpy()
    return (np.random.RandomState(0).standard_normal((4, len(values))) @ values / len(values) ** 0.5).tolist()


def fill_weights(network):
    """Values that depend only on each parameter's name and shape, and not on torch's generator."""
    stored_keys = map_stored_keys(network)
    for name, parameter in network.named_parameters():
        noise = torch.from_numpy(
            np.random.RandomState(zlib.crc32(stored_keys[name].encode())).standard_normal(parameter.shape)
        )
        if parameter.ndim > 1:
            parameter.data.copy_(noise / parameter[0].numel() ** 0.5)
        elif name.endswith("weight"):
            parameter.data.fill_(1)
        elif "predictor" in name:
            parameter.data.clamp_(min=-3)
        else:
            parameter.data.zero_()
    for name, buffer in network.named_buffers():
        if name.endswith(".gain"):
            buffer.fill_(1)
    return network.eval()


@pytest.mark.parametrize("reads_pixels", [False, True])
def test_feature_store_key_pins_the_features(weights, tmp_path, reads_pixels):
    store = FeatureStore(Location.parse(IMAGES), None if reads_pixels else weights[0], 98, Location.parse(tmp_path))
    image = Sample("test_0000.jpg", "")
    samples = [image, *(image.augment(number, 0, allow_flip=True) for number in range(6))]
    with portable():
        features = FeatureReader(store)(samples)
    fingerprint = [value for item in features for value in project_randomly(item.maps / (255 if reads_pixels else 1))]
    if not reads_pixels:
        fingerprint += project_randomly(features[0].embedding)
    assert_pinned(f"features-{store.key}", fingerprint, 0.05)


@pytest.mark.parametrize("family", PIXEL_FAMILIES)
def test_model_config_pins_the_boxes(family):
    """The default family and the refiner are pinned by test_format_1.py."""
    detector = fill_weights(DetectorConfig(family, 2, PretrainedWeights("test_resnet", None), 128).build())
    pixels = torch.from_numpy(np.array(Image.open(IMAGES / "test_0000.jpg"))[96:192, 96:224])
    with portable():
        (pair,) = detector.detect(pixels[None])
    fingerprint = [value for boxes in pair for value in (*boxes.xyxy[:3].ravel(), *boxes.score[:3], len(boxes) / 1000)]
    assert_pinned(f"{family}-{compute_digest(DEFAULT_CONFIG.end_to_end.model_dump())}", fingerprint, 2e-3)


def test_feature_store_key_covers_blocks_and_normalisation():
    backbone = PretrainedWeights("test_vit", Location.parse("weights.safetensors"))
    store = FeatureStore(Location.parse("images"), backbone, 98, Location.parse("cache"))
    other_blocks = replace(store, encoder=EncoderConfig(block_depths=(0.5, 0.5, 1)))
    other_mean = replace(store, backbone=replace(backbone, normalisation=Normalisation(mean=(0, 0, 0), std=(1, 1, 1))))
    assert len({store.key, other_blocks.key, other_mean.key}) == 3


def test_pool_step_depends_on_the_config_and_the_source(tmp_path, monkeypatch):
    context = RunContext(RunDirectory(Location.parse(tmp_path)), Location.parse(IMAGES), [], Settings(), 98, None)
    dense = DEFAULT_CONFIG.dense.model_copy(update={"logit_scale": 20})
    other_context = replace(context, config=DEFAULT_CONFIG.model_copy(update={"dense": dense}))
    steps = [
        context.get_inference_step("verdicts", []),
        context.get_inference_step("verdicts", []),
        other_context.get_inference_step("verdicts", []),
    ]
    monkeypatch.setattr("gramsld_ray.pipeline.context.compute_source_digest", lambda: "other code")
    steps.append(context.get_inference_step("verdicts", []))
    assert [step == steps[0] for step in steps] == [True, True, False, False]


def test_compute_source_digest_follows_content_and_not_location(tmp_path):
    for name, scale in (("first", 20), ("moved", 20), ("edited", 30)):
        (tmp_path / name / "detectors").mkdir(parents=True)
        (tmp_path / name / "detectors/head.py").write_text(f"SCALE = {scale}")
    first, moved, edited = (compute_source_digest(tmp_path / name) for name in ("first", "moved", "edited"))
    assert first == moved != edited
