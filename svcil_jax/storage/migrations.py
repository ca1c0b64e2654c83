"""Migrations of the records that earlier releases stored. Arrays have never needed one."""

import json
from pathlib import Path

from svcil_jax.storage.directory import Record

# By method, the values of keys added in format 4 that reproduce the earlier predictions.
_FORMAT_3_SETTINGS: dict[str, dict[str, int]] = {
    "fecam": {"fecam.shrinkage_passes": 1, "fecam.off_diagonal": True},
    "pass": {"protoaug.temperature": 1},
}


def migrate_model_record(record: Record) -> Record:
    """Return a model's record with its settings converted to the keys of this release."""
    if record["format"] >= 7 or not (config := record.get("config")):
        return record
    # From format 7, `forget` trains new layers, which the settings of fine-tuning would not suit.
    if record["kind"] == "classifier":
        config = {key: value for key, value in config.items() if not key.startswith("forget.")}
    if record["format"] >= 5:
        return record | {"config": config}
    # From format 5, images under memory.bytes are compressed by default.
    if config.get("memory.bytes") and config.get("memory.store") == "images":
        config = config | {"memory.codec": "raw"}
    if record["format"] == 4:
        return record | {"config": config}
    method = config.get("method", "")
    # Up to format 2, svcil on a trained backbone was the paper's method with other settings.
    if record["format"] < 3 and (method, config.get("memory.store")) == ("svcil", "images"):
        config = config | {"method": "svcil_paper"}
    section = "vae" if record["kind"] == "generator" else "backbone"
    config = config | {f"{section}.resize": "center_crop"} | _FORMAT_3_SETTINGS.get(method, {})
    return record | {"config": config, "legacy_preprocessing": True}


def migrate_results(results: Record) -> Record:
    """Return a run's results with their `kind`, which the first release did not record."""
    return {"kind": "classifier"} | results


def infer_run_classes(
    record: Record, model_labels: list[str], results_path: Path, dataset_labels: list[str]
) -> list[str]:
    """Return the labels of a run's model after its last task, which early releases did not record.

    Args:
        record: The content of the run's svcil-run.json.
        model_labels: The model's current labels.
        results_path: The run's results.json, which exists only if the run has finished.
        dataset_labels: The labels that an unfinished run could have used.

    Returns:
        The recorded labels, or else those of `model_labels` that the run could have used.
    """
    if recorded_labels := record.get("model_classes"):
        return recorded_labels
    if results_path.exists():
        results = json.loads(results_path.read_bytes())
        dataset_labels = results.get("class_order") or list(results["tasks"][-1]["per_class"])
    return [label for label in model_labels if label in dataset_labels]
