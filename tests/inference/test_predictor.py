import numpy as np
import pytest

from gramsld_ray.data.images import read_image
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.predictor import Predictor
from gramsld_ray.inference.tasks.detection import Predict

SAMPLES = [Sample("test_0000.jpg", ""), Sample("test_0001.jpg", "")]


@pytest.fixture
def task(format_1):
    root = Location.parse(format_1)
    model = Model.load(root / "run/model")
    config = model.detector_config
    store = FeatureStore(root / "test", config.backbone, config.input_size, root / "cache", config.config.encoder)
    return Predict(store, model, 0.05)


def test_predictor_gives_the_same_boxes_for_arrays_and_cached_features(task):
    task(SAMPLES, cached=SAMPLES)
    assert len(task.store.cache.list_entries()) == 2
    first, second = (read_image(task.store.images / sample.name).rgb for sample in SAMPLES)
    tile = first[20:200, 40:160]
    results = Predictor(task.model)([first, tile, second, tile.copy()], 0.05)
    assert all(len(boxes) and boxes.frame == "pixels" for boxes in results)
    assert [boxes.to_lists() for boxes in results[::2]] == [row["boxes"] for row in task(SAMPLES, ())]
    assert np.array_equal(results[1].xyxy, results[3].xyxy) and (results[1].xyxy <= [120, 180] * 2).all()


def test_predict_task_reports_only_the_unreadable_images(task):
    _, expected = task(SAMPLES, cached=SAMPLES)
    (task.store.images / SAMPLES[0].name).write(b"corrupted after caching")
    missing, corrupted, readable = task([Sample("missing.jpg", ""), *SAMPLES], ())
    assert (list(missing), list(corrupted), readable) == (["error"], ["error"], expected)
