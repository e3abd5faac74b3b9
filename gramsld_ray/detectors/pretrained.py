"""Pretrained timm networks: fetched once by the driver, then read from the run by every worker."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub

from gramsld_ray.config.model_config import IMAGENET, Normalisation
from gramsld_ray.data.storage import Location, redact_credentials
from gramsld_ray.errors import GramsldError
from gramsld_ray.progress.reporter import name_stage

if TYPE_CHECKING:
    from torch import Tensor, nn

_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"


@dataclass(frozen=True)
class PretrainedWeights:
    architecture: str
    """A name that `timm.create_model` knows."""
    file: Location
    """A safetensors file, named after the hash of its content."""
    normalisation: Normalisation = IMAGENET

    @property
    def key(self) -> str:
        return f"{self.architecture}/{self.file.name}/{self.normalisation.model_dump_json()}"

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Each tensor's shape, from the file's header."""
        with self.file.filesystem.open_input_stream(self.file.path, compression=None) as stream:
            try:
                # safetensors starts with the length of its JSON header; the library reads only local files.
                index = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), 1 << 24)))
            except ValueError:
                raise GramsldError(f"The weights of {self.architecture} are not a safetensors file.") from None
        return {name: entry["shape"] for name, entry in index.items() if name != "__metadata__"}

    @property
    def width_and_patch(self) -> tuple[int, int]:
        """A vision transformer's channels, and the side of its patches in pixels."""
        if not {"patch_embed.proj.weight", "cls_token"} <= self.shapes.keys():
            raise GramsldError(f"The backbone {self.architecture} is not a plain vision transformer.")
        width, _, _, patch = self.shapes["patch_embed.proj.weight"]
        return width, patch

    # These methods import late, so that a driver which only fetches weights does not load torch.
    def check_architecture(self) -> None:
        import timm

        if not timm.is_model(self.architecture):
            raise GramsldError(f"timm has no network named {self.architecture!r}.")

    def create_mismatch_error(self) -> GramsldError:
        return GramsldError(f"The weights in {self.file} do not fit a {self.architecture}.")

    def read_tensors(self) -> "dict[str, Tensor]":
        import safetensors.torch

        try:
            return safetensors.torch.load(self.file.read())
        except safetensors.SafetensorError:
            raise self.create_mismatch_error() from None

    def load(self, **options: Any) -> "nn.Module":
        """Build the network with `timm.create_model(architecture, **options)`, and load the weights."""
        import timm
        import torch

        self.check_architecture()
        # Random initialisation would take longer than reading the weights.
        with torch.device("meta"):
            network = timm.create_model(self.architecture, **options)
        # The file may hold extra tensors, such as a classifier.
        if network.load_state_dict(self.read_tensors(), strict=False, assign=True).missing_keys:
            raise self.create_mismatch_error()
        return network


@name_stage("Fetching pretrained weights")
def fetch_pretrained(name_or_directory: str, store: Location) -> PretrainedWeights:
    """Copy the weights of a timm name, or of a directory in timm's layout, into the directory `store`."""
    if (redacted := redact_credentials(name_or_directory)) != name_or_directory:
        raise GramsldError(f"Settings are saved with the run, so put the credentials of {redacted} in the environment.")
    directory = Location.parse(name_or_directory)
    if (directory / _WEIGHTS).is_file():
        architecture, source = _read_architecture(directory / _CONFIG), directory / _WEIGHTS
    elif "/" in name_or_directory:
        raise GramsldError(f"The backbone directory {directory} has no {_WEIGHTS}.")
    else:
        architecture, source = name_or_directory, Location.parse(_download_weights(name_or_directory))
    file = store_weights(source, store)
    return PretrainedWeights(architecture, file, _read_normalisation(architecture, source.parent / _CONFIG))


def _read_normalisation(architecture: str, config: Location) -> Normalisation:
    """Read `pretrained_cfg` from `config`, or else from timm's registry, whose import takes seconds."""
    try:
        content = json.loads(config.read()) if config.is_file() else {}
        # Older timm releases wrote the values at the top level.
        values = content.get("pretrained_cfg", content)
        if "mean" in values or "std" in values:
            return Normalisation(mean=values.get("mean"), std=values.get("std"))
    except (ValueError, TypeError, AttributeError):
        raise GramsldError(f'The "pretrained_cfg" in {config} needs a "mean" and a "std" of 3 numbers each.') from None
    import timm

    try:
        registered = timm.get_pretrained_cfg(architecture, allow_unregistered=False)
    except RuntimeError:
        raise GramsldError(f"timm has no network named {architecture!r}.") from None
    return Normalisation.model_validate({name: getattr(registered, name) for name in ("mean", "std")})


def store_weights(source: Location, store: Location) -> Location:
    """Copy the file `source` into the directory `store`, under the hash of its content, and return the copy."""
    content = source.read()
    file = store / f"{hashlib.sha256(content).hexdigest()[:20]}.safetensors"
    if not file.is_file():
        file.write(content)
    return file


def _read_architecture(config: Location) -> str:
    try:
        return str(json.loads(config.read())["architecture"])
    except (OSError, ValueError, KeyError, TypeError):
        raise GramsldError(f'{config} must be JSON that names the timm "architecture".') from None


def _download_weights(name: str) -> Path:
    try:
        # A cache hit needs no network access.
        cached = huggingface_hub.try_to_load_from_cache(f"timm/{name}", _WEIGHTS)
        if isinstance(cached, str):
            return Path(cached)
        huggingface_hub.hf_hub_download(f"timm/{name}", _CONFIG)
        return Path(huggingface_hub.hf_hub_download(f"timm/{name}", _WEIGHTS))
    except Exception as error:  # The hub's errors have no common base.
        raise GramsldError(
            f"Cannot fetch timm/{name} from Hugging Face ({type(error).__name__}); "
            f"check the name and the network, or name a directory that holds its {_WEIGHTS} and {_CONFIG}."
        ) from None
