"""Reads an image's features from the cache, or computes them from its pixels."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from gramsld_ray.data.augmentation import MAX_ZOOM, resize_image
from gramsld_ray.data.images import UnreadableImageError, read_image
from gramsld_ray.data.samples import Sample
from gramsld_ray.detectors.hardware import copy_to_host, get_device, stack_on_device
from gramsld_ray.detectors.resizer import build_encoder
from gramsld_ray.inference.downscaling import downscale_images
from gramsld_ray.inference.feature_store import FeatureStore

_REMOTE_THREAD_COUNT = 8
_BATCH_SIZE = 64
_MAX_GPU_DOWNSCALE = 2.5
"""An image up to this many times the input width is downscaled on the GPU."""


class Features(NamedTuple):
    maps: Tensor
    """The detector's input: the encoder's maps, or the resized image."""
    embedding: Tensor
    size_wh: tuple[int, int]


class _Pixels(NamedTuple):
    rgb: NDArray[np.uint8]
    size_wh: tuple[int, int]
    input_wh: tuple[int, int]
    """The encoder's input size. `rgb` is larger if the GPU is to downscale it."""


def group_by[Item](items: Sequence[Item], key: Callable[[Item], Hashable]) -> Iterator[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return iter(groups.values())


def split_into_batches(
    indices: Sequence[int], get_shape: Callable[[int], Hashable] = lambda _: None, max_size: int = 32
) -> Iterator[list[int]]:
    """Batch `indices` of equal shape on a GPU. On a CPU the batch size is 1, which is as fast and bit-reproducible."""
    size = max_size if _has_gpu() else 1
    return (list(batch) for group in group_by(indices, get_shape) for batch in batched(group, size))


def _has_gpu() -> bool:
    return get_device().type == "cuda"


class FeatureReader:
    """Its threads only do I/O and decoding, since the current CUDA device is thread-local."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store
        self.encoder = build_encoder(store.backbone, store.input_size, store.encoder)
        self._threads = ThreadPoolExecutor(torch.get_num_threads() if store.images.is_local else _REMOTE_THREAD_COUNT)
        self._uses_gpu = _has_gpu()

    def __call__(self, samples: list[Sample], cached: Container[Sample] = ()) -> list[Features | UnreadableImageError]:
        """Return each sample's features or error. Computed features are stored if the sample is in `cached`."""
        loaded = dict(enumerate(self._threads.map(self._load, samples)))
        decoded = {index: item for index, item in loaded.items() if isinstance(item, _Pixels)}
        results = {index: item for index, item in loaded.items() if not isinstance(item, _Pixels)}
        stored = {index: item for index, item in results.items() if self._uses_gpu and isinstance(item, Features)}
        for batch in split_into_batches(list(stored), lambda index: stored[index].maps.shape, _BATCH_SIZE):
            uploaded = stack_on_device([stored[index].maps for index in batch])
            results |= {index: stored[index]._replace(maps=maps) for index, maps in zip(batch, uploaded, strict=True)}
        writes = []
        for batch in split_into_batches(list(decoded), lambda index: decoded[index].input_wh, _BATCH_SIZE):
            by_shape = list(group_by(batch, lambda index: decoded[index].rgb.shape))
            maps, embeddings = self._encode([[decoded[index] for index in group] for group in by_shape])
            is_any_cached = any(samples[index] in cached for index in batch)
            embeddings, *host_maps = copy_to_host(embeddings, *[maps] * is_any_cached)
            for row, index in enumerate(chain(*by_shape)):
                results[index] = features = Features(maps[row], embeddings[row], decoded[index].size_wh)
                if samples[index] in cached:
                    on_host = features._replace(maps=host_maps[0][row])
                    writes.append(self._threads.submit(self._save, samples[index], on_host))
        for write in writes:
            write.result()
        return [results[index] for index in range(len(samples))]

    def read_one(self, sample: Sample) -> Features:
        """Return the features of `sample`, or raise UnreadableImageError."""
        (result,) = self([sample])
        if isinstance(result, UnreadableImageError):
            raise result
        return result

    def _encode(self, by_shape: list[list[_Pixels]]) -> tuple[Tensor, Tensor]:
        uploads = (stack_on_device([torch.from_numpy(item.rgb) for item in group]) for group in by_shape)
        return self.encoder(torch.cat([downscale_images(rgb, by_shape[0][0].input_wh) for rgb in uploads]))

    def _load(self, sample: Sample) -> Features | _Pixels | UnreadableImageError:
        with suppress(FileNotFoundError, safetensors.SafetensorError):
            stored = safetensors.torch.load(self.store.get_file(sample).read())
            width, height = stored["size_wh"].tolist()
            return Features(stored["maps"], stored["embedding"], (width, height))
        try:
            side = self.store.input_size * (MAX_ZOOM if sample.augmentation else 1)
            image = read_image(self.store.images / sample.name, min_pixels=round(side**2))
        except UnreadableImageError as error:
            return error
        rgb, (width, height) = image.rgb, self.encoder.compute_input_wh(image.size_wh)
        is_small_downscale = width < rgb.shape[1] <= _MAX_GPU_DOWNSCALE * width and height <= rgb.shape[0]
        if self._uses_gpu and is_small_downscale and not sample.augmentation:
            return _Pixels(rgb, image.size_wh, (width, height))
        rgb = (sample.augmentation.transform_image if sample.augmentation else resize_image)(rgb, (width, height))
        return _Pixels(rgb, image.size_wh, (rgb.shape[1], rgb.shape[0]))

    def _save(self, sample: Sample, features: Features) -> None:
        tensors = {name: torch.as_tensor(value).contiguous() for name, value in features._asdict().items()}
        content = safetensors.torch.save(tensors)
        if len(content) <= self.store.slot_bytes:
            # The cache is optional. A full disk is reported when results are written.
            with suppress(OSError):
                self.store.get_file(sample).write(content)
