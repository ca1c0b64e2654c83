"""The sequence of `learn` and `forget` operations of an experiment on a generator."""

import re
from dataclasses import dataclass

from svcil_jax.errors import InputError
from svcil_jax.experiment.config import ReplacementConfig


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One task. Classes are sorted indices into the data set's names.

    Attributes:
        action: "learn" or "forget".
        classes: The classes that it learns or forgets.
        known: The classes that the model should generate afterwards.
        forgotten: The classes that the model has learned, and should no longer generate.
    """

    action: str
    classes: list[int]
    known: list[int]
    forgotten: list[int]


def plan_operations(config: ReplacementConfig, class_count: int) -> list[Operation]:
    """List the operations of a protocol.

    Args:
        config: The protocol.
        class_count: The number of classes in the data set.

    Returns:
        The operations, in order.

    Raises:
        InputError: If an entry is malformed, a class is out of range, or an operation learns a
            known class or forgets an unknown one.
    """
    known: set[int] = set()
    seen: set[int] = set()
    operations = []
    for action, classes in _parse_protocol(config, class_count):
        if invalid := classes & known if action == "learn" else classes - known:
            state = "known already" if action == "learn" else "not known at that point"
            raise InputError(
                f"protocol.sequence would {action} class {min(invalid)}, which is {state}."
            )
        known, seen = known ^ classes, seen | classes
        forgotten = sorted(seen - known)
        operations.append(
            Operation(
                action=action, classes=sorted(classes), known=sorted(known), forgotten=forgotten
            )
        )
    return operations


def _parse_protocol(config: ReplacementConfig, class_count: int) -> list[tuple[str, set[int]]]:
    def validate_classes(key: str, *classes: int) -> set[int]:
        if (index := max(classes)) >= class_count:
            raise InputError(f"{key} has class {index}, but the last is {class_count - 1}.")
        return set(classes)

    if config.sequence is None:
        old = validate_classes("protocol.forget", config.forget)
        new = validate_classes("protocol.learn", config.learn)
        if old == new:
            raise InputError(
                f"protocol.forget and protocol.learn are both {config.learn}. Change one."
            )
        return [("learn", set(range(class_count)) - new), ("forget", old), ("learn", new)]
    entries = []
    for entry in config.sequence or [""]:
        if not re.fullmatch(r"(learn|forget)( +[0-9]{1,9})+", entry):
            raise InputError(
                f"protocol.sequence has {entry!r}. Write each entry like `learn 0 1` or `forget 0`."
            )
        action, *indices = entry.split()
        entries.append((action, validate_classes("protocol.sequence", *map(int, indices))))
    return entries
