"""The user-facing settings and their presets."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gramsld_ray.config.families import DINOV2_BACKBONE, FAMILIES, get_family_defaults, is_import_path
from gramsld_ray.data.storage import Location, PathLike
from gramsld_ray.errors import GramsldError

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "detector": "retinanet",
        "selection": "paper",
        "alpha": 1.0,
        "normalise_gram": False,
        "cooccurrence": "off",
        "ignore_doubtful": False,
        "relabel": False,
        "rare_class_quota": 0,
        "keep_best": False,
        "max_rounds": 7,
        "round_pool": None,
        "refine": False,
    },
    "cooccurrence": {
        "branches": 1,
        "alpha": 0.0,
        # With these two at 0, every image that keeps a box is pseudo-labelled.
        "beta": 0.0,
        "delta_acc": 0.0,
        "rho": 0.5,
        "rho_co": 0.3,
        "cooccurrence": "paper",
        "ignore_doubtful": False,
        "rare_class_quota": 0,
        "keep_best": False,
        "max_rounds": 1,
        "min_remaining": 0,
        "warm_start": False,
        "round_pool": None,
        "round_images": 1_000_000,
        "refine": False,
    },
}

_MAX_CONFIG_BYTES = 1 << 20


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    seed: int = Field(0, ge=0, lt=2**32, description="Seeds every random choice.")
    selection: Literal["features", "paper", "random"] = Field(
        "features", description="How key samples are selected and the pool is clustered."
    )
    empty_images: Literal["auto", "empty", "unlabelled"] = Field(
        "auto", description="The meaning of an image that a label file lists without boxes."
    )
    frames_per_second: float = Field(1.0, gt=0, le=240, description="How densely videos are sampled.")

    alpha: float = Field(0.002, ge=0, description="α: weight of the Gram loss; 0 disables it.")
    beta: float = Field(1.0, ge=0, description="β: an image needs β × its cluster's mean score.")
    delta_acc: float = Field(0.6, ge=0, lt=1, description="δ_acc: confidence at which a box counts.")
    delta_iou: float = Field(0.6, ge=0, lt=1, description="δ_iou: overlap at which two boxes agree.")
    rho: float = Field(0.5, ge=0, lt=1, description="ρ: confidence at which a box is kept by itself.")
    rho_co: float = Field(0.42, ge=0, lt=1, description="ρ_co: the same among boxes of other classes.")

    normalise_gram: bool = Field(True, description="Standardise the channels before the Gram matrix.")
    cooccurrence: Literal["smoothed", "paper", "off"] = Field(
        "smoothed", description="How the co-occurrence prior is built from the human labels."
    )
    cooccurrence_matrix: dict[str, dict[str, Annotated[float, Field(ge=0, le=1)]]] = Field(
        {}, description="Prior values from 0 to 1, as {context class: {class: value}}."
    )
    ignore_doubtful: bool = Field(True, description="Train on uncertain boxes as ignore regions.")
    relabel: bool = Field(True, description="Recompute pseudo-labels in every round.")
    rare_class_quota: int = Field(10, ge=0, description="Minimum pseudo-labelled images per class.")
    keep_best: bool = Field(True, description="Keep the round that fits the human labels best.")
    max_rounds: int = Field(1, ge=0, description="Maximum co-training rounds; 0 uses no pseudo-labels.")
    min_remaining: int = Field(10, ge=0, description="Stop when fewer pool images than this remain.")

    detector: str = Field("dinov2", description="The detector family, or a plug-in as module:Class.")
    branches: int = Field(2, ge=1, le=2, description="With 1, there is no Gram loss and no cross-check.")
    backbone: str = Field("", description="A timm name or a directory; null is the family's default.")
    frozen_backbone: str = Field(DINOV2_BACKBONE, description="The ViT that embeds images for an end-to-end family.")
    input_size: int | None = Field(
        None,
        ge=32,
        le=1024,
        description="Side of a square with the input's area, in pixels; null derives it from the boxes.",
    )
    views: int = Field(200, ge=0, description="Stored augmentations, over all labelled images.")
    flip: bool = Field(True, description="Flip and rotate; disable if orientation distinguishes classes.")
    steps: int = Field(200, ge=1, description="Training steps on human labels; scaled up above 50 images.")
    round_steps: int = Field(200, ge=1, description="Training steps in each co-training round.")
    warm_start: bool = Field(True, description="Resume from the last round; if false, retrain for `steps`.")
    batch_size: int = Field(8, ge=2, description="Images in a step, over all workers.")
    learning_rate: float = Field(2.5e-3, gt=0, description="Peak of the one-cycle schedule.")
    round_pool: int | None = Field(10_000, ge=1, description="Maximum pool images scored per round; null for all.")
    round_images: int = Field(600, ge=1, description="Maximum pseudo-labelled images trained on per round.")
    refine: bool = Field(True, description="Relocalise and reclassify boxes on crops.")
    refiner_backbone: str = Field("resnet18.a1_in1k", description="A timm convolutional network, or a directory.")
    refiner_steps: int = Field(360, ge=1, description="Refiner training steps; scaled up above 50 images.")
    folds: int = Field(3, ge=0, le=10, description="Cross-validation folds; 0 or 1 skips the estimate.")

    gpus: int | None = Field(None, ge=0, description="GPUs to use; null uses all, including those of autoscaling.")
    cache_gb: float = Field(20.0, ge=0, description="Size limit of the feature cache; the rest is recomputed.")
    train_workers: int | None = Field(None, ge=1, description="Ray Train workers; null follows the cluster.")
    pool_workers: int | None = Field(None, ge=1, description="Ray Data actors; null follows the cluster.")

    @model_validator(mode="before")
    @classmethod
    def _apply_family_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in values.items() if (name, value) != ("backbone", None)}
        return get_family_defaults(str(given.get("detector", cls.model_fields["detector"].default))) | given

    def get_values(self, *names: str) -> dict[str, Any]:
        """Return the settings `names`, such as for the digest of a stored step."""
        return {name: getattr(self, name) for name in names}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(), sort_keys=False, allow_unicode=True)


def load_settings(
    preset: str = "default", config: PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> Settings:
    """Merge the family's defaults, `preset`, the YAML file `config` and `overrides`, in increasing precedence."""
    if preset not in PRESETS:
        raise GramsldError(f"There is no preset {preset!r}; choose from {', '.join(PRESETS)}.")
    from_file = read_yaml(Location.parse(config)) if config is not None else {}
    overrides = overrides or {}
    values = {**PRESETS[preset], **_drop_family_defaults(from_file, overrides), **overrides}
    # YAML reads a bare `off` as false.
    if values.get("cooccurrence") is False:
        values["cooccurrence"] = "off"
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        location_text = "" if name in overrides else f" in {config}"
        if name not in Settings.model_fields:
            similar_names = difflib.get_close_matches(name, Settings.model_fields, n=1)
            hint = f"; did you mean {similar_names[0]}?" if similar_names else "."
            raise GramsldError(f"There is no setting {name!r}{location_text}{hint}") from None
        raise GramsldError(f"The setting {name}{location_text} is wrong: {problem['msg'].lower()}.") from None
    if settings.detector not in FAMILIES and not is_import_path(settings.detector):
        raise GramsldError(
            f"There is no detector {settings.detector!r}; choose from {', '.join(FAMILIES)}, or give module:Class."
        )
    return settings


def _drop_family_defaults(from_file: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """If `overrides` changes the detector, drop the file's values that are only its family's defaults."""
    if "detector" not in from_file or "detector" not in overrides or from_file["detector"] == overrides["detector"]:
        return from_file
    old, new = (Settings(detector=str(values["detector"])).model_dump() for values in (from_file, overrides))
    return {name: value for name, value in from_file.items() if not value == old.get(name) != new.get(name)}


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` strings, with each value as YAML."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise GramsldError(f"A setting is written key=value, not {pair!r}.")
        try:
            values[name.strip()] = yaml.safe_load(text)
        except (yaml.YAMLError, RecursionError):
            raise GramsldError(f"The value of {name} is not valid YAML: {text!r}.") from None
    return values


def read_yaml(file: Location) -> dict[str, Any]:
    if not file.is_file():
        raise GramsldError(f"The file {file} does not exist.")
    content = file.read()
    if len(content) > _MAX_CONFIG_BYTES:
        raise GramsldError(f"The file {file} is larger than {_MAX_CONFIG_BYTES >> 20} MiB.")
    try:
        values = yaml.safe_load(content) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise GramsldError(f"The file {file} is not YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(values, dict):
        raise GramsldError(f"The file {file} must hold lines of the form `name: value`.")
    return values
