"""Removal of what an experiment cached beside its model, after the user's `forget`."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from svcil_jax.runtime.cluster import run_on_primary_process
from svcil_jax.storage.directory import ManagedDirectory

STAGES_DIRECTORY, FIGURES_DIRECTORY = "stages", "figures"
STAGE_PATTERN = f"{STAGES_DIRECTORY}/{'[0-9a-f]' * 32}"
SAMPLES_FIGURE = f"{FIGURES_DIRECTORY}/samples.png"
# The sections of a report that show a class's images, in this release and in earlier ones.
_IMAGE_SECTION = re.compile(rb"<h2>(Images in memory|Samples)</h2>")

_preserving_caches = ContextVar("preserving_caches", default=False)


@contextmanager
def preserve_run_caches() -> Iterator[None]:
    """Disable `clear_run_caches`, for a `forget` that is a task of the running experiment."""
    with _preserving_caches.set(True):
        yield


@run_on_primary_process
def clear_run_caches(model_directory: Path) -> None:
    """Delete the caches and class images that a run, and its sweep, wrote for a model.

    These are the stages, a generator's samples, and reports that embed images of classes. Results
    and the user's files are preserved.

    Args:
        model_directory: The model that has forgotten a class. Outside a run, nothing is deleted.
    """
    run_directory = model_directory.parent
    is_in_run = model_directory.name == "model" and ManagedDirectory(run_directory, "run").exists()
    if _preserving_caches.get() or not is_in_run:
        return
    _clear_directory(run_directory)
    if ManagedDirectory(run_directory.parent, "sweep").exists():
        _clear_directory(run_directory.parent)


def _clear_directory(directory: Path) -> None:
    for stage in sorted(directory.glob(STAGE_PATTERN)):
        shutil.rmtree(stage)
    (directory / SAMPLES_FIGURE).unlink(missing_ok=True)
    report = directory / "report.html"
    if report.is_file() and _IMAGE_SECTION.search(report.read_bytes()):
        report.unlink()
