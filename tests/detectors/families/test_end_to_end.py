import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch.nn.utils import parameters_to_vector
from torchvision import ops

from gramsld_ray.config.families import FAMILIES
from gramsld_ray.data.detections import Detections
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors import hardware
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.families.deformable_rfcn import DeformableConvolution, pool_position_sensitive
from gramsld_ray.detectors.gram import compute_gram_loss
from gramsld_ray.detectors.layers.matching import pad_targets
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.errors import GramsldError
from gramsld_ray.inference.model import load_weights, save_weights

PIXEL_FAMILIES = [name for name, family in FAMILIES.items() if family.reads_pixels]
NO_BOXES = Detections.of()
BOX = Detections.of([0.2, 0.1, 0.7, 0.8], 1)
ALL_IGNORED = Detections.of([-9, -9, 9, 9], ignore=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def store_weights(architecture, state, directory):
    safetensors.torch.save_file(state, directory / "model.safetensors")
    return PretrainedWeights(architecture, Location.parse(directory / "model.safetensors"))


def make_unread_weights(architecture):
    return PretrainedWeights(architecture, Location.parse("never-read.safetensors"))


@pytest.fixture(scope="module")
def tiny_weights(tmp_path_factory):
    torch.manual_seed(0)
    state = timm.create_model("test_resnet", zero_init_last=False).state_dict()
    return store_weights("test_resnet", state, tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def build(request, tiny_weights):
    """A started detector of three classes, and two images' inputs for it."""

    def build_detector(family, branches=2):
        pixels = FAMILIES[family].reads_pixels
        backbone = tiny_weights if pixels else request.getfixturevalue("weights")[0]
        detector = DetectorConfig(family, 3, backbone, 78, branches).build()
        detector.start([BOX, NO_BOXES])
        inputs = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8) if pixels else torch.randn(2, 5, 7, 1152)
        return detector.to(hardware.get_device()), inputs.to(hardware.get_device())

    return build_detector


def draw_images():
    """Red boxes are class 0 and green ones class 1. The last image is empty."""
    boxes = [
        Detections.of([[6, 8, 30, 52], [52, 20, 90, 48]], [0, 1]),
        Detections.of([[56, 12, 84, 58]], [0]),
        Detections.of([[10, 26, 46, 58]], [1]),
        NO_BOXES,
    ]
    images = np.random.default_rng(0).integers(90, 140, (len(boxes), 64, 96, 3), dtype=np.uint8)
    for image, image_boxes in zip(images, boxes, strict=True):
        for (left, top, right, bottom), class_id in zip(
            image_boxes.xyxy.astype(int), image_boxes.class_id, strict=True
        ):
            image[top:bottom, left:right] = 255 * np.eye(3)[class_id]
    return torch.from_numpy(images).to(hardware.get_device()), [
        image_boxes.scale((1 / 96, 1 / 64)) for image_boxes in boxes
    ]


def get_trainable_parameters(detector):
    return [parameter for parameter in detector.parameters() if parameter.requires_grad]


def has_every_gradient(detector):
    """Data-parallel workers deadlock on a gradient that one of them lacks."""
    return all(p.grad is not None and p.grad.isfinite().all() for p in get_trainable_parameters(detector))


@pytest.mark.parametrize("family", PIXEL_FAMILIES)
def test_family_overfits_four_images(tiny_weights, family):
    images, boxes = draw_images()
    detector = DetectorConfig(family, 3, tiny_weights, 78, branches=1).build()
    detector.start(boxes)
    optimiser = torch.optim.AdamW(get_trainable_parameters(detector.to(hardware.get_device())), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=50, pct_start=0.1, final_div_factor=1)
    for _ in range(50):
        optimiser.zero_grad()
        sum(detector.losses(images, [(image_boxes, image_boxes) for image_boxes in boxes])[0].values()).backward()
        torch.nn.utils.clip_grad_norm_(detector.parameters(), 5.0)
        optimiser.step()
        scheduler.step()
    for (predictions, _), expected in zip(detector.eval().detect(images), boxes, strict=True):
        # The objects rank first, and the empty image has no confident box.
        confident = predictions[predictions.score > 0.5][: len(expected) or None]
        assert sorted(confident.class_id) == sorted(expected.class_id)
        assert (
            (confident.compute_iou(expected) > 0.6) & (confident.class_id[:, None] == expected.class_id)
        ).sum() == len(expected)
        assert (predictions.score[predictions.class_id == 2] < 0.2).all()


@pytest.mark.parametrize("branches", [2, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_implements_the_detector_interface(build, family, branches):
    detector, inputs = build(family, branches)
    losses, features = detector.losses(inputs, [(NO_BOXES, NO_BOXES)] * 2)
    sum(losses.values()).backward()
    assert has_every_gradient(detector)
    assert sum(losses.values()) > 0
    assert compute_gram_loss(*features, normalise=True).isfinite()
    assert torch.equal(*features) == (branches == 1)

    losses, _ = detector.losses(inputs, [(ALL_IGNORED, ALL_IGNORED)] * 2)
    assert sum(losses.values()) == 0

    losses, _ = detector.losses(inputs, [(NO_BOXES, BOX), (NO_BOXES, NO_BOXES)])
    assert losses["box1"] == 0
    assert losses["box2"] > 0 if branches == 2 else "box2" not in losses

    # An untrained network has only low scores; noise in its weights gives varied boxes.
    for name, parameter in detector.named_parameters():
        if not name.startswith("backbone."):
            parameter.data += 0.2 * torch.randn_like(parameter)
    detector.losses(inputs, [(BOX, BOX)] * 2)
    pairs = detector.eval().detect(inputs)
    assert len(pairs) == 2
    for first, second in pairs:
        assert np.array_equal(first.xyxy, second.xyxy) == (branches == 1)
        predictions = Detections.concat([first, second])
        assert len(predictions) > 0
        assert 0 <= predictions.xyxy.min() < predictions.xyxy.max() <= 1
        assert (predictions.area > 0).all() and (predictions.score > 0).all() and (predictions.score <= 1).all()
        assert set(predictions.class_id) <= {0, 1, 2}


@pytest.mark.parametrize("family", PIXEL_FAMILIES)
@torch.no_grad()
def test_load_weights_restores_the_network(build, tmp_path, family):
    detector, inputs = build(family)
    save_weights(detector, file := Location.parse(tmp_path / "weights.safetensors"))
    loaded = load_weights(DetectorConfig(family, 3, make_unread_weights("test_resnet"), 78).build(), file).to(
        hardware.get_device()
    )
    losses = []
    for network in (detector, loaded):
        torch.manual_seed(0)
        losses.append(network.losses(inputs, [(BOX, BOX)] * 2)[0])
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("family", PIXEL_FAMILIES)
def test_losses_are_nan_after_divergence(build, family):
    detector, inputs = build(family)
    get_trainable_parameters(detector)[0].data.fill_(torch.nan)
    loss = sum(detector.losses(inputs, [(BOX, BOX)] * 2)[0].values())
    loss.backward()
    assert loss.isnan()


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("retinanet", "resnet50"),
        ("faster-rcnn", "vgg16"),
        ("deformable-rfcn", "resnet101"),
        ("ssd", "resnet101"),
        ("yolov2", "darknet21"),
    ],
)
def test_family_trains_with_the_papers_backbone(family, architecture):
    detector = DetectorConfig(family, 2, make_unread_weights(architecture), 32).build().to(hardware.get_device())
    inputs = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8, device=hardware.get_device())
    losses, features = detector.losses(inputs, [(BOX, BOX)])
    (sum(losses.values()) + compute_gram_loss(*features, normalise=True)).backward()
    assert has_every_gradient(detector)
    before = parameters_to_vector(detector.branches.parameters())
    torch.optim.SGD(get_trainable_parameters(detector), 0.01).step()
    assert not torch.equal(before, parameters_to_vector(detector.branches.parameters()))


@pytest.mark.parametrize("architecture", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_start_loads_half_precision_weights_without_a_classifier(tmp_path, architecture):
    network = timm.create_model(architecture, num_classes=0).half().float().eval()
    state = {name: tensor.half() for name, tensor in network.state_dict().items()}
    detector = DetectorConfig("deformable-rfcn", 1, store_weights(architecture, state, tmp_path), 64).build()
    detector.start([])
    images = torch.randn(2, 3, 64, 96)
    expected = network.forward_intermediates(images, intermediates_only=True)[-3:]
    torch.testing.assert_close(detector.train().backbone(images), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("architecture", "cause"), [("test_vit", "convolutional"), ("resnet1", "no network named")])
def test_build_rejects_an_unsuitable_backbone(architecture, cause):
    with pytest.raises(GramsldError, match=cause):
        DetectorConfig("ssd", 1, make_unread_weights(architecture), 64).build()


def test_start_rejects_the_weights_of_another_architecture(tiny_weights):
    with pytest.raises(GramsldError, match=r"model\.safetensors do not fit a test_efficientnet"):
        DetectorConfig("ssd", 1, PretrainedWeights("test_efficientnet", tiny_weights.file), 64).build().start([])


def test_start_fits_the_yolo_anchors(tiny_weights):
    detector = DetectorConfig("yolov2", 2, tiny_weights, 64).build()
    detector.start([BOX, BOX, ALL_IGNORED, Detections.of([0, 0, 0.1, 0.2])])
    anchors = detector.state_dict()["anchor_wh"]
    np.testing.assert_allclose(sorted(anchors[:2].tolist()), [[0.1, 0.2], [0.5, 0.7]], rtol=1e-5)
    assert anchors.max() < 1


def test_match_references_labels_positives_negatives_and_ignored():
    boxes = Detections.of([[0, 0, 10, 10], [50, 0, 90, 40], [24, 64, 26, 66]], [1, 0, 2], ignore=[False, True, False])
    anchors = {
        (0, 0, 10, 10): "object 1",
        (0, 0, 10, 16): "object 1",
        (0, 0, 10, 22): "neither",
        (0, 0, 10, 40): "background",
        (60, 10, 65, 15): "neither",
        (50, 0, 90, 40): "neither",
        (85, 0, 125, 40): "background",
        (8, 55, 28, 75): "background",
        (15, 55, 35, 75): "object 2",
    }
    targets = pad_targets([boxes, NO_BOXES], torch.empty(2, 1, 1, 3))
    match = targets.match_references(torch.tensor(list(anchors)).float(), 0.4, 0.5)
    assert list(anchors.values()) == [
        f"object {label - 1}" if label else "background" if negative else "neither"
        for label, negative in zip(match.label[0], match.negative[0], strict=True)
    ]
    assert match.negative[1].all() and not match.positive[1].any()


def test_pool_position_sensitive_equals_torchvision_on_shifted_regions():
    maps, rois = torch.randn(2, 9, 4, 12, 16), torch.tensor([[[2.0, 1, 8, 7]], [[5, 3, 11, 9]]])
    offsets = torch.tensor([0.5, 0.25])[:, None].expand(2, 9, 2, 1)
    moved = list(rois + torch.tensor([3, 1.5, 3, 1.5]))
    expected = ops.ps_roi_align(maps.transpose(1, 2).flatten(1, 2), moved, 3, sampling_ratio=2)
    torch.testing.assert_close(pool_position_sensitive(maps, rois, offsets)[..., 0], expected.flatten(2).mT)


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "padding": 2, "dilation": 2, "groups": 4}])
def test_deformable_convolution_equals_torchvision(options):
    layer, maps = DeformableConvolution(torch.nn.Conv2d(4, 8, 3, **options)), torch.randn(2, 4, 5, 7)
    torch.nn.init.normal_(layer.offsets.weight, std=1.5)
    geometry = {name: value for name, value in options.items() if name != "groups"}
    expected = ops.deform_conv2d(
        maps, layer.compute_offsets(maps), layer.convolution.weight, layer.convolution.bias, **geometry
    )
    torch.testing.assert_close(layer(maps), expected, atol=1e-5, rtol=1e-4)
