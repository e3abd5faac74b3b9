"""The location of a run's images, for the commands that are given only the run."""

import os

from gramsld_ray.data.storage import Location, PathLike, redact_credentials
from gramsld_ray.errors import GramsldError
from gramsld_ray.runs.directory import FORMAT_VERSION, RunDirectory, read_versioned, write_json

_RECORD = "steps/images.json"


def record_images(run: RunDirectory, images: PathLike) -> None:
    """Store `images` without credentials; a later command takes them from its environment."""
    text = os.fspath(images)
    text = redact_credentials(text) if "://" in text else Location.parse(text).path
    write_json(run.root / _RECORD, {"format": FORMAT_VERSION, "images": text})


def read_recorded_images(run: RunDirectory) -> str | None:
    """The recorded IMAGES argument, as a path or a URI without credentials."""
    return str(read_versioned(run.root / _RECORD)["images"]) if (run.root / _RECORD).is_file() else None


def resolve_images_directory(run: RunDirectory, images: PathLike | None = None) -> Location:
    """The directory that the run's image names are relative to: from `images` if given, or else as recorded."""
    if images is None and (images := read_recorded_images(run)) is None:
        raise GramsldError(f"{run.root} does not record where its images are; give them with --images.")
    location = Location.parse(images)
    if location.is_file():
        return location.parent
    if not location.is_directory():
        raise GramsldError(f"The run's images are not at {location}; give their directory with --images.")
    return location
