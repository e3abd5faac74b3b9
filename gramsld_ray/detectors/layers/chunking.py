"""Pairwise computations in bounded memory, however many boxes an image has."""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_CHUNK_ELEMENTS = 1 << 22


def map_chunks(function: Callable[..., Tensor], *tensors: Tensor, row_elements: int, dim: int = 0) -> Tensor:
    """`function(*tensors)`, computed on chunks along `dim` and concatenated along it.

    `row_elements` is the size of `function`'s largest temporary for one index of `dim`. An exported graph cannot have
    a varying number of chunks, so it has one.
    """
    if torch.compiler.is_exporting() or tensors[0].shape[dim] * row_elements <= MAX_CHUNK_ELEMENTS:
        return function(*tensors)
    chunks = (tensor.split(max(MAX_CHUNK_ELEMENTS // row_elements, 1), dim) for tensor in tensors)
    return torch.cat([function(*chunk) for chunk in zip(*chunks, strict=True)], dim)
