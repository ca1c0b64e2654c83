"""The report of one generator run or of a comparison of several, and its figure files."""

import io
from collections.abc import Sequence
from pathlib import Path

from svcil_jax.experiment.results import FinishedRun, Results
from svcil_jax.model.run_caches import FIGURES_DIRECTORY, SAMPLES_FIGURE
from svcil_jax.reporting import audits
from svcil_jax.reporting.generation import tables
from svcil_jax.reporting.page import NamedFigure, Report, Section, build_settings_section
from svcil_jax.storage.directory import write_bytes

_MAX_SAMPLE_GRIDS = 48  # in one page; each run's report shows its grid
_PAPER_NOTE = (
    "The last three columns are from Tables 1 and 2 of Togo et al. (arXiv 2403.18258), "
    "whose judge is not ours. Runs that differ only in other keys are averaged."
)
_GAINS_NOTE = "Blue: forgetting by noise helped the new class. Red: it hurt. Black: not run."


def write_figures(output_directory: Path, runs: Sequence[FinishedRun]) -> None:
    """Write the figures of `runs` into the `output_directory` of a run or a sweep."""
    directory = output_directory / FIGURES_DIRECTORY
    results = {run.name: run.results for run in runs}
    directory.mkdir(exist_ok=True)
    if runs[0].directory == output_directory:
        write_bytes(output_directory / SAMPLES_FIGURE, _draw_samples(runs[0]))
    for plot in _plot_gains(results).values():
        write_bytes(directory / f"{plot.name}.png", _render_png(plot))
    if table := tables.build_paper_table(results):
        from svcil_jax.reporting.generation import figures  # Importing Matplotlib is slow.

        write_bytes(
            directory / "table.png", _render_png(NamedFigure("table", figures.plot_table(table)))
        )


def build_generation_report(runs: Sequence[FinishedRun]) -> Report:
    """Build the report of `runs`, with the sample grids in their directories."""
    results, first = {run.name: run.results for run in runs}, runs[0].results
    table, note = tables.build_run_table(results), _describe_scores(results)
    shows_grids, grids = len(runs) <= _MAX_SAMPLE_GRIDS, {}
    for run in runs:
        if shows_grids and (path := run.directory / SAMPLES_FIGURE).exists():
            grids[run.name or f"Samples of {first['method']}"] = path.read_bytes()
    plots = _plot_gains(results)
    heat_maps = {caption: _render_png(plot) for caption, plot in plots.items()}
    sections = [
        Section("Beside the paper", note=_PAPER_NOTE, table=tables.build_paper_table(results)),
        Section("What forgetting adds", note=_GAINS_NOTE, images=heat_maps),
        Section("Samples", images=grids),
        *audits.build_sections(runs),
    ]
    if len(runs) == 1:
        sections.insert(0, Section("Scores", note=note, table=tables.build_task_table(first)))
        class_table = tables.build_class_table(first)
        sections.append(Section("Classes", note="After the last task.", table=class_table))
    else:
        index = 0 if shows_grids else len(sections)  # A long table goes after the figures.
        sections.insert(index, Section("Runs", note=note, table=table))
    return Report(
        title="Forgetting and learning classes",
        tables=[Section("Runs", table=table)],
        csv_rows=table,
        sections=[*sections, build_settings_section(runs)],
        figures=[*plots.values()],
    )


def _draw_samples(run: FinishedRun) -> bytes:
    from svcil_jax.generator.grid import draw_sample_grid
    from svcil_jax.generator.model import Generator  # `svcil report` must not import JAX.

    roles = {label: entry["role"] for label, entry in run.results["tasks"][-1]["per_class"].items()}
    annotations = ["" if role == "retained" else role for role in roles.values()]
    samples, file = Generator.open(run.directory / "model").sample(roles, 12), io.BytesIO()
    draw_sample_grid(samples, list(roles), annotations).save(file, "png")
    return file.getvalue()


def _plot_gains(runs: dict[str, Results]) -> dict[str, NamedFigure]:
    """Plot the heat map of each data set and method, by caption."""
    plots = {}
    for (dataset, method), heat_map in tables.compute_gains(runs).items():
        from svcil_jax.reporting.generation import figures

        figure = figures.plot_gains(caption := f"{dataset}, {method}", *heat_map)
        plots[caption] = NamedFigure(f"gains-{dataset}-{method}", figure)
    return plots


def _render_png(plot: NamedFigure) -> bytes:
    from svcil_jax.reporting.plots import render_figure

    return render_figure(plot.figure)


def _describe_scores(runs: dict[str, Results]) -> str:
    accuracies = dict.fromkeys(
        f"{run['judge_accuracy']:.1%} of the real {run['split']} images of {run['data']}"
        for run in runs.values()
    )
    return (
        "A score is the mean probability that the judge gives a class over samples of it. Lower is "
        f"better for a forgotten class. The judge is right on {' and '.join(accuracies)}."
    )
