"""The stored schema of the annotation store: one model per kind of entry file."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter, model_validator

from gramsld_ray.runs.directory import FORMAT_VERSION

Origin = Literal["file", "edit", "migration", "benchmark"]
Box = tuple[float, float, float, float, int, bool]
"""x1, y1, x2 and y2 in upright pixels, a class index, and whether the box is an ignore region."""


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ImageReference(Schema):
    name: str
    size_wh: tuple[PositiveInt, PositiveInt]
    content_hash: str
    """Empty if the image file was unavailable; then `name` and `size_wh` identify the image."""
    byte_count: int
    """The size of the image or video file. It limits the search for a moved file."""


class ImageLabel(ImageReference):
    boxes: list[Box]


class BaseEntry(Schema):
    format: int = FORMAT_VERSION
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))


class LabelsEntry(BaseEntry):
    """Complete labels for one or more images."""

    kind: Literal["labels"] = "labels"
    source: str
    origin: Origin
    """A `file` label that repeats an earlier label of its image has no effect. An `edit` always applies."""
    digest: str = ""
    source_modified_ns: int = 0
    predates_migration: bool = False
    """The file is older than the labels.json that the store was migrated from, so that takes precedence."""
    classes: list[str]
    images: list[ImageLabel]

    @model_validator(mode="after")
    def check_class_indices(self) -> Self:
        if {box[4] for image in self.images for box in image.boxes} - set(range(len(self.classes))):
            raise ValueError("a box has a class index outside `classes`")
        return self


class ObjectEntry(BaseEntry):
    """An answer for one object. It does not make the image a fully labelled one."""

    kind: Literal["object"] = "object"
    source: str
    image: ImageReference
    xyxy: tuple[float, float, float, float]
    class_name: str | None
    """None rejects the box."""


class ClassEntry(BaseEntry):
    kind: Literal["class"] = "class"
    operation: Literal["add", "remove", "rename", "merge"]
    name: str
    target: str = ""
    """The new name for `rename`; the class that absorbs `name` for `merge`."""


class WithdrawalEntry(BaseEntry):
    """Disables earlier entries, or enables them again at their original position."""

    kind: Literal["withdraw", "restore"]
    entry_ids: list[str]


Entry = LabelsEntry | ObjectEntry | ClassEntry | WithdrawalEntry
ENTRY_ADAPTER: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])
