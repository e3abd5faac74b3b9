"""Baseline: fine-tune torchvision's Faster R-CNN on MobileNetV3 on a random 5%, and run it.

Usage: python benchmarks/fine_tuning.py SET SECONDS [SEED]

SET has train/, test/, train.json and test.json (COCO). SECONDS covers training and inference on the pool. The
backbone starts from timm's ImageNet weights, and the heads from scratch: torchvision's COCO weights are not used.
"""

import json
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import timm
import torch
from measuring import Row, print_rows
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import io, models, ops, tv_tensors
from torchvision.models.detection import FasterRCNN, backbone_utils, faster_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms import v2

import gramsld_ray
from gramsld_ray.detectors.hardware import autocast, get_device
from gramsld_ray.evaluation.metrics import Evaluation
from gramsld_ray.pipeline.selection import parse_budget

SHORT_SIDE = 320
PEAK_LEARNING_RATE, BACKBONE_RATE_FACTOR, WARM_UP_FRACTION = 1e-3, 0.2, 0.05


class Result(NamedTuple):
    test: Evaluation
    pool: Evaluation
    """On the training images whose labels were withheld."""
    seconds: float
    epochs: float


def load_pretrained_features() -> nn.Sequential:
    """Load timm's weights into torchvision's network, whose layers are in the same order."""
    source: Any = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).eval()
    features = models.mobilenet_v3_large(norm_layer=ops.FrozenBatchNorm2d).features
    tensors = (tensor for tensor in source.state_dict().values() if tensor.is_floating_point())
    features.load_state_dict(dict(zip(features.state_dict(), tensors, strict=False)))
    with torch.no_grad():
        probe = torch.randn(1, 3, 96, 128)
        torch.testing.assert_close(features(probe), source.forward_features(probe), atol=1e-3, rtol=1e-3)
    return features


def build_detector(class_count: int, width: int = 128, hidden: int = 512) -> FasterRCNN:
    """Build `fasterrcnn_mobilenet_v3_large_320_fpn` with a stride-16 level, and narrower heads to fit more steps."""
    features = load_pretrained_features()
    features[:4].requires_grad_(False)
    backbone = backbone_utils.BackboneWithFPN(features, {"12": "0", "16": "1"}, [112, 960], width)
    network = FasterRCNN(
        backbone,
        min_size=SHORT_SIDE,
        max_size=2 * SHORT_SIDE,
        rpn_anchor_generator=AnchorGenerator(((24, 48, 72), (96, 128, 192), (256, 320, 384)), ((0.5, 1, 2),) * 3),
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_train=300,
        rpn_pre_nms_top_n_test=150,
        rpn_post_nms_top_n_test=50,
        box_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 7, 2),
        box_head=faster_rcnn.TwoMLPHead(width * 7**2, hidden),
        box_predictor=faster_rcnn.FastRCNNPredictor(hidden, class_count + 1),
        box_batch_size_per_image=64,
        box_positive_fraction=0.5,
        box_score_thresh=0.01,
    )
    # Around the whole network, autocast would round box coordinates to two pixels.
    for part in (network.backbone, network.roi_heads.box_head):
        enable_autocast(part)
    return network.to(get_device(), memory_format=torch.channels_last)


def enable_autocast(part: nn.Module) -> None:
    original_forward = part.forward

    def forward(inputs: Tensor) -> object:
        with autocast():
            return tree_map(Tensor.float, original_forward(inputs))

    part.forward = forward


def read_rgb(file: Path) -> Tensor:
    return io.decode_image(str(file), io.ImageReadMode.RGB, apply_exif_orientation=True)


class AugmentedDataset(Dataset):
    """Hue is not jittered, since it distinguishes classes."""

    def __init__(self, directory: Path, ground_truth: dict, images: Sequence[dict]) -> None:
        labels = {category["id"]: label for label, category in enumerate(ground_truth["categories"], 1)}
        self.examples = []
        for image in images:
            rgb = read_rgb(directory / image["file_name"])
            annotations = [box for box in ground_truth["annotations"] if box["image_id"] == image["id"]]
            xyxy = ops.box_convert(
                torch.tensor([box["bbox"] for box in annotations]).float().reshape(-1, 4), "xywh", "xyxy"
            )
            boxes = tv_tensors.BoundingBoxes(xyxy, format="XYXY", canvas_size=rgb.shape[1:])
            classes = torch.tensor([labels[box["category_id"]] for box in annotations], dtype=torch.long)
            self.examples.append((tv_tensors.Image(rgb), {"boxes": boxes, "labels": classes}))

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        rgb, target = self.examples[index]
        crop_hw = [round(side * SHORT_SIDE / min(rgb.shape[1:])) for side in rgb.shape[1:]]
        transforms = [
            v2.RandomResize(round(SHORT_SIDE * 0.65), round(SHORT_SIDE * 1.45)),
            v2.RandomCrop(crop_hw, pad_if_needed=True, fill=116),
            v2.RandomHorizontalFlip(),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
            v2.ColorJitter(0.3, 0.3, 0.3),
            v2.SanitizeBoundingBoxes(min_size=4),
            v2.ToPureTensor(),
        ]
        return v2.Compose(transforms)(rgb, target)


def build_loader(data: Any, **options: Any) -> DataLoader:
    """Use worker processes only with a GPU; on a CPU they would compete with the network."""
    workers = min(joblib.cpu_count() - 1, 8) if get_device().type == "cuda" else 0
    return DataLoader(data, 16 if workers else 4, num_workers=workers, **options)


def read_resized_images(files: list[Path]) -> list[tuple[Tensor, float]]:
    resize = v2.Resize(SHORT_SIDE, max_size=2 * SHORT_SIDE)
    return [(resized := resize(rgb), rgb.shape[2] / resized.shape[2]) for rgb in map(read_rgb, files)]


@torch.no_grad()
def detect(network: FasterRCNN, directory: Path, ground_truth: dict, images: Sequence[dict]) -> list[dict]:
    """Return the predictions for `images` as a COCO results list."""
    network.eval()
    results, ids = [], (image["id"] for image in images)
    for batch in build_loader([directory / image["file_name"] for image in images], collate_fn=read_resized_images):
        for predictions, (_, scale) in zip(
            network([rgb.to(get_device()) / 255 for rgb, _ in batch]), batch, strict=True
        ):
            image_id, xywh = next(ids), ops.box_convert(predictions["boxes"] * scale, "xyxy", "xywh")
            results += [
                {
                    "image_id": image_id,
                    "category_id": ground_truth["categories"][label - 1]["id"],
                    "bbox": box,
                    "score": score,
                }
                for box, label, score in zip(
                    xywh.tolist(), predictions["labels"].tolist(), predictions["scores"].tolist(), strict=True
                )
            ]
    return results


def train(network: FasterRCNN, data: AugmentedDataset, deadline: float) -> float:
    """Train until the `perf_counter` time `deadline`, with warm-up and cosine decay. Return the epoch count."""
    body = [p for p in network.backbone.body.parameters() if p.requires_grad]
    heads = [p for name, p in network.named_parameters() if not name.startswith("backbone.body.")]
    optimiser = torch.optim.AdamW([{"params": body}, {"params": heads}], weight_decay=0.05, fused=True)
    network.train()
    start, sample_count = time.perf_counter(), 0
    for batch in build_loader(data, sampler=RandomSampler(data, num_samples=10**9), collate_fn=list):
        if (now := time.perf_counter()) >= deadline:
            break
        progress = (now - start) / (deadline - start)
        rate = PEAK_LEARNING_RATE * min(progress / WARM_UP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        optimiser.param_groups[0]["lr"], optimiser.param_groups[1]["lr"] = BACKBONE_RATE_FACTOR * rate, rate
        images, targets = zip(*tree_map(lambda tensor: tensor.to(get_device()), batch), strict=True)
        optimiser.zero_grad()
        losses = network(list(images), list(targets))
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(body + heads, 5.0)
        optimiser.step()
        sample_count += len(batch)
    return sample_count / len(data)


def evaluate_results(results: list[dict], ground_truth: dict, images: Sequence[dict]) -> Evaluation:
    ids = {image["id"] for image in images}
    part = ground_truth | {
        "images": images,
        "annotations": [box for box in ground_truth["annotations"] if box["image_id"] in ids],
    }
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "found.json").write_text(json.dumps(results))
        Path(directory, "truth.json").write_text(json.dumps(part))
        return gramsld_ray.evaluate(Path(directory, "found.json"), Path(directory, "truth.json"))


def fine_tune(dataset: Path, seconds: float, seed: int = 0) -> Result:
    start = time.perf_counter()
    torch.set_num_threads(joblib.cpu_count())
    torch.manual_seed(seed)
    ground_truth, test = (json.loads((dataset / f"{split}.json").read_bytes()) for split in ("train", "test"))
    images, directory = np.random.default_rng(seed).permutation(ground_truth["images"]).tolist(), dataset / "train"
    count = parse_budget("5%", len(images), len(images))
    network, pool = build_detector(len(ground_truth["categories"])), images[count:]

    def time_inference(image_count: int) -> float:
        pass_start = time.perf_counter()
        detect(network, directory, ground_truth, pool[:image_count])
        return time.perf_counter() - pass_start

    # The first pass warms up. The other two separate the cost per image from the start-up cost.
    small_count, large_count = (32, 288) if get_device().type == "cuda" else (4, 36)
    _, small_seconds, large_seconds = map(time_inference, (small_count, small_count, large_count))
    inference_seconds = small_seconds + max(large_seconds - small_seconds, 0) / (large_count - small_count) * len(pool)
    epochs = train(
        network, AugmentedDataset(directory, ground_truth, images[:count]), start + seconds - inference_seconds
    )
    predictions = detect(network, directory, ground_truth, pool)
    elapsed_seconds = time.perf_counter() - start
    test_predictions = detect(
        network, dataset / "test", test | {"categories": ground_truth["categories"]}, test["images"]
    )
    return Result(
        evaluate_results(test_predictions, test, test["images"]),
        evaluate_results(predictions, ground_truth, pool),
        elapsed_seconds,
        epochs,
    )


def measure_rows(dataset: Path, seconds: float, test: Evaluation, seed: int = 0) -> list[Row]:
    """Compare gramsld's `test` metrics with a baseline that gets twice its `seconds`."""
    baseline = fine_tune(dataset, 2 * seconds, seed)
    return [
        (
            f"AP50 / AP on `{dataset.name}`",
            f"{test.ap50:.1f} / {test.ap:.1f} in {seconds:.0f} s",
            f"Fine-tuned Faster R-CNN: {baseline.test.ap50:.1f} / {baseline.test.ap:.1f} in {baseline.seconds:.0f} s",
            f"{test.ap - baseline.test.ap:+.1f} AP",
        )
    ]


if __name__ == "__main__":
    result = fine_tune(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0)
    print_rows(
        (f"AP50 / AP on the {name}", "", f"{metrics.ap50:.1f} / {metrics.ap:.1f}", "")
        for name, metrics in (("test split", result.test), ("rest of the pool", result.pool))
    )
    print(f"{result.epochs:.0f} epochs, {result.seconds:.0f} s including inference on the pool")
