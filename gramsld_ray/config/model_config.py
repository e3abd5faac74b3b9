"""The values, besides weights and `Thresholds`, that a model's output depends on. Reading them loads no torch.

model.json stores them all. No field has a default, so a stored model never follows a change of `DEFAULT_CONFIG`.
A value that only sets a tensor's shape stays in the code, since weights of another shape are refused.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

Fraction = Annotated[float, Field(ge=0, le=1)]
_Depth = Annotated[float, Field(gt=0, le=1)]


class StrictModel(BaseModel):
    """A field's alias is its stored key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )


class Normalisation(StrictModel):
    """A network's input is (RGB / 255 - mean) / std."""

    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class EncoderConfig(StrictModel):
    block_depths: tuple[_Depth, _Depth, _Depth]
    """Map i is the output of block ceil(depth × block count). The last classifies; the earlier two localise."""


class CandidateConfig(StrictModel):
    """An object becomes one box for each of its `class_count` best classes that score above `min_score`."""

    class_count: PositiveInt
    min_score: Fraction


class BranchConfig(StrictModel):
    map_count: int = Field(ge=1, le=2)
    """The number of the encoder's two earlier maps that the box head reads."""
    strip_count: PositiveInt
    box_scale: PositiveFloat
    """The classifier pools `strip_count` horizontal strips of the box, scaled by this about its centre."""


class DenseConfig(StrictModel):
    """The `dinov2` family."""

    branches: tuple[BranchConfig, BranchConfig]
    logit_scale: PositiveFloat
    half_size: PositiveFloat
    log_size_range: tuple[float, float]
    """A box's half side is `half_size` × exp(output clipped to this range), in cells."""
    min_quality: Fraction
    nms_iou: Fraction
    vote_iou: float = Field(ge=0, lt=1)
    free_overlap: Fraction
    overlap_penalty: float
    """Quality falls by this much per unit of IoU, above `free_overlap`, with a better box of the same class."""


class RefinerConfig(StrictModel):
    crop_side: int = Field(ge=16, le=1024)
    crop_context: PositiveFloat
    """A crop's width, in widths of its box."""
    max_decoded_pixels: PositiveInt
    min_quality: Fraction
    """Objects with a lower total score are passed through unrefined."""
    nms_iou: Fraction
    edge_prior_width: PositiveFloat
    appearance_logit_scale: float
    log_aspect_scale: float
    class_weight: Fraction
    """The ensemble weight of the refiner's classifier, against the detector's."""
    calibration_exponent: PositiveFloat


class RankLimit(StrictModel):
    """Limits only the low-score tail: the top `count` are kept, and so is any score from `exempt_score` up."""

    count: PositiveInt
    exempt_score: Fraction


class EndToEndConfig(StrictModel):
    """The end-to-end families."""

    min_score: Fraction
    nms_iou: Fraction
    before_nms: RankLimit
    after_nms: RankLimit
    proposal_nms_iou: Fraction
    proposals_before_nms: RankLimit
    proposals_after_nms: RankLimit
    delta_weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
    """The divisors of the x, y, width and height outputs."""
    anchor_cells: PositiveInt
    anchor_scales: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    anchor_ratios: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    ssd_anchor_ratios: tuple[PositiveInt, PositiveInt]
    roi_samples: PositiveInt
    """Samples along each side of a region's bin."""
    rfcn_offset_scale: float
    rfcn_vote_scale: float
    yolo_max_log_scale: Annotated[PositiveFloat, Field(alias="yolo_max_log_stretch")]


class ModelConfig(StrictModel):
    encoder: EncoderConfig
    candidates: CandidateConfig
    dense: DenseConfig
    refiner: RefinerConfig
    end_to_end: EndToEndConfig


# What a format 1 model.json implies. Never edit these: derive another `DEFAULT_CONFIG` from them.
FORMAT_1_CONFIG = ModelConfig(
    encoder=EncoderConfig(block_depths=(5 / 12, 10 / 12, 1)),
    candidates=CandidateConfig(class_count=3, min_score=0.02),
    dense=DenseConfig(
        branches=(
            BranchConfig(map_count=2, strip_count=3, box_scale=0.85),
            BranchConfig(map_count=1, strip_count=2, box_scale=0.6),
        ),
        logit_scale=30,
        half_size=1.5,
        log_size_range=(-3, 4),
        min_quality=0.05,
        nms_iou=0.55,
        vote_iou=0.7,
        free_overlap=0.15,
        overlap_penalty=1.2,
    ),
    refiner=RefinerConfig(
        crop_side=80,
        crop_context=1.4,
        max_decoded_pixels=2_000_000,
        min_quality=0.15,
        nms_iou=0.7,
        edge_prior_width=0.15,
        appearance_logit_scale=0.1,
        log_aspect_scale=3,
        class_weight=0.4,
        # Measured: with this exponent, the same ρ suits a branch's boxes and the final ones.
        calibration_exponent=0.75,
    ),
    end_to_end=EndToEndConfig(
        min_score=0.03,
        nms_iou=0.5,
        before_nms=RankLimit(count=1000, exempt_score=0.1),
        after_nms=RankLimit(count=100, exempt_score=0.1),
        proposal_nms_iou=0.7,
        proposals_before_nms=RankLimit(count=600, exempt_score=0.2),
        proposals_after_nms=RankLimit(count=128, exempt_score=0.2),
        delta_weights=(10, 10, 5, 5),
        anchor_cells=3,
        anchor_scales=(1, 2 ** (1 / 3), 2 ** (2 / 3)),
        anchor_ratios=(0.5, 1, 2),
        ssd_anchor_ratios=(2, 3),
        roi_samples=2,
        rfcn_offset_scale=0.1,
        # A vote is a mean over bins, and would otherwise grow too slowly for a short schedule.
        rfcn_vote_scale=5,
        yolo_max_log_scale=4,
    ),
)

DEFAULT_CONFIG = FORMAT_1_CONFIG
