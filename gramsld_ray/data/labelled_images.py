"""Images with their boxes."""

from dataclasses import dataclass, field

from gramsld_ray.data.detections import Detections


@dataclass(slots=True)
class LabelledImage:
    name: str
    size_wh: tuple[int, int]
    boxes: Detections
    status: str = "human"
    """human, confident or doubtful; empty for a detector's plain output."""


@dataclass
class Labels:
    classes: list[str]
    images: dict[str, LabelledImage]
    warnings: list[str] = field(default_factory=list)
    """Warning messages for the user."""
