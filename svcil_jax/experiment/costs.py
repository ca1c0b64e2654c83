"""What a task costs: stored bytes, and time without compilation."""

from pathlib import Path

from svcil_jax.classifier.model import Classifier
from svcil_jax.experiment.results import Results
from svcil_jax.model.base import Model
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.files import BackboneFiles
from svcil_jax.runtime.cluster import run_on_primary_process
from svcil_jax.runtime.devices import describe_devices
from svcil_jax.storage.store import Store


def measure_task_costs(model: Model, model_directory: Path, compile_seconds: float) -> Results:
    """Measure the costs of a model's latest operation.

    Args:
        model: The model after the operation.
        model_directory: Where it is stored.
        compile_seconds: The part of the operation's seconds that was compilation.

    Returns:
        "training_seconds", "memory_bytes", "parameter_bytes" and "device".
    """
    return {
        "training_seconds": max(model.history[-1]["seconds"] - compile_seconds, 0.0),
        "memory_bytes": model.memory_bytes,
        "parameter_bytes": _count_parameter_bytes(model, model_directory),
        "device": describe_devices(),
    }


def summarize_costs(tasks: list[Results]) -> Results:
    """Return the final sizes and the total times of `tasks`."""
    sizes = {key: tasks[-1][key] for key in ("memory_bytes", "parameter_bytes")}
    return sizes | {
        key: sum(task[key] for task in tasks) for key in ("seconds", "training_seconds")
    }


def _count_parameter_bytes(model: Model, model_directory: Path) -> int:
    if isinstance(model, Classifier) and model.config.backbone.frozen:
        store = Store(model_directory, "model")
        pretrained_bytes = _count_pretrained_bytes(model.config.backbone, store.assets_directory)
        return pretrained_bytes + model.weight_bytes
    return model.weight_bytes


@run_on_primary_process
def _count_pretrained_bytes(config: BackboneConfig, assets_directory: Path) -> int:
    name, revision = config.name, config.revision
    files = (
        BackboneFiles.find(name, revision) if revision else BackboneFiles(assets_directory, name)
    )
    return sum(path.stat().st_size for path in files.get_weight_paths())
