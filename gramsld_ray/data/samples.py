"""The identity of an image, or of one augmentation of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gramsld_ray.data.augmentation import Augmentation
from gramsld_ray.data.hashing import compute_digest


class Sample(NamedTuple):
    name: str
    fingerprint: str
    """Changes when the image file does."""
    augmentation: Augmentation | None = None

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Sample":
        """Restore a sample from the nested lists that `json.loads(json.dumps(sample))` returns."""
        name, fingerprint, augmentation = values
        return cls(name, fingerprint, Augmentation(*augmentation) if augmentation else None)

    @property
    def key(self) -> str:
        """Part of a feature cache file name, where 0 is the stored value for no augmentation."""
        return compute_digest(self.name, self.fingerprint, self.augmentation or 0)

    @property
    def is_flipped(self) -> bool:
        return self.augmentation is not None and self.augmentation.flip

    def augment(self, index: int, run_seed: int, allow_flip: bool) -> "Sample":
        """Return augmentation `index` of this image. With `allow_flip`, 1/2 are flipped, and 1/3 of those rotated."""
        seed = int(compute_digest(self.name, index, run_seed)[:12], 16) + 1
        flip = allow_flip and seed % 2 == 1
        return self._replace(augmentation=Augmentation(seed, flip, rotate=flip and seed % 3 == 0))
