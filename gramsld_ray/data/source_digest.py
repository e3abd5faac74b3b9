"""A digest of the installed code, so that no stored step is reused by code that might compute it differently."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def compute_source_digest(package_directory: Path = Path(__file__).parents[1]) -> str:
    """Changes with the content of any module of the package, and not with where it is installed."""
    hasher = hashlib.sha256()
    for file in sorted(package_directory.rglob("*.py")):
        hasher.update(hashlib.sha256(file.read_bytes()).digest())
    return hasher.hexdigest()
