"""The schema of model.json, and the migration of its earlier formats."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from gramsld_ray.config.families import FAMILIES, is_import_path
from gramsld_ray.config.model_config import FORMAT_1_CONFIG, IMAGENET, Fraction, ModelConfig, Normalisation, StrictModel
from gramsld_ray.data.storage import Location
from gramsld_ray.detectors.pretrained import PretrainedWeights
from gramsld_ray.errors import GramsldError
from gramsld_ray.method.agreement import Thresholds
from gramsld_ray.runs.directory import read_versioned


class WeightsEntry(StrictModel):
    architecture: str
    file: str = Field(pattern=r"^[^/\\]+$")
    """A file name in the model directory."""


class NetworkEntry(WeightsEntry):
    normalisation: Normalisation

    def to_pretrained(self, directory: Location) -> PretrainedWeights:
        return PretrainedWeights(self.architecture, directory / self.file, self.normalisation)


class Parts(StrictModel):
    backbone: NetworkEntry
    detector: WeightsEntry
    """Its `architecture` is the family."""
    refiner: NetworkEntry | None

    @property
    def file_names(self) -> list[str]:
        return [part.file for part in (self.backbone, self.detector, self.refiner) if part]


class StoredThresholds(StrictModel):
    delta_acc: Fraction
    delta_iou: Fraction
    rho: Fraction
    rho_co: Fraction
    prior: list[list[Fraction]] | None
    ignore_doubtful: bool
    min_object_score: Annotated[Fraction, Field(alias="doubt_floor")]
    same_object_iou: Fraction
    duplicate_iou: Fraction

    def to_thresholds(self) -> Thresholds:
        prior = None if self.prior is None else np.array(self.prior)
        return Thresholds(**self.model_dump(exclude={"prior"}, by_alias=False), prior=prior)


class ModelFile(StrictModel):
    format: Literal[2]
    classes: list[str] = Field(min_length=1)
    input_size: int = Field(ge=32)
    branches: int = Field(ge=1, le=2)
    rules: StoredThresholds
    config: ModelConfig
    parts: Parts

    @model_validator(mode="after")
    def _check_prior_shape(self) -> Self:
        prior, class_count = self.rules.prior, len(self.classes)
        if prior is not None and [len(row) for row in prior] != [class_count] * class_count:
            raise ValueError(f"rules.prior must be {class_count} × {class_count}, as there are {class_count} classes")
        return self


def read_model_file(directory: Location) -> ModelFile:
    file = directory / "model.json"
    if not file.is_file():
        raise GramsldError(f"There is no model in {directory}; run `gramsld label` first.")
    content = read_versioned(file)
    is_format_1 = content["format"] == 1
    try:
        model_file = ModelFile.model_validate(_migrate_format_1(content) if is_format_1 else content)
    except ValidationError as error:
        problem = error.errors()[0]
        field_path = ".".join(map(str, problem["loc"]))
        raise GramsldError(f"{file} is damaged: {field_path or 'its content'}: {problem['msg']}.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise GramsldError(f"{file} is damaged: {error!r}.") from None
    family = model_file.parts.detector.architecture
    if not (family in FAMILIES or is_import_path(family)):
        raise GramsldError(f"{file} names an unknown detector: {family!r}.")
    if is_format_1 and family == "dinov2" and _has_prerelease_summary(directory):
        raise GramsldError(
            f"The model in {directory} was trained by a development version, on other encoder blocks, and would give "
            "wrong boxes; run `gramsld label` again."
        )
    return model_file


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Add the values that were constants in the code that wrote format 1."""
    parts = {
        name: part if name == "detector" else part | {"normalisation": IMAGENET}
        for name, part in content["parts"].items()
    }
    return {
        "branches": 2,
        **content,
        "format": 2,
        "rules": content["rules"] | {"same_object_iou": 0.5, "duplicate_iou": 0.7},
        "config": FORMAT_1_CONFIG,
        "parts": {"refiner": None, **parts},
    }


def _has_prerelease_summary(directory: Location) -> bool:
    """Detect a model older than the released encoder by its run's summary, whose rounds lack the key `scored`."""
    summary_file = directory.parent / "summary.json"
    if directory.name == "model" and summary_file.is_file():
        with suppress(ValueError, LookupError, TypeError):
            summary = json.loads(summary_file.read())
            return summary["format"] == 1 and "scored" not in summary["rounds"][0]
    return False
