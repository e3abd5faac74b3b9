"""A trained detector, its refiner and its thresholds, stored as safetensors and JSON."""

from dataclasses import dataclass, replace

import safetensors.torch
from torch import nn

from gramsld_ray.config.families import FAMILIES
from gramsld_ray.data.hashing import compute_digest
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.base import DetectorConfig
from gramsld_ray.detectors.plugins import check_import_allowed
from gramsld_ray.detectors.pretrained import PretrainedWeights, store_weights
from gramsld_ray.detectors.stored_keys import map_stored_keys
from gramsld_ray.errors import GramsldError
from gramsld_ray.inference.model_file import (
    ModelFile,
    NetworkEntry,
    Parts,
    StoredThresholds,
    WeightsEntry,
    read_model_file,
)
from gramsld_ray.method.agreement import Thresholds
from gramsld_ray.runs.directory import write_json


def save_weights(network: nn.Module, file: Location) -> None:
    keys = map_stored_keys(network)
    file.write(safetensors.torch.save({keys[name]: t.cpu().contiguous() for name, t in network.state_dict().items()}))


def load_weights[Network: nn.Module](network: Network, file: Location) -> Network:
    names = {key: name for name, key in map_stored_keys(network).items()}
    try:
        network.load_state_dict({names.get(key, key): t for key, t in safetensors.torch.load(file.read()).items()})
    except (safetensors.SafetensorError, RuntimeError):
        raise GramsldError(f"The weights in {file} are damaged, or belong to another model.") from None
    return network


@dataclass
class Model:
    """Configuration and weight locations only, so it is cheap to send to a worker. `Predictor` runs it."""

    classes: list[str]
    detector_config: DetectorConfig
    weights: Location
    thresholds: Thresholds
    refiner: PretrainedWeights | None = None

    @property
    def key(self) -> str:
        """A digest of everything that affects the predictions."""
        files = [self.weights, *([self.refiner.file] if self.refiner else [])]
        names = [f"{file.parent.name}/{file.name}" for file in files]
        refiner_key = self.refiner and self.refiner.key
        return compute_digest(names, self.thresholds.to_json(), self.detector_config.key, refiner_key)

    def save(self, directory: Location) -> None:
        """Write to `directory`. Weights are content-addressed and model.json comes last, so replacement is atomic."""

        def store_network(network: PretrainedWeights) -> NetworkEntry:
            name = store_weights(network.file, directory).name
            return NetworkEntry(architecture=network.architecture, file=name, normalisation=network.normalisation)

        config = self.detector_config
        parts = Parts(
            # A fine-tuned backbone is part of the detector's weights.
            backbone=store_network(config.frozen_backbone or replace(config.backbone, file=self.weights)),
            detector=WeightsEntry(architecture=config.family, file=store_weights(self.weights, directory).name),
            refiner=store_network(self.refiner) if self.refiner else None,
        )
        model_file = ModelFile(
            format=2,
            classes=self.classes,
            input_size=config.input_size,
            branches=config.branches,
            rules=StoredThresholds(**self.thresholds.to_json()),
            config=config.config,
            parts=parts,
        )
        write_json(directory / "model.json", model_file.model_dump())
        for entry in directory.list_entries():
            if entry.extension == "safetensors" and entry.base_name not in parts.file_names:
                (directory / entry.base_name).delete()

    @classmethod
    def load(cls, directory: Location, detector: str | None = None) -> "Model":
        """Read a model for inference. `detector` is the plug-in import path that the user allows."""
        model = cls.read(directory)
        if detector not in (None, family := model.detector_config.family):
            raise GramsldError(f"The model in {directory} is a {family}, not a {detector}.")
        if family not in FAMILIES:
            check_import_allowed(family, detector, directory)
        return model

    @classmethod
    def read(cls, directory: Location) -> "Model":
        """Read a model without checking its plug-in. Building its detector could import any module."""
        stored = read_model_file(directory)
        parts, classes = stored.parts, stored.classes
        for name in parts.file_names:
            if not (directory / name).is_file():
                raise GramsldError(f"The model lacks its file {directory / name}.")
        family, backbone = parts.detector.architecture, parts.backbone.to_pretrained(directory)
        config = DetectorConfig(
            family, len(classes), backbone, stored.input_size, stored.branches, config=stored.config
        )
        refiner = parts.refiner.to_pretrained(directory) if parts.refiner else None
        return cls(classes, config, directory / parts.detector.file, stored.rules.to_thresholds(), refiner)
