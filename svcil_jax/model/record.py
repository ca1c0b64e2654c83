"""Operations that need only a model's JSON record. This module does not import JAX."""

import os
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from svcil_jax.config.fields import Settings
from svcil_jax.errors import InputError, resolve_local_path
from svcil_jax.model.labels import Label, find_label_indices, parse_label, resolve_target_label
from svcil_jax.runtime.cluster import run_on_primary_process
from svcil_jax.storage.migrations import migrate_model_record
from svcil_jax.storage.store import Store, count_tree_bytes

type PathLike = str | os.PathLike[str]


class _ModelStore(Store):
    def parse_record(self, content: bytes) -> dict[str, Any]:
        return migrate_model_record(super().parse_record(content))


def get_model_store(path: PathLike) -> Store:
    """Return the store of the model directory `path`, which migrates the records that it reads."""
    return _ModelStore(resolve_local_path(path).resolve(), "model")


def get_checkpoint_directory(model_directory: Path) -> Path:
    """Return the directory of the checkpoints of a model's unfinished operation."""
    return model_directory.with_name(f"{model_directory.name}.svcil-checkpoints")


def create_history_entry(operation: str, class_count: int, seconds: float) -> dict[str, Any]:
    """Return the history entry of an `operation` that ends now with `class_count` classes."""
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"operation": operation, "date": date, "classes": class_count, "seconds": seconds}


def check_vacant(store: Store) -> None:
    """Raise InputError unless the directory of `store` is missing or empty."""
    store.check_ownership()
    if store.exists():
        raise InputError(f"{store.path} holds a model already. Use `open`, or another path.")


def create_model(store: Store, settings: Settings, install_assets: Callable[[Path], None]) -> None:
    """Store a model that has no class.

    Args:
        store: The model's store.
        settings: Its effective settings.
        install_assets: Receives the assets directory, and copies files into it.

    Raises:
        InputError: If the directory is in use.
    """
    with store.acquire_write_lock():
        check_vacant(store)
        store.remove()  # A killed writer may have left assets.
        run_on_primary_process(install_assets)(store.assets_directory)
        record = {"kind": settings["kind"], "config": dict(settings), "image_shape": None}
        store.commit(record | {"classes": [], "history": [], "memory_bytes": 0}, {})


@run_on_primary_process
def discard_if_blank(path: PathLike, *, keep_directory: bool) -> None:
    """Delete the model in `path` unless it has learned something. This undoes `create_model`."""
    store = get_model_store(path)
    with store.acquire_write_lock():
        if store.exists() and store.read()["history"]:
            return
        store.remove()
        if not keep_directory:
            shutil.rmtree(store.path)


def read_model_info(path: PathLike) -> dict[str, Any]:
    """Return the object that `svcil info --json` prints for the model in `path`.

    Raises:
        InputError: If the model is missing or truncated.
    """
    store = get_model_store(path)
    record = store.read_verified_record()
    if "memory_bytes" not in record:  # Format 1 did not record it.
        record, arrays = store.load()
        record["memory_bytes"] = count_tree_bytes(arrays | {"weights": {}})
    classes = set(record["classes"])
    return {
        **{name: record[name] for name in ("kind", "classes", "memory_bytes", "format", "config")},
        "images": record.get("images", [0] * len(classes)),
        "forgotten": [label for label in record.get("labels", []) if label not in classes],
        "calibration": record.get("calibration"),
        "history": [{"operation": None, "date": None} | entry for entry in record["history"]],
    }


@run_on_primary_process
def rename_class(path: PathLike, old_label: Label, new_label: Label) -> None:
    """Change a label of the model in `path` from `old_label` to `new_label`.

    Raises:
        InputError: If `old_label` is unknown, or `new_label` is empty or in use.
    """
    store = get_model_store(path)
    store.read()  # Taking the lock would create a missing model's directory.
    with store.acquire_write_lock():
        record = store.read_verified_record()
        labels = record.get("labels", record["classes"])
        (index,) = find_label_indices([old_label], labels)
        other_labels = labels[:index] + labels[index + 1 :]
        parsed = parse_label(labels, new_label) if isinstance(new_label, str) else new_label
        if (parsed := resolve_target_label(other_labels, parsed)) in other_labels:
            cause = "the model has that label already"
            raise InputError(f"A class cannot be renamed to {new_label!r}: {cause}.")
        renamed = {
            name: [parsed if label == labels[index] else label for label in record[name]]
            for name in record.keys() & {"classes", "labels"}
        }
        entry = create_history_entry("rename", len(record["classes"]), 0)
        store.write(record | renamed | {"history": [*record["history"], entry]})
