"""Tables of the results of classifier runs."""

from collections.abc import Sequence

import numpy as np
from rich import filesize

from svcil_jax.experiment.results import Results
from svcil_jax.reporting.classification.groups import RunGroup, compute_std
from svcil_jax.reporting.classification.published import PublishedResult
from svcil_jax.reporting.markup import Rows, Table

_METRIC_TITLES = {
    "average_accuracy": "AVG",
    "last_accuracy": "LAST",
    "harmonic_mean": "harmonic",
    "forgetting": "forgetting",
    "backward_transfer": "BWT",
    "average_top5_accuracy": "AVG top-5",
    "last_top5_accuracy": "LAST top-5",
}
_SIZE_TITLES = {"memory_bytes": "memory", "parameter_bytes": "parameters"}
_TIME_TITLES = {"seconds": "seconds", "training_seconds": "training seconds"}
_COST_TITLES = _SIZE_TITLES | _TIME_TITLES
# Columns that later releases added are last, so that the others keep their positions.
_CSV_METRICS = [*list(_METRIC_TITLES)[:5], "memory_bytes", "seconds"]
_ADDED_CSV_METRICS = [key for key in _METRIC_TITLES | _COST_TITLES if key not in _CSV_METRICS]
CSV_HEADER = [
    *("method", "runs"),
    *(metric + suffix for metric in _CSV_METRICS for suffix in ("", "_sd")),
    "differs",
    *(metric + suffix for metric in _ADDED_CSV_METRICS for suffix in ("", "_sd")),
    *("protocol", "setting", "source"),
]


def build_task_table(results: Results) -> Table:
    """Build a table with a row for each task in a run's `results`."""
    titles = {"accuracy": f"{results['split']} accuracy"}
    if results.get("harmonic_mean") is not None:
        titles |= {"base_accuracy": "base", "new_accuracy": "new", "harmonic_mean": "harmonic"}
    table = [["task", "classes", *titles.values(), *_COST_TITLES.values()]]
    for number, task in enumerate(results["tasks"], start=1):
        table.append([str(number), str(task["classes"]), *_format_cells(task, titles)])
    return _remove_empty_columns(table)


def build_run_table(runs: dict[str, Results]) -> Table:
    """Build a table with a row for each of `runs`, which holds results by name."""
    rows = [[name, *_format_cells(results, _METRIC_TITLES)] for name, results in runs.items()]
    return _remove_empty_columns([["run", *_METRIC_TITLES.values(), *_COST_TITLES.values()], *rows])


def build_group_table(
    groups: list[RunGroup], published: Sequence[PublishedResult]
) -> tuple[Table, list[str]]:
    """Build the table of one protocol.

    Args:
        groups: The measured rows, which show means and standard deviations.
        published: The rows that follow them.

    Returns:
        The table, and the footnotes with the settings and sources of the published rows.
    """
    table = [["method", "runs", *_METRIC_TITLES.values(), *_COST_TITLES.values(), "differs in"]]
    for group in groups:
        cells = [_format_mean(group.get_values(metric)) for metric in _METRIC_TITLES]
        cells += _format_costs({key: group.get_values(key).mean() for key in _COST_TITLES}, ".0f")
        table.append([group.label, str(len(group.runs)), *cells, ", ".join(group.differences)])
    numbers: dict[str, int] = {}
    for result in published:
        text = f"{result.source}; {result.setting}" if result.setting else result.source
        label = f"{result.method} (published [{numbers.setdefault(text, len(numbers) + 1)}])"
        cells = [str(result.metrics.get(metric, "")) for metric in _METRIC_TITLES | _COST_TITLES]
        table.append([label, "", *cells, ""])
    footnotes = [f"[{number}] {text}" for text, number in numbers.items()]
    if footnotes:
        footnotes.insert(0, "Published rows are quoted from these sources, and were not run here.")
    return _remove_empty_columns(table), footnotes


def build_csv_rows(
    groups: list[RunGroup], published: Sequence[PublishedResult], protocol_title: str
) -> Rows:
    """Build the rows of `groups` and `published` as numbers, in the columns of `CSV_HEADER`."""
    rows: list[dict[str, object]] = []
    for group in groups:
        numbers = {}
        for metric in _METRIC_TITLES | _COST_TITLES:
            values = group.get_values(metric)
            numbers[metric] = values.mean()
            numbers[f"{metric}_sd"] = compute_std(values) if len(values) > 1 else np.nan
        cells = {
            key: round(float(value), 2) for key, value in numbers.items() if np.isfinite(value)
        }
        differs = " ".join(group.differences)
        rows.append({"method": group.label, "runs": len(group.runs), "differs": differs, **cells})
    for result in published:
        texts = {"setting": result.setting, "source": result.source}
        rows.append({"method": f"{result.method} (published)", **texts, **result.metrics})
    return [[(row | {"protocol": protocol_title}).get(key) for key in CSV_HEADER] for row in rows]


def _format_mean(values: np.ndarray) -> str:
    suffix = f" ± {compute_std(values):.1f}" if len(values) > 1 else ""
    return f"{values.mean():z.1f}{suffix}" if np.isfinite(values).all() else ""


def _format_cells(results: Results, titles: dict[str, str]) -> list[str]:
    cells = ["" if value is None else f"{value:z.2f}" for value in map(results.get, titles)]
    return cells + _format_costs(results, ".1f")


def _format_costs(results: Results, time_format: str) -> list[str]:
    """Format the cells of `_COST_TITLES`. Those that an earlier release lacks are empty."""

    def format_cost(key: str, value: float) -> str:
        return filesize.decimal(round(value)) if key in _SIZE_TITLES else format(value, time_format)

    costs = {key: results.get(key, np.nan) for key in _COST_TITLES}
    return [format_cost(key, value) if np.isfinite(value) else "" for key, value in costs.items()]


def _remove_empty_columns(table: Table) -> Table:
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]
