import pytest
from torch import nn

from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.detectors.stored_keys import map_stored_keys


@pytest.mark.parametrize(
    ("family", "format_1_modules"),
    [
        ("retinanet", "pyramid.narrow pyramid.smooth branches.1.view branches.1.tower"),
        ("faster-rcnn", "proposer.view proposer.predictor branches.1.view"),
        ("deformable-rfcn", "branches.1.view branches.1.banks plain offsets"),
        ("ssd", "narrow branches.1.views branches.1.predictors"),
        ("yolov2", "narrow passthrough branches.1.view"),
    ],
)
def test_map_stored_keys_gives_the_format_1_keys(family, format_1_modules):
    """test_format_1.py covers the default family and the refiner."""
    keys = map_stored_keys(DetectorConfig(family, 1, PretrainedWeights("test_resnet", None), 64).build())
    assert len(set(keys.values())) == len(keys)
    for module in format_1_modules.split():
        assert any(f".{module}." in f".{key}" for key in keys.values()), module


def test_map_stored_keys_keeps_a_plugins_keys():
    class Pyramid(nn.Module):
        def __init__(self):
            super().__init__()
            self.lateral = nn.Linear(1, 1, bias=False)

    assert map_stored_keys(Pyramid()) == {"lateral.weight": "lateral.weight"}
