"""The report of one classifier run, or of a comparison of several."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from svcil_jax.classifier.task import ExemplarSet
from svcil_jax.errors import InputError
from svcil_jax.experiment.results import FinishedRun
from svcil_jax.reporting import audits
from svcil_jax.reporting.classification import comparison_figures, figures, tables
from svcil_jax.reporting.classification.groups import RunGroup, find_varying_keys, group_runs
from svcil_jax.reporting.classification.protocols import RunProtocol, format_protocol_titles
from svcil_jax.reporting.classification.published import PublishedResult
from svcil_jax.reporting.page import NamedFigure, Report, Section, build_settings_section
from svcil_jax.reporting.plots import render_figure
from svcil_jax.storage.store import Store

type _Figures = dict[str, NamedFigure]  # by caption

_MAX_PLOTTED_GROUPS = 30  # The table lists all groups.
_MAX_CLASSES, _MAX_EXEMPLARS = 50, 20  # in the figure of a memory


def build_classification_report(
    runs: Sequence[FinishedRun], published: Sequence[PublishedResult], *, include_images: bool
) -> Report:
    """Build a report with separate tables and figures for each protocol.

    Args:
        runs: The finished runs.
        published: Extra rows, for the tables of the protocols that they match.
        include_images: Whether to embed stored training images.

    Returns:
        The report.

    Raises:
        InputError: If a published row matches several protocols because it does not name one.
    """
    runs_by_protocol = defaultdict(list)
    for run in runs:
        runs_by_protocol[RunProtocol.from_run(run)].append(run)
    protocols, is_single = list(runs_by_protocol), len(runs_by_protocol) == 1
    _check_unambiguous(published, protocols)
    results_sections, sections, all_figures = [], [], []
    csv_rows: list[Sequence[object]] = [tables.CSV_HEADER]
    for protocol, title in zip(protocols, format_protocol_titles(protocols), strict=True):
        groups = group_runs(runs_by_protocol[protocol])
        matches = [result for result in published if result.matches_protocol(protocol)]
        table, footnotes = tables.build_group_table(groups, matches)
        note, suffix = _describe_results(groups, title), "" if is_single else f": {title}"
        results_sections.append(
            Section(f"Results{suffix}", note=note, table=table, footnotes=footnotes)
        )
        csv_rows += tables.build_csv_rows(groups, matches, title)
        for section, named_figures in _build_figure_sections(groups, protocol):
            images = {caption: render_figure(f) for caption, (_, f) in named_figures.items()}
            sections.append(replace(section, title=section.title + suffix, images=images))
            all_figures += [NamedFigure(n + suffix, f) for n, f in named_figures.values()]
    sections += audits.build_sections(runs)
    if include_images:
        sections.append(_build_memory_section(group_runs(runs)[:_MAX_PLOTTED_GROUPS]))
    warnings = []
    if published and not any(result.matches_protocol(p) for result in published for p in protocols):
        warnings.append("No published result has the data set and protocol of these runs.")
    return Report(
        title="Learning classes, task by task",
        tables=results_sections,
        csv_rows=csv_rows,
        sections=[*results_sections, *sections, build_settings_section(runs)],
        figures=all_figures,
        warnings=warnings,
    )


def _check_unambiguous(published: Sequence[PublishedResult], protocols: list[RunProtocol]) -> None:
    for result in published:
        titles = {protocol.title for protocol in protocols if result.matches_protocol(protocol)}
        if len(titles) > 1 and None in (result.data, result.base, result.increment, result.classes):
            raise InputError(
                f"The published row {result.method!r} matches several protocols: "
                f"{'; '.join(sorted(titles))}. Fill its columns data, classes, base and increment."
            )


def _build_figure_sections(
    groups: list[RunGroup], protocol: RunProtocol
) -> list[tuple[Section, _Figures]]:
    plotted, (first_run, *other_runs) = groups[:_MAX_PLOTTED_GROUPS], groups[0].runs
    figure = comparison_figures.plot_task_curves(plotted, "accuracy", "accuracy")
    curves = {"Accuracy on all classes so far": NamedFigure("accuracy", figure)}
    if protocol.shots:
        caption = "The harmonic mean of the base classes' accuracy and the new classes'"
        figure = comparison_figures.plot_task_curves(plotted, "harmonic_mean", "harmonic mean")
        curves[caption] = NamedFigure("harmonic mean", figure)
    task_table = [] if groups[1:] or other_runs else tables.build_task_table(first_run.results)
    costs = NamedFigure("costs", comparison_figures.plot_costs(plotted))
    matrices = {
        g.label: NamedFigure(f"matrices {g.label}", figures.plot_matrices(g)) for g in plotted
    }
    return [
        (Section("Accuracy by task", table=task_table), curves),
        (Section("Settings that vary"), _plot_sweeps(groups)),
        (Section("What it costs"), {"AVG against bytes and time": costs}),
        (Section("Tasks and classes"), matrices),
    ]


def _describe_results(groups: list[RunGroup], protocol_title: str) -> str:
    text = (
        f"{protocol_title}. Percentages, on {groups[0].runs[0].results['split']} images. AVG is "
        "the mean accuracy over the tasks, and LAST the final one. Harmonic is the harmonic mean "
        "of the base and the later classes' accuracies. Training seconds exclude compilation."
    )
    if any(len(group.runs) > 1 for group in groups):
        text += " ± and the bands are one standard deviation over seeds or class orders."
    if any(group.differences for group in groups):
        text += " A row that differs from most others is not a like-for-like comparison."
    if len(groups) > _MAX_PLOTTED_GROUPS:
        text += f" The figures have the best {_MAX_PLOTTED_GROUPS}."
    return text


def _plot_sweeps(groups: list[RunGroup]) -> _Figures:
    """Plot each method whose groups differ in one or two numeric keys, and in no other key."""
    plots = {}
    for method in dict.fromkeys(group.settings["method"] for group in groups):
        variants = [group for group in groups if group.settings["method"] == method]
        keys = find_varying_keys([group.settings for group in variants])
        value_types = {type(group.settings.get(key)) for group in variants for key in keys}
        if len(keys) in (1, 2) and value_types <= {int, float}:
            figure = NamedFigure(f"sweep {method}", figures.plot_sweep(variants, keys))
            plots[f"{method}: {' and '.join(keys)}"] = figure
    return plots


def _build_memory_section(groups: list[RunGroup]) -> Section:
    note = f"Up to {_MAX_EXEMPLARS} of each of the first {_MAX_CLASSES} classes, from one run."
    images = {group.label: png for group in groups if (png := _plot_memory(group.runs[0]))}
    return Section("Images in memory", note=note, images=images)


def _plot_memory(run: FinishedRun) -> bytes | None:
    if run.settings.get("memory.store") != "images":
        return None
    try:
        record, arrays = Store(run.directory / "model", "model").load()
    except InputError:  # Users delete the model of a run and keep its results.
        return None
    if not (exemplars := ExemplarSet.from_arrays(arrays.get("kept", {}))):
        return None
    images, labels = np.asarray(exemplars.images), record["classes"][:_MAX_CLASSES]
    return render_figure(figures.plot_exemplars(images, exemplars.labels, labels, _MAX_EXEMPLARS))
