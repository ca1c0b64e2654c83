"""The values of the keys own.NAME, whose types come from a method's defaults."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from svcil_jax.config.fields import MAX_NESTING_DEPTH, FiniteFloat, Settings, is_user_key
from svcil_jax.errors import InputError


def parse_user_values(settings: Settings, defaults: Settings) -> dict[str, Any]:
    """Convert the values of the keys own.NAME, which files and the command line give as text.

    Args:
        settings: Values by dotted key. Other keys are returned unchanged.
        defaults: A key's default decides its type, and a list's items that of all items if
            they have one type. An integer also accepts a fraction. With null or no default, the
            type is inferred.

    Returns:
        The settings, with JSON values for those keys. Every key accepts null.

    Raises:
        InputError: If a value does not have the type of its default, or is not a JSON value.
    """
    parsed = dict(settings)
    for key in filter(is_user_key, settings):
        try:
            parsed[key] = _parse_value(settings[key], defaults.get(key), MAX_NESTING_DEPTH)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Input ")
            raise InputError(f"{key} is {settings[key]!r}, but {reason}.") from None
        except RecursionError:
            limit = f"the limit of {MAX_NESTING_DEPTH} levels"
            raise InputError(f"{key} is nested deeper than {limit}. Flatten it.") from None
    return parsed


def _parse_value(value: Any, default: object, remaining_depth: int) -> object:
    if not remaining_depth:
        raise RecursionError
    if value is None:
        return None
    if default is None:
        default = _infer_default(value)
    match default:
        case bool() | str():
            return TypeAdapter(type(default)).validate_python(value)
        case list() | tuple():
            item_default = default[0] if len({*map(type, default)}) == 1 else None
            items = TypeAdapter(list).validate_python(value)
            return [_parse_value(item, item_default, remaining_depth - 1) for item in items]
        case Mapping():
            entries = TypeAdapter(dict[str, Any]).validate_python(value).items()
            return {name: _parse_value(item, None, remaining_depth - 1) for name, item in entries}
    number = TypeAdapter(FiniteFloat).validate_python(value)
    if isinstance(default, float) or not number.is_integer():
        return number
    with suppress(ValueError):  # A float would round a long integer.
        return int(value)
    return int(number)


def _infer_default(value: object) -> object:
    """Return a value of the type that `value` has, or that its text spells."""
    if isinstance(value, list | tuple):
        return []
    if not isinstance(value, str):
        return value
    if value in ("true", "false"):
        return False
    for number_type in int, FiniteFloat:
        with suppress(ValidationError):
            number = TypeAdapter(number_type).validate_python(value)
            return float(number) if "." in value else number
    return ""
