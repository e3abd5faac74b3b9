"""The feature cache's keys and size limit. Features that are not cached are recomputed on demand."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from gramsld_ray.config.families import SIDE_MULTIPLE
from gramsld_ray.config.model_config import DEFAULT_CONFIG, EncoderConfig
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.samples import Sample
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.pretrained import PretrainedWeights

FEATURE_REVISION = 2
"""Raise it when the same pixels and config give other features; tests/test_fingerprints.py then fails until you do.

Unlike other steps, features are not keyed by the source digest, since recomputing a large pool's takes hours.
"""

# Rounding to an integer grid adds a few patches. An image of extreme aspect ratio adds more, and is not cached.
_SIZE_MARGIN = 1.1
_HEADER_BYTES = 8192


@dataclass(frozen=True)
class FeatureStore:
    """An image directory, its encoder and its feature cache directory."""

    images: Location
    backbone: PretrainedWeights | None
    """None for an end-to-end detector, whose features are the resized image."""
    input_size: int
    cache: Location
    encoder: EncoderConfig = DEFAULT_CONFIG.encoder

    @property
    def key(self) -> str:
        encoder_key = self.backbone and (self.backbone.key, self.encoder.model_dump())
        return compute_digest(FEATURE_REVISION, self.input_size, encoder_key)

    @property
    def slot_bytes(self) -> int:
        """The maximum size of a cache file: three bfloat16 maps, or the resized image."""
        if not self.backbone:
            return 3 * (self.input_size + SIDE_MULTIPLE) ** 2 + _HEADER_BYTES
        width, patch = self.backbone.width_and_patch
        return int(_SIZE_MARGIN * (self.input_size / patch) ** 2 * 6 * width) + _HEADER_BYTES

    def get_file(self, sample: Sample) -> Location:
        return self.cache / f"{self.key}-{sample.key}.safetensors"

    def reserve_slots(self, samples: Sequence[Sample], limit_gb: float) -> set[Sample]:
        """Return the leading `samples` that fit in `limit_gb`, and evict other files that exceed the limit."""
        file_sizes = {entry.base_name: entry.size for entry in self.cache.list_entries() if entry.is_file}
        limit = limit_gb * 1e9
        if self.cache.is_local:
            self.cache.filesystem.create_dir(self.cache.path)
            limit = min(limit, (shutil.disk_usage(self.cache.path).free + sum(file_sizes.values())) / 2)
        slot_bytes = self.slot_bytes
        reserved = samples[: int(limit // slot_bytes)]
        free_bytes = limit - len(reserved) * slot_bytes
        reserved_names = {self.get_file(sample).name for sample in reserved}
        for name, size in file_sizes.items():
            # Other files stay while capacity remains, since a later run may use them.
            if name not in reserved_names:
                free_bytes -= size
                if free_bytes < 0:
                    (self.cache / name).delete()
        return set(reserved)
