"""YAML parsing with bounded depth and size, and without duplicate keys."""

from typing import BinaryIO, ClassVar

import yaml

from svcil_jax.config.fields import MAX_NESTING_DEPTH
from svcil_jax.errors import InputError, escape_text

MAX_EXPANDED_CHARACTERS = 200_000


def parse_yaml(source: str | BinaryIO, source_name: str) -> object:
    """Parse one YAML document. Scalars other than null stay strings.

    Args:
        source: The text, or an open binary file.
        source_name: The file or option, for error messages.

    Returns:
        Nested dicts, lists and strings.

    Raises:
        InputError: If the document is invalid, repeats a key, contains itself or exceeds a limit.
    """
    try:
        return yaml.load(source, _Loader)
    except _LimitError as error:
        raise InputError(f"{source_name}, {error}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source_name} is not valid YAML in UTF-8: {error}") from None


class _LimitError(Exception):
    """The document is recursive, too deep or too large."""


class _Loader(yaml.SafeLoader):
    """Leaves scalars as strings for the field's type to parse: YAML misreads 1e-3 and 010."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        prefix: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for prefix, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, source: str | BinaryIO) -> None:
        super().__init__(source)
        # An alias counts as a copy of its target, which is what later traversals see.
        self._depth = self._max_depth = self._character_count = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # (characters, height) of each node

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._extents:
                raise _LimitError(
                    f"line {line}: the alias *{event.anchor} is inside its own anchor. Remove it."
                )
            self._add_extent(*self._extents[node], line)
            return node
        start_count, outer_max_depth = self._character_count, self._max_depth
        self._max_depth = 0
        self._add_extent(len(getattr(event, "value", "")) or 1, 1, line)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._extents[node] = self._character_count - start_count, self._max_depth - self._depth
        self._max_depth = max(self._max_depth, outer_max_depth)
        return node

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = set()
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode):
                if key_node.value in keys:  # PyYAML would silently keep the last.
                    problem = f"{escape_text(key_node.value)} is given twice"
                    raise yaml.MarkedYAMLError(problem, key_node.start_mark)
                keys.add(key_node.value)
        return node

    def _add_extent(self, character_count: int, height: int, line: int) -> None:
        self._character_count += character_count
        self._max_depth = max(self._max_depth, self._depth + height)
        if self._max_depth > MAX_NESTING_DEPTH:
            raise _LimitError(
                f"line {line}: the nesting exceeds the limit of {MAX_NESTING_DEPTH} levels. "
                "Give each key a value or a list of values."
            )
        if self._character_count > MAX_EXPANDED_CHARACTERS:
            raise _LimitError(
                f"line {line}: the keys and values exceed the limit of "
                f"{MAX_EXPANDED_CHARACTERS:,} characters, with aliases expanded. Shorten them."
            )
