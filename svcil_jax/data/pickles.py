"""Extraction of the literals in a pickle, by parsing its opcodes and executing none."""

import pickletools
from collections.abc import Collection
from pathlib import Path

# A pickled NumPy array refers to these. They are compared as strings and never imported.
_ARRAY_GLOBALS = {"numpy.core.multiarray _reconstruct", "numpy ndarray", "numpy dtype"}
_IMPORT_OPCODES = {"GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"}
_BOOLEAN_OPCODES = {"NEWTRUE": True, "NEWFALSE": False}
_LITERAL_TYPE_NAMES = {"int", "int_or_bool", "bytes_or_str", "str"}


def read_literals(path: Path, keys: Collection[str]) -> dict[str, list[int | str]]:
    """Read the integers and strings that follow each key of a pickled Python 2 dictionary.

    Args:
        path: The pickle file.
        keys: All the keys of the dictionary. Each ends the previous key's value.

    Returns:
        The flattened literals of each key's value. Byte strings are decoded as Latin-1.

    Raises:
        ValueError: If the file is not a pickle, or refers to anything but a NumPy array.
    """
    literals_by_key: dict[str, list[int | str]] = {}
    literals: list[int | str] = []
    # From bytes, so that a false length field cannot allocate more than the file's size.
    for opcode, argument, _ in pickletools.genops(path.read_bytes()):
        if opcode.name in _IMPORT_OPCODES and argument not in _ARRAY_GLOBALS:
            raise ValueError(
                "the pickle may refer only to a NumPy array, but imports "
                f"{argument or opcode.name!r:.80}; nothing in it was executed"
            )
        if opcode.name in _BOOLEAN_OPCODES:
            literals.append(_BOOLEAN_OPCODES[opcode.name])
        elif argument is not None and {t.name for t in opcode.stack_after} & _LITERAL_TYPE_NAMES:
            if argument in keys:
                literals = literals_by_key[argument] = []
            else:
                literals.append(argument)
    return literals_by_key
