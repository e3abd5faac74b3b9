import numpy as np
import pytest
import timm
import torch

from gramsld_ray.config.settings import Settings
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.images import read_image
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.datasets.labels import read_dataset
from gramsld_ray.detectors.base import BoxTensors
from gramsld_ray.detectors.crops import prepare_padded_image
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.detectors.refiner import Refiner
from gramsld_ray.inference.feature_store import FeatureStore
from gramsld_ray.inference.model import save_weights
from gramsld_ray.training.dataset import TrainingSet
from gramsld_ray.training.tasks.refiner import RefinerTrainingTask


@pytest.fixture(scope="module")
def refiner(synthetic_dataset, weights):
    """A briefly trained refiner, with one extra class that has no examples."""
    labels = read_dataset(synthetic_dataset.labels)
    training_set = TrainingSet.from_labels(labels, [Sample(name, "") for name in labels.images], Settings(views=0))
    human = {sample.name: boxes for sample, boxes in training_set.images.items()}
    store = FeatureStore(
        Location.parse(synthetic_dataset.images), None, 150, Location.parse(synthetic_dataset.root / "unused")
    )
    torch.manual_seed(0)
    rng, task = (
        np.random.default_rng(0),
        RefinerTrainingTask(store, weights[1], len(labels.classes) + 1, False, human, {}, True),
    )
    refiner = task.build_network()
    optimiser = torch.optim.AdamW(refiner.parameters(), 1e-3)
    for _ in range(80):
        optimiser.zero_grad()
        task.compute_loss(refiner, task.sample_batch(rng, 12), rng).backward()
        optimiser.step()
    return refiner.eval()


@pytest.fixture(scope="module")
def refine(refiner):
    return lambda image, boxes: refiner.refine([image], [BoxTensors.from_detections(boxes)], flip_pass=True)[
        0
    ].to_detections()


@pytest.fixture(scope="module")
def test_images(synthetic_dataset):
    images = read_dataset(synthetic_dataset.root / "test.json").images.values()
    return [
        (
            prepare_padded_image(read_image(Location.parse(synthetic_dataset.root / "test" / i.name)).rgb),
            i.boxes.to_normalised(i.size_wh),
        )
        for i in list(images)[:8]
    ]


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet"])
def test_refiner_loads_any_backbone_and_trains_every_unfrozen_parameter(name, tmp_path):
    network, backbone = timm.create_model(name), PretrainedWeights(name, Location.parse(tmp_path / "weights"))
    save_weights(network, backbone.file)
    refiner = Refiner(backbone, 2, pretrained=True)
    assert torch.equal(next(refiner.stages.parameters()), next(network.parameters()))
    sum(output.sum() for output in refiner(torch.randn(2, 3, 80, 80), torch.zeros(2))).backward()
    assert all(parameter.grad is not None for parameter in refiner.parameters() if parameter.requires_grad)


def test_refine_raises_the_iou(refine, test_images):
    before, after = [], []
    for image, ground_truth in test_images:
        shifted = ground_truth.scale((1, 1), (0.012, -0.02))
        before += shifted.compute_iou(ground_truth).diagonal().tolist()
        after += ground_truth.compute_iou(refine(image, shifted)).max(axis=1, initial=0).tolist()
    assert np.mean(after) > np.mean(before) + 0.05


def test_refine_is_independent_of_the_batch(refiner, refine, test_images):
    images, targets = zip(*test_images[:3], strict=True)
    with portable():
        together = refiner.refine(list(images), list(map(BoxTensors.from_detections, targets)), flip_pass=True)
        for refined, expected in zip(together, map(refine, images, targets), strict=True):
            assert refined.to_detections().xyxy == pytest.approx(expected.xyxy, abs=1e-4)
            assert refined.to_detections().score == pytest.approx(expected.score, abs=1e-4)


def test_refine_resolves_tied_classes_and_never_predicts_an_untrained_one(synthetic_dataset, refine, test_images):
    count, is_correct = len(read_dataset(synthetic_dataset.labels).classes), []
    for image, ground_truth in test_images:
        tied_classes = [ground_truth.class_id, (ground_truth.class_id + 1) % count]
        refined = refine(image, Detections.concat([Detections.of(ground_truth.xyxy, ids, 0.4) for ids in tied_classes]))
        assert count not in refined.class_id
        best = ((ground_truth.compute_iou(refined) > 0.5) * refined.score).argmax(axis=1)
        is_correct += (refined.class_id[best] == ground_truth.class_id).tolist()
    assert np.mean(is_correct) > 0.8
