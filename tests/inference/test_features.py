import numpy as np
import pytest
import torch
from PIL import Image

from gramsld_ray.data.augmentation import Augmentation
from gramsld_ray.data.images import UnreadableImageError
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.inference import features
from gramsld_ray.inference.feature_store import FeatureStore

SIZES = [(200, 150), (128, 96), (200, 150), (40, 30), (900, 675), (150, 200), (64, 64), (131, 97)]


@pytest.fixture
def store(tmp_path):
    rng = np.random.default_rng(0)
    for index, (width, height) in enumerate(SIZES):
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(tmp_path / f"{index}.png")
    return FeatureStore(Location.parse(tmp_path), None, 80, Location.parse(tmp_path / "cache"))


def test_feature_reader_gives_the_same_pixels_batched_unbatched_and_cached(store, monkeypatch):
    augmentations = None, Augmentation(3, flip=True, rotate=True)
    samples = [Sample(f"{index}.png", "", entry) for entry in augmentations for index in range(len(SIZES))]
    monkeypatch.setattr(features, "_has_gpu", lambda: False)
    unbatched = features.FeatureReader(store)(samples)
    monkeypatch.setattr(features, "_has_gpu", lambda: True)
    read = features.FeatureReader(store)
    missing, *results = read([Sample("gone.png", ""), *samples], cached=samples[::2])
    assert isinstance(missing, UnreadableImageError) and len(store.cache.list_entries()) == len(SIZES)
    for single, batched, cached in zip(unbatched, results, read(samples), strict=True):
        assert single.size_wh == batched.size_wh == cached.size_wh and torch.equal(batched.maps, cached.maps)
        difference = (single.maps.int() - batched.maps.int()).abs()
        assert difference.max() <= 1 and difference.float().mean() < 0.1
