"""Images in, `Detections` out: the one code path that runs a trained model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gramsld_ray.data.augmentation import resize_image
from gramsld_ray.data.detections import Detections
from gramsld_ray.detectors.base import BoxTensors, BranchDetections
from gramsld_ray.detectors.crops import compute_required_pixels, prepare_padded_image
from gramsld_ray.detectors.hardware import get_device
from gramsld_ray.detectors.refiner import Refiner
from gramsld_ray.detectors.resizer import build_encoder
from gramsld_ray.errors import GramsldError
from gramsld_ray.inference.features import split_into_batches
from gramsld_ray.inference.model import Model, load_weights
from gramsld_ray.method.agreement import fuse_branches, select_final_labels

_REFINER_BATCH_BYTES = 128 << 20


class EncodedImage(NamedTuple):
    """A predictor's input, from `Predictor.encode_image` or from the feature cache."""

    maps: Tensor
    """The encoder's feature maps, or the resized image for an end-to-end detector."""
    size_wh: tuple[int, int]
    load_rgb: Callable[[int], NDArray[np.uint8]]
    """Returns the pixels for the refiner. It may downscale them to the given pixel count."""


class Prediction(NamedTuple):
    """The result of each stage for one image."""

    branches: BranchDetections
    """Each branch's normalised boxes, before fusion and refinement."""
    candidates: Detections
    """The fused and refined normalised boxes, before thresholding."""
    boxes: Detections
    """The thresholded boxes, in pixels."""


class Predictor:
    """The networks of a `Model` on the current device. The encoder reads its weights on first use."""

    def __init__(self, model: Model) -> None:
        self.model, config = model, model.detector_config
        self.encoder = build_encoder(config.frozen_backbone, config.input_size, config.config.encoder)
        self.detector = load_weights(config.build(), model.weights).eval().to(get_device())
        self.refiner = None
        if model.refiner:
            refiner = Refiner(model.refiner, len(model.classes), pretrained=False, config=config.config)
            self.refiner = load_weights(refiner, model.refiner.file).eval().to(get_device())

    def __call__(self, images: Sequence[NDArray[np.uint8]], min_score: float | None = None) -> list[Detections]:
        """Return `Prediction.boxes` for each upright RGB array (H, W, 3). The arrays may differ in size."""
        return [prediction.boxes for prediction in self.predict([*map(self.encode_image, images)], min_score)]

    def encode_image(self, rgb: NDArray[np.uint8]) -> EncodedImage:
        """Encode an upright RGB array (H, W, 3), which may be a slice of a larger one."""
        rgb = _validate_rgb(rgb)
        size_wh = rgb.shape[1], rgb.shape[0]
        maps, _ = self.encoder(resize_image(rgb, self.encoder.compute_input_wh(size_wh))[None])
        return EncodedImage(maps[0], size_wh, lambda _: rgb)

    def predict(self, images: Sequence[EncodedImage], min_score: float | None = None) -> list[Prediction]:
        """Keep the boxes that reach `min_score` or, if it is None, those that pass `rho` and `rho_co`."""
        branches = self._detect(images)
        fused = [fuse_branches(*pair, self.model.thresholds.same_object_iou) for pair in branches]
        return [
            Prediction(pair, candidates, self._postprocess(candidates, min_score, image.size_wh))
            for pair, candidates, image in zip(branches, self._refine(fused, images, True), images, strict=True)
        ]

    def predict_branches(self, images: Sequence[EncodedImage]) -> list[BranchDetections]:
        """Return normalised boxes for co-training. Only branch 2 is refined, to decorrelate the branches' errors."""
        branches = self._detect(images)
        if self.model.detector_config.branches == 1:
            return branches
        refined = self._refine([second for _, second in branches], images, flip_pass=False)
        return [(first, second) for (first, _), second in zip(branches, refined, strict=True)]

    def _detect(self, images: Sequence[EncodedImage]) -> list[BranchDetections]:
        branches = {}
        for batch in split_into_batches(range(len(images)), lambda index: images[index].maps.shape):
            outputs = self.detector.detect(torch.stack([images[index].maps for index in batch]))
            for index, (first, second) in zip(batch, outputs, strict=True):
                branches[index] = first.declare_frame("normalised"), second.declare_frame("normalised")
        return [branches[index] for index in range(len(images))]

    def _refine(self, boxes: list[Detections], images: Sequence[EncodedImage], flip_pass: bool) -> list[Detections]:
        if self.refiner is None:
            return boxes
        refined, padded_images = list(boxes), {}
        input_size, config = self.model.detector_config.input_size, self.model.detector_config.config.refiner
        for batch in split_into_batches([index for index, part in enumerate(boxes) if len(part)]):
            for index in batch:
                refinable = boxes[index][boxes[index].score >= config.min_quality]
                rgb = images[index].load_rgb(compute_required_pixels(refinable, input_size, config))
                padded_images[index] = prepare_padded_image(rgb)
                if index == batch[-1] or sum(image.nbytes for image in padded_images.values()) > _REFINER_BATCH_BYTES:
                    inputs = [BoxTensors.from_detections(boxes[row]) for row in padded_images]
                    outputs = self.refiner.refine([*padded_images.values()], inputs, flip_pass)
                    for row, output in zip(padded_images, outputs, strict=True):
                        order = output.score.argsort(descending=True, stable=True)
                        refined[row] = output.select_rows(order).to_detections().declare_frame("normalised")
                    padded_images.clear()
        return refined

    def _postprocess(self, candidates: Detections, min_score: float | None, size_wh: tuple[int, int]) -> Detections:
        if min_score is None:
            boxes = select_final_labels(candidates, self.model.thresholds).to_pixels(size_wh)
        else:
            boxes = candidates[candidates.score >= min_score].to_pixels(size_wh)
        # Scores are rounded up, so that they still reach `min_score`.
        boxes = replace(boxes, xyxy=boxes.xyxy.round(2), score=np.ceil(boxes.score * 1e4) / 1e4)
        return boxes[boxes.area > 0]


def _validate_rgb(image: object) -> NDArray[np.uint8]:
    if not isinstance(image, np.ndarray):
        raise GramsldError(
            f"The image must be a NumPy array, not a {type(image).__name__}; for files and directories, use `predict`."
        )
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise GramsldError(f"The image must be one RGB array of shape (height, width, 3), not {image.shape}.")
    if image.dtype != np.uint8:
        raise GramsldError(f"The image must hold uint8 values from 0 to 255, not {image.dtype}.")
    # torch warns about read-only arrays, which `np.asarray` returns for a Pillow image.
    return np.require(image, requirements=["C_CONTIGUOUS", "WRITEABLE"])
