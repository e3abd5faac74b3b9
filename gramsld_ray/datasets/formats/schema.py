"""Validation of the values in a label file, with errors that name their position."""

import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from gramsld_ray.data.messages import truncate_text
from gramsld_ray.errors import GramsldError

_PLACEHOLDERS = {"", "unspecified", "unknown", "undefined", "none", "null", "nan", "n/a", "na", "-", "?", "-1"}
_CAUSES = {
    "model_type": "should be an object",
    "string_pattern_mismatch": "should not be blank",
    "float_parsing": "should be a number such as 12.5",
}

_FAIL_FAST = Field(fail_fast=True)
"""Unlike `pydantic.FailFast`, this is hashable, which the adapter cache requires."""
_get_adapter: Any = cache(TypeAdapter)


def _convert_to_text(value: Any) -> Any:
    """Convert integers to strings, so that 7, 7.0 and "7" are one id."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if type(value) is int else value


def is_placeholder(value: Any) -> bool:
    """Whether `value` is what a tool writes for a field that has no value."""
    return value is None or (isinstance(value, str) and value.strip().lower() in _PLACEHOLDERS)


def _parse_flag(value: Any) -> Any:
    if is_placeholder(value):
        return False
    return value.strip().removesuffix(".0") if isinstance(value, str) else value


def _parse_side(value: Any) -> Any:
    return 0 if not value or is_placeholder(value) else value


Flag = Annotated[bool, BeforeValidator(_parse_flag)]
Text = Annotated[str, Field(pattern=r"\S"), BeforeValidator(_convert_to_text)]
Number = Annotated[float, Field(allow_inf_nan=False, ge=-1e9, le=1e9)]
Side = Annotated[float, Field(allow_inf_nan=False, ge=0, le=1e9), BeforeValidator(_parse_side)]
Point = tuple[Number, Number]


def validate_columns(model: type[BaseModel], document: Any, section: str, source_name: str) -> dict[str, list[Any]]:
    """Validate the list of objects `document[section]` column by column, and return the values of each field.

    This is much faster than building one `model` per object. Each default must equal the field's value for null.
    """
    entries = document.get(section) if isinstance(document, dict) else None
    if isinstance(entries, list) and set(map(type, entries)) <= {dict}:
        with suppress(ValidationError):
            keys = set().union(*entries)
            return {name: _validate_column(field, name, entries, keys) for name, field in model.model_fields.items()}
    # Repeat the validation object by object, which raises with the position of the first error.
    validate_field(_make_list_schema(model), document if isinstance(document, dict) else {}, section, source_name)
    raise AssertionError(f"{model.__name__} has a field that rejects null but has a default.")


def _validate_column(field: FieldInfo, name: str, entries: list[Any], keys: set[str]) -> list[Any]:
    if name not in keys and not field.is_required():
        return [field.default] * len(entries)
    values = [entry.get(name) for entry in entries]
    if (field.annotation is str or Text in get_args(field.annotation)) and set(map(type, values)) == {int}:
        return list(map(str, values))
    return _get_adapter(_make_list_schema(field.rebuild_annotation())).validate_python(values)


def _make_list_schema(item_schema: Any) -> Any:
    return Annotated[list[item_schema], _FAIL_FAST]


def validate_model[Model: BaseModel](model: type[Model], value: Any, position: str) -> Model:
    """Return `value` as a `model`. Errors begin with `position`, the file and the entry in it."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise make_validation_error(error, position) from None


def validate_field(schema: Any, document: Mapping[str, Any], key: str, position: str) -> Any:
    """Return the required value `document[key]` as the type `schema`."""
    if key not in document:
        raise GramsldError(f"{position}: `{key}` is missing.")
    try:
        return _get_adapter(schema).validate_python(document[key])
    except ValidationError as error:
        raise make_validation_error(error, position, key) from None


def parse_numbers(document: Mapping[str, Any], keys: Iterable[str], position: str, optional: str = "") -> list[float]:
    """Return the numbers under `keys`, followed by the number under the key `optional`, which defaults to 0."""
    numbers = [validate_field(Number, document, key, position) for key in keys]
    if optional:
        numbers.append(0.0 if document.get(optional) is None else validate_field(Number, document, optional, position))
    return numbers


def index_unique[T](values: Iterable[T], section: str, key: str, source_name: str) -> dict[T, int]:
    """Map each value of the field `key` to its index in `section`. Raise if a value other than None repeats."""
    indices: dict[T, int] = {}
    for index, value in enumerate(values):
        if indices.setdefault(value, index) != index and value is not None:
            entries = f"`{section}[{indices[value]}]` and `{section}[{index}]`"
            raise GramsldError(f"{source_name}: {entries} have the same {key}, {truncate_text(str(value))}.")
    return indices


def make_validation_error(error: ValidationError, position: str, key: str = "", offset: int = 0) -> GramsldError:
    """Describe the first problem in the value under `key`. `offset` is added to the index in a batch of a list."""
    first = error.errors()[0]
    keys = (int(first["loc"][0]) + offset, *first["loc"][1:]) if offset else first["loc"]
    path = (key + "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in keys)).lstrip(".")
    subject = f"{position}: `{path}`" if path else position
    if first["type"] == "missing":
        return GramsldError(f"{subject} is missing.")
    cause = _CAUSES.get(first["type"], first["msg"].removeprefix("Input "))
    return GramsldError(f"{subject} {cause}, but is {reprlib.repr(first['input'])}.")
