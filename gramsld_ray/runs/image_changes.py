"""Detects images that changed after `label` wrote their boxes to labels.json."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from gramsld_ray.data.messages import format_names
from gramsld_ray.data.storage import Location
from gramsld_ray.progress.reporter import Reporter
from gramsld_ray.runs.content import ContentHasher, parse_byte_count, read_fingerprints
from gramsld_ray.runs.directory import RunDirectory, read_table, write_table

_RECORD_PATH = "steps/labelled-images.parquet"
_NANOSECONDS_PER_SECOND = 10**9


@dataclass
class ImageChanges:
    replaced: set[str] = field(default_factory=set)
    deleted: set[str] = field(default_factory=set)
    unverified: set[str] = field(default_factory=set)
    """Same byte count, another modification time, and no recorded hash: a copy, or a replacement."""

    @property
    def excluded(self) -> set[str]:
        return self.replaced | self.deleted

    @property
    def warnings(self) -> list[str]:
        groups = {
            "were replaced after `label`, and are left out; run `gramsld label` again": self.replaced,
            "were deleted or moved after `label`": self.deleted,
            "have another modification time than at `label`; unless they were only copied, "
            "run `gramsld label` again": self.unverified,
        }
        groups = {text: names for text, names in groups.items() if names}
        return [f"{len(names)} images {text}: {format_names(sorted(names))}." for text, names in groups.items()]


def record_image_fingerprints(run: RunDirectory, fingerprints: Mapping[str, str], hashes: Mapping[str, str]) -> None:
    """`hashes` covers only the human-labelled images: hashing the pool would send all of it through the driver."""
    names, content_hashes = list(fingerprints), [hashes.get(name, "") for name in fingerprints]
    columns = {"name": names, "stamp": list(fingerprints.values()), "hash": content_hashes}
    write_table(run.root / _RECORD_PATH, pa.table(columns))


def find_image_changes(run: RunDirectory, directory: Location, names: Collection[str]) -> ImageChanges:
    """Compare `names` in `directory` with the last `label`. For a format 1 run, only deletions are detected."""
    fingerprints, file = read_fingerprints(directory, names), run.root / _RECORD_PATH
    changes, expected_hashes = ImageChanges(deleted=set(names) - fingerprints.keys()), {}
    columns = read_table(file).to_pydict().values() if file.is_file() else ()
    for name, recorded_fingerprint, recorded_hash in zip(*columns, strict=True):
        if (fingerprint := fingerprints.get(name, recorded_fingerprint)) == recorded_fingerprint:
            continue
        if parse_byte_count(fingerprint) != parse_byte_count(recorded_fingerprint):
            changes.replaced.add(name)
        elif recorded_hash:
            expected_hashes[name] = recorded_hash
        # An object store's listing and its metadata request state the time with different precision.
        elif directory.is_local or _parse_seconds(fingerprint) != _parse_seconds(recorded_fingerprint):
            changes.unverified.add(name)
    if expected_hashes:
        hasher = ContentHasher(run, Reporter(quiet=True))
        hashes = hasher.hash_images(directory, {name: fingerprints[name] for name in expected_hashes})
        changes.replaced |= {name for name, expected in expected_hashes.items() if hashes.get(name) != expected}
    return changes


def _parse_seconds(fingerprint: str) -> int:
    nanoseconds = fingerprint.partition("-")[2]
    return int(nanoseconds) // _NANOSECONDS_PER_SECOND if nanoseconds.isdigit() else 0
