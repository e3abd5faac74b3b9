"""Validation of `min_score`, without importing torch."""

from gramsld_ray.errors import GramsldError


def check_min_score(min_score: float | None) -> None:
    if min_score is not None and not 0 <= min_score <= 1:
        raise GramsldError(f"The minimum score must be between 0 and 1, not {min_score}.")
