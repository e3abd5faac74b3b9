"""A convolutional timm network as three feature maps, for fine-tuning on few images."""

from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gramsld_ray.detectors.encoder import convert_normalisation
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.errors import GramsldError

STRIDES = (8, 16, 32)
# Not square, so that a network with a fixed input size fails at construction.
_PROBE_HW = (96, 64)
_WRAPPERS = ("model.", "body.", "graph_module.")

_TensorIndex = dict[str, tuple[nn.Module, str]]
_TRAINED_RMS = 0.2


class _Gain(nn.Module):
    """Parametrises a weight as a fixed gain times a trainable tensor with an RMS of `_TRAINED_RMS`.

    Adam's step size ignores a weight's scale, which differs tenfold among pretrained networks. With the gain, one
    learning rate suits them all.
    """

    gain: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(()))

    def forward(self, trained: Tensor) -> Tensor:
        return self.gain * trained

    def right_inverse(self, weight: Tensor) -> Tensor:
        self.gain.copy_(weight.square().mean().sqrt().clamp(min=1e-4) / _TRAINED_RMS)
        return weight / self.gain


class Backbone(nn.Module):
    """A feature extractor whose stages before stride 8 and whose batch-norm statistics are frozen.

    A worker's batch may be a single image, whose statistics would be noise.
    """

    network: Any

    def __init__(self, weights: PretrainedWeights) -> None:
        super().__init__()
        self.weights = weights
        weights.check_architecture()
        try:
            self.network = timm.create_model(weights.architecture, features_only=True).eval()
            info: Any = self.network.feature_info
            index_by_stride = {stride: index for index, stride in enumerate(info.reduction())}
            self.out_indices = [index_by_stride[stride] for stride in STRIDES]
            self.channels: list[int] = [info.channels()[index] for index in self.out_indices]
            self._check_and_freeze()
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise GramsldError(
                f"The backbone {weights.architecture} does not give maps at strides 8, 16 and 32 for images of any "
                "size; choose a convolutional network, such as resnet18.a1_in1k."
            ) from error
        # Indexed first, since parametrisations and deformable layers change the keys.
        self._tensor_index = index_tensors(self.network)
        for layer in list(self.network.modules()):
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.requires_grad:
                parametrize.register_parametrization(layer, "weight", _Gain())

    @torch.enable_grad()
    def _check_and_freeze(self) -> None:
        """Check the layout of the maps, and freeze the early stages and the unused layers."""
        maps, strides = self.network(torch.zeros(1, 3, *_PROBE_HW)), self.network.feature_info.reduction()
        if [maps[index].shape[1] for index in self.out_indices] != self.channels:
            raise ValueError("The feature maps are not in NCHW layout.")
        early_maps = [m for m, stride in zip(maps, strides, strict=True) if stride < STRIDES[0]]
        set_trainable_parameters(self.network, [maps[index] for index in self.out_indices], early_maps)

    def load_pretrained(self) -> None:
        load_pretrained_tensors(self._tensor_index, self.weights)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return (B, C, H, W) maps at `STRIDES`, for (B, 3, H, W) `images` from `normalised(inputs)`."""
        maps = self.network(convert_normalisation(images, self.weights.normalisation))
        return [maps[index] for index in self.out_indices]


def index_tensors(network: nn.Module) -> _TensorIndex:
    """Map each floating-point key of the timm feature extractor `network` to its layer and attribute name."""
    keys = [key.rpartition(".") for key, tensor in network.state_dict().items() if tensor.is_floating_point()]
    return {_normalise_key(path + dot + name): (network.get_submodule(path), name) for path, dot, name in keys}


@torch.no_grad()
def load_pretrained_tensors(tensor_index: _TensorIndex, weights: PretrainedWeights) -> None:
    """Copy `weights`, of any precision, into the layers of `tensor_index`. Extra tensors are ignored."""
    stored = {_normalise_key(name): tensor for name, tensor in weights.read_tensors().items()}
    for name, (layer, attribute) in tensor_index.items():
        tensor = getattr(layer, attribute)
        if name not in stored or stored[name].shape != tensor.shape:
            raise weights.create_mismatch_error()
        tensor.copy_(stored[name])
        if parametrize.is_parametrized(layer, attribute):
            setattr(layer, attribute, tensor)


def _normalise_key(name: str) -> str:
    """timm's feature extractors rename tensors: VGG's `features.0.weight` becomes `features_0.weight`."""
    for wrapper in _WRAPPERS:
        name = name.removeprefix(wrapper)
    return name.replace(".", "_")


def set_trainable_parameters(network: nn.Module, outputs: list[Tensor], frozen_outputs: list[Tensor]) -> None:
    """Freeze each parameter of `network` that affects `frozen_outputs`, or that does not affect `outputs`."""
    trainable = _find_upstream_parameters(outputs) - _find_upstream_parameters(frozen_outputs)
    for parameter in network.parameters():
        parameter.requires_grad_(parameter in trainable)


def _find_upstream_parameters(maps: list[Tensor]) -> set[Tensor]:
    """Traverse the autograd graph of `maps`, without a backward pass."""
    visited: set[Any] = set()
    nodes = {m.grad_fn for m in maps}
    while nodes := nodes - visited - {None}:
        visited |= nodes
        nodes = {parent for node in nodes if node for parent, _ in node.next_functions}
    return {node.variable for node in visited if hasattr(node, "variable")}
