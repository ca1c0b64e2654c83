"""Conversion between flat settings such as {"train.epochs": 3} and nested config dataclasses."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from typing import Annotated, Any, get_origin

from pydantic import Field, TypeAdapter, ValidationError

from svcil_jax.errors import InputError, find_closest_match

Settings = Mapping[str, Any]

MAX_NESTING_DEPTH = 32

PositiveInt = Annotated[int, Field(gt=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
UnitInterval = Annotated[FiniteFloat, Field(ge=0, le=1)]


def config_field[T](default: T, help_text: str) -> T:
    """Declare a dataclass field with a `default`, and the `help_text` that `--help` shows."""
    return dataclasses.field(default=default, metadata={"help": help_text})


def get_fields(config_class: type) -> dict[str, dataclasses.Field]:
    """Return the leaf fields of `config_class` by dotted key, except for free-form sections."""
    fields: dict[str, dataclasses.Field] = {}
    for field in dataclasses.fields(config_class):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            fields |= {f"{field.name}.{key}": leaf for key, leaf in get_fields(field.type).items()}
        elif get_origin(field.type) is not dict:
            fields[field.name] = field
    return fields


def is_valid_key(config_class: type, key: str) -> bool:
    """Return whether `config_class` has the field `key`, or accepts it in a section `own`."""
    if is_user_key(key):
        return any(field.name == "own" for field in dataclasses.fields(config_class))
    return key in _get_cached_keys(config_class)


def is_user_key(key: str) -> bool:
    """Return whether `key` has the form own.NAME, which is reserved for user-defined methods."""
    return key.startswith("own.") and key.removeprefix("own.").isidentifier()


def flatten_tree(tree: Settings, separator: str = ".") -> dict[str, Any]:
    """Convert {"a": {"b": 1}} to {"a.b": 1}.

    Args:
        tree: Nested mappings. Keys are converted to strings.
        separator: Joins the keys on the path to a leaf.

    Returns:
        The leaves by joined key, in depth-first order.

    Raises:
        InputError: If two entries have the same flat key, or if the mappings are nested deeper
            than `MAX_NESTING_DEPTH`.
    """
    flat: dict[str, object] = {}
    for path, value in _iterate_leaves(tree):
        if (key := separator.join(path)) in flat:
            raise InputError(f"Duplicate key {key}: got {flat[key]!r} and {value!r}. Remove one.")
        flat[key] = value
    return flat


def _iterate_leaves(tree: Settings, *path: str) -> Iterator[tuple[list[str], object]]:
    if len(path) >= MAX_NESTING_DEPTH:
        raise InputError(
            f"The key {path[0]} contains itself or is nested deeper than the limit of "
            f"{MAX_NESTING_DEPTH} levels. Give it a plain value."
        )
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, *path, str(name))
        else:
            yield [*path, str(name)], value


def unflatten_tree(flat: Settings, separator: str = ".") -> dict[str, Any]:
    """Convert {"a.b": 1} to {"a": {"b": 1}}, splitting the keys of `flat` at `separator`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf_name = key.split(separator)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf_name] = value
    return tree


def build_config[T](config_class: type[T], settings: Settings) -> T:
    """Build a validated config.

    Args:
        config_class: A dataclass of config fields and sections.
        settings: Values by dotted key. Omitted keys take their defaults.

    Returns:
        An instance of `config_class`.

    Raises:
        InputError: If a key is unknown, or a value violates its field's type or range.
    """
    for key in settings:
        if not is_valid_key(config_class, key):
            raise build_unknown_key_error(key, get_fields(config_class))
    try:
        return _get_adapter(config_class).validate_python(unflatten_tree(settings))
    except ValidationError as error:
        failures = [(".".join(map(str, item["loc"])), item["msg"]) for item in error.errors()]
        key = next(key for key in settings if f"{failures[0][0]}.".startswith(f"{key}."))
        # A union type fails once for each of its members.
        messages = [text.removeprefix("Input ") for path, text in failures if path.startswith(key)]
        reason = ", or ".join(dict.fromkeys(messages)).replace("tuple", "list")
        raise InputError(f"{key} is {settings[key]!r}, but {reason}.") from None


def build_unknown_key_error(key: str, valid_keys: Collection[str]) -> InputError:
    """Return the error for an unknown `key`, which suggests one of `valid_keys`."""
    if child := next((name for name in valid_keys if name.startswith(f"{key}.")), None):
        return InputError(f"{key} is a section and takes no value. Set a key, such as {child}.")
    # The same name in another section is a better suggestion than a similar spelling.
    same_leaf = [name for name in valid_keys if name.split(".")[-1] == key.split(".")[-1]]
    suggestion = find_closest_match(key, same_leaf or valid_keys)
    return InputError(f"Unknown key {key}. Did you mean {suggestion}?")


def dump_config(config: object) -> dict[str, Any]:
    """Return the values of `config` as JSON types, by dotted key."""
    return flatten_tree(_get_adapter(type(config)).dump_python(config, mode="json"))


def format_config_value(value: object) -> str:
    """Format a JSON `value` in the syntax of a config file."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_config_value, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


_get_cached_keys: Callable[[type], Collection[str]] = cache(get_fields)
_get_adapter: Callable[[type], TypeAdapter] = cache(TypeAdapter)
