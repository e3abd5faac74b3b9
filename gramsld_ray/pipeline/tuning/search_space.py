"""Which values a search may try."""

from collections.abc import Mapping
from typing import Annotated, Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from gramsld_ray.config.settings import Settings, load_settings
from gramsld_ray.errors import GramsldError

DEFAULT_SPACE: dict[str, Any] = {
    # Trials with one α share the first training, the longest.
    "alpha": [0.0, 0.002, 0.02],
    "beta": {"low": 0.5, "high": 1.5},
    "delta_acc": {"low": 0.3, "high": 0.85},
    "delta_iou": {"low": 0.4, "high": 0.85},
    "rho": {"low": 0.3, "high": 0.8},
    "rho_co": {"low": 0.2, "high": 0.7},
}


class _Range(BaseModel):
    model_config = ConfigDict(extra="forbid")

    low: float
    high: float
    log: bool = False


_ENTRY: TypeAdapter[Any] = TypeAdapter(_Range | Annotated[list[float], Field(min_length=1)])


def build_distributions(space: Mapping[str, Any], starts: list[Settings]) -> dict[str, BaseDistribution]:
    """`space` has a list of choices or a range for each name. Each is widened to hold the values of `starts`."""
    if not space:
        raise GramsldError("The search space is empty.")
    return {name: _build_distribution(name, entry, starts) for name, entry in space.items()}


def _build_distribution(name: str, entry: Any, starts: list[Settings]) -> BaseDistribution:
    if name not in DEFAULT_SPACE:
        raise GramsldError(f"The search space names {name!r}; it can hold {', '.join(DEFAULT_SPACE)}.")
    try:
        parsed = _ENTRY.validate_python(entry)
    except ValidationError:
        raise GramsldError(f"The search space must give {name} a list of numbers, or `low` and `high`.") from None
    is_range = isinstance(parsed, _Range)
    values = [*((parsed.low, parsed.high) if is_range else parsed), *(getattr(start, name) for start in starts)]
    for value in values:
        load_settings(overrides={name: value})
    if not is_range:
        return CategoricalDistribution(sorted(set(values)))
    if parsed.low > parsed.high or (parsed.log and min(values) <= 0):
        raise GramsldError(f"In the search space, {name} needs low ≤ high and, with `log`, only values above 0.")
    return FloatDistribution(min(values), max(values), parsed.log)
