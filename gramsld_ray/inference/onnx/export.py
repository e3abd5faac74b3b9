"""Exports a model as one ONNX graph, from an image of any size to the boxes that pass `rho` and `rho_co`.

The networks, decoding and refinement are traced from the torch code. Fusion and thresholding in `method/` use NumPy,
so they are reimplemented with tensors here, and tested against the originals.
"""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from torchvision import ops

from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.base import BoxTensors, apply_nms
from gramsld_ray.detectors.crops import prepare_padded_image
from gramsld_ray.detectors.encoder import Encoder
from gramsld_ray.detectors.hardware import portable
from gramsld_ray.errors import GramsldError
from gramsld_ray.inference.model import Model
from gramsld_ray.inference.onnx import operators
from gramsld_ray.inference.predictor import Predictor
from gramsld_ray.method.agreement import Thresholds

_OUTPUTS = ("boxes", "scores", "class_ids")
# Protocol Buffers are limited to 2 GiB, and the graph needs part of that.
_MAX_WEIGHT_BYTES = 2_000_000_000


def export_onnx(model: Model, out: Location) -> None:
    """Write one float32 file of standard operators. docs/detector.md describes its inputs and outputs."""
    with portable(), torch.no_grad():
        module = _ExportedModel(model)
        if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MAX_WEIGHT_BYTES:
            architecture = model.detector_config.backbone.architecture
            raise GramsldError(f"The backbone {architecture} is too large for one ONNX file.")
        image = torch.zeros(480, 640, 3, dtype=torch.uint8)
        graph = trace_module(module, [image], [{0: "height", 1: "width"}], _OUTPUTS)
    for output in graph.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "count"
    onnx.helper.set_model_props(graph, {"classes": json.dumps(model.classes)})
    out.write(graph.SerializeToString())


def trace_module(
    module: nn.Module, examples: Sequence[Tensor], free_axes: Sequence[dict[int, str]], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Trace `module` on `examples`, with each input's `free_axes` dynamic, and inline the `operators` functions."""
    with _suppress_warnings():
        program = torch.onnx.export(
            module.eval(),
            tuple(examples),
            dynamic_shapes=tuple(free_axes),
            output_names=outputs,
            opset_version=operators.OPSET,
            # Optimisation takes as long as tracing, and runtimes repeat it.
            optimize=False,
            verbose=False,
        )
        assert program
        onnxscript.optimizer.fold_constants(program.model)
        onnxscript.optimizer.remove_unused_nodes(program.model)
    graph = program.model_proto
    for entry in (*graph.graph.node, *graph.graph.value_info, graph.graph):
        # These hold stack traces with local file paths.
        entry.ClearField("metadata_props")
    return operators.inline_functions(graph)


def fuse_branches(first: BoxTensors, second: BoxTensors, same_object_iou: float) -> BoxTensors:
    """Like `agreement.fuse_branches`, but unsorted and with placeholder boxes of score 0."""
    # An unmatched box is averaged with the placeholder, which keeps its coordinates and halves its score.
    first = first.append_placeholder()
    overlap = ops.box_iou(first.xyxy, second.xyxy) * (first.class_id[:, None] == second.class_id)
    gain = (overlap > same_object_iou) * overlap * (first.score[:, None] + second.score)
    rows = _call_operator("solve_assignment", [gain], torch.int64, [gain.shape[1]])
    partner = first.select_rows(rows)
    total = partner.score + second.score
    xyxy = partner.xyxy + (second.xyxy - partner.xyxy) * (second.score / total)[:, None]
    paired = torch.arange(gain.shape[0])[:, None] == rows
    unmatched = first.select_rows(paired.float().sum(dim=1) == 0)
    fused = BoxTensors(xyxy, second.class_id, total).concat(unmatched)
    return fused._replace(score=fused.score / 2).append_placeholder()


def select_final_labels(fused: BoxTensors, thresholds: Thresholds) -> BoxTensors:
    """Like `agreement.select_final_labels` for at least one box, sorted by descending score."""
    kept = fused.score > thresholds.rho
    if thresholds.prior is not None:
        is_class = fused.class_id[:, None] == torch.arange(len(thresholds.prior))
        is_context = ((is_class & kept[:, None]).float().sum(dim=0) > 0) & ~is_class
        priors = torch.tensor(thresholds.prior.T, dtype=torch.float32)[fused.class_id]
        sigma = priors.masked_fill(~is_context, -1).amax(dim=1)
        kept = ((sigma < 0) & kept) | (fused.score * sigma > thresholds.rho_co)
    boxes = fused.select_rows(kept)
    return boxes.select_rows(apply_nms(boxes.xyxy, boxes.score, thresholds.duplicate_iou))


class _ExportedModel(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        config, predictor = model.detector_config, Predictor(model)
        self.encoder = Encoder(config.backbone, config.input_size, config.config.encoder)
        self.patch, self.thresholds = config.backbone.width_and_patch[1], model.thresholds
        # The exporter finds weights only in submodules.
        self.backbone, self.detector, self.refiner = self.encoder.network, predictor.detector, predictor.refiner

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size_wh = torch.stack([torch.full((), image.shape[axis]) for axis in (1, 0)])
        grid = self.encoder.compute_grid(size_wh)
        columns, rows = grid.tolist()
        for side in (columns, rows):
            torch._check(side >= 1)
            torch._check(side <= (self.encoder.input_size // self.patch + 1) ** 2)
        input_shape = [rows * self.patch, columns * self.patch, 3]
        pixels = _call_operator("resize_image", [image, grid * self.patch], torch.uint8, input_shape)
        maps, _ = self.encoder(pixels[None])
        first, second = self.detector.trace(maps.float())
        candidates = fuse_branches(first, second, self.thresholds.same_object_iou)
        if self.refiner:
            inputs = [prepare_padded_image(image)], [candidates.select_rows(candidates.score > 0)]
            candidates = self.refiner.refine(*inputs, flip_pass=True)[0].append_placeholder()
        boxes = select_final_labels(candidates, self.thresholds)
        return boxes.xyxy * size_wh.repeat(2).float(), boxes.score, boxes.class_id


def _call_operator(name: str, inputs: list[Tensor], dtype: torch.dtype, shape: list[Any]) -> Tensor:
    domain = operators.DOMAIN
    return torch.onnx.ops.symbolic(f"{domain.domain}::{name}", inputs, dtype=dtype, shape=shape, version=domain.version)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings about its internals, which users cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
