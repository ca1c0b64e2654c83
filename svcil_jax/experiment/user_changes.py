"""Detection of what a user added to a run, which restarting the run must not delete."""

import re
from collections.abc import Iterator
from pathlib import Path

from svcil_jax.errors import format_list
from svcil_jax.experiment.base import Experiment
from svcil_jax.experiment.results import RESULTS_FILE_NAME
from svcil_jax.storage.directory import ManagedDirectory, Record
from svcil_jax.storage.migrations import infer_run_classes

_ORBAX_FILE = (
    r"(_CHECKPOINT_METADATA|_METADATA|_sharding|commit_success\.txt|array_metadatas/process_\d+"
    r"|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32})(\.__lock)?)"
)
_STORE_FILE = rf"(svcil-\w+\.json|\.svcil-(lock|draft)|arrays-\d+(\.orbax-[\w-]+)?/{_ORBAX_FILE})"
_BACKBONE_FILE = r"((preprocessor_)?config\.json|[^/]+\.safetensors(\.index\.json)?)"
# The files that any release writes, relative to a run or a sweep.
_GENERATED_FILE = re.compile(
    rf"model/{_STORE_FILE}"
    rf"|model/svcil-backbone/{_BACKBONE_FILE}"
    rf"|(stages|model\.svcil-checkpoints)/[0-9a-f]{{32}}/{_STORE_FILE}"
    r"|tensorboard/events\.out\.tfevents\.[^/]+"
    r"|.*/\.DS_Store"
)


def find_user_files(directory: Path, targets: list[Path]) -> list[Path]:
    """List the files inside `targets` that no run writes.

    Args:
        directory: A run or a sweep.
        targets: The entries of `directory` that are to be deleted.

    Returns:
        The user's files and symbolic links.
    """
    user_files = [target for target in targets if target.is_symlink()]
    for target in targets:
        if target.is_dir(follow_symlinks=False):
            user_files += [
                path
                for path in _walk_files(target)
                if not _GENERATED_FILE.fullmatch(path.relative_to(directory).as_posix())
            ]
    return sorted(user_files)


def describe_model_change(directory: Path, record: Record, experiment: Experiment) -> str | None:
    """Describe what `learn`, `forget` or `rename` did to a run's model outside the run.

    Args:
        directory: The run.
        record: The content of its svcil-run.json.
        experiment: The experiment that replaces it. It supplies the expected classes for an
            unfinished run of a release that did not record them.

    Returns:
        The change, or None if the model is unchanged, empty or missing.
    """
    store = ManagedDirectory(directory / "model", "model")
    model_record = store.read() if store.exists() else {}
    operations = [entry.get("operation") for entry in model_record.get("history", [])]
    if not (operation_count := len(operations) - operations.count("rename")):
        return None
    labels, task_count = model_record["classes"], len(record.get("tasks", []))
    results_path = directory / RESULTS_FILE_NAME
    if operation_count == task_count:
        run_labels = infer_run_classes(record, labels, results_path, experiment.dataset.names)
        new_labels = [label for label in labels if label not in run_labels] or labels
        return None if labels == run_labels else f"renamed classes ({format_list(new_labels)})"
    if operation_count == task_count + 1 and not results_path.exists():
        # The run may have been interrupted between a task and its evaluation.
        pending_labels = record.get("pending_classes", experiment.get_labels_after(operation_count))
        if pending_labels is not None and set(pending_labels) == set(labels):
            return None
    return (
        f"a learn or forget from outside the run (it has {operation_count} operations, the run "
        f"{task_count}; its latest classes are {format_list(labels[::-1]) or 'none'})"
    )


def _walk_files(directory: Path) -> Iterator[Path]:
    for path in directory.iterdir():
        if path.is_dir(follow_symlinks=False):
            yield from _walk_files(path)
        else:
            yield path
