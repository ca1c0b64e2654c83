"""Building and writing the report of either kind of run."""

from collections.abc import Sequence
from pathlib import Path

from svcil_jax.experiment.results import FinishedRun
from svcil_jax.reporting.classification.published import PublishedResult
from svcil_jax.reporting.generation.report import build_generation_report, write_figures
from svcil_jax.reporting.page import Report


def build_report(
    runs: Sequence[FinishedRun],
    *,
    published: Sequence[PublishedResult] = (),
    include_images: bool = False,
) -> Report:
    """Build the report of finished runs.

    Args:
        runs: Runs of one kind.
        published: Extra rows for a classifier's tables.
        include_images: Whether to embed a classifier's stored training images.

    Returns:
        The report.

    Raises:
        InputError: If a published row matches several protocols.
    """
    if runs[0].results["kind"] == "generator":
        return build_generation_report(runs)
    # Importing Matplotlib is slow, and a finished run does not need it.
    from svcil_jax.reporting.classification.report import build_classification_report

    return build_classification_report(runs, published, include_images=include_images)


def write_report(output_directory: Path, runs: Sequence[FinishedRun]) -> None:
    """Write report.html, and a generator's figures, for the `runs` in `output_directory`."""
    if runs[0].results["kind"] == "generator":
        write_figures(output_directory, runs)
    build_report(runs).write_html(output_directory / "report.html")
