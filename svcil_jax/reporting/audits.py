"""Tables of audits: of one model, or before and after a `forget` with a reference model."""

from collections.abc import Sequence

from svcil_jax.experiment.results import FinishedRun, Results
from svcil_jax.reporting.markup import Table
from svcil_jax.reporting.page import Section

AUDIT_NOTES = {
    "classifier": "Balanced accuracy in percent, at telling the class from the others. Chance is "
    "50, and a model that never saw the class is well above it too.",
    "generator": "How nearly the decoder can draw the class's images, as PSNR in decibels. Higher "
    "means that more is left, but a model that never saw the class can draw them roughly too.",
}
_METRIC_TITLES = {
    "other_accuracy": "accuracy on the other classes",
    "probe": "a probe on the features",
    "own_label": "under its own label",
    "other_labels": "under the other labels",
}
_COLUMN_TITLES = {"before": "before forget", "after": "after forget", "never": "never saw it"}


def build_audit_table(audits: dict[str, Results]) -> Table:
    """Build a table with a row for each metric, and a column for each of `audits` by title."""
    columns = [_collect_metrics(audit) for audit in audits.values()]
    longest_first = sorted(columns, key=len, reverse=True)
    names = dict.fromkeys(name for column in longest_first for name in column)
    rows = [[name, *(f"{c[name]:.2f}" if name in c else "" for c in columns)] for name in names]
    return [["measure", *audits], *rows]


def build_run_table(results: Results) -> Table:
    """Build the table of the audits in a run's `results`. It is empty if there are none."""
    if not (audit := results.get("audit")):
        return []
    return build_audit_table({title: audit[key] for key, title in _COLUMN_TITLES.items()})


def build_sweep_table(runs: dict[str, Results]) -> Table:
    """Join the audit tables of `runs`, which holds results by name. It is empty if none has one."""
    tables = {name: build_run_table(results) for name, results in runs.items()}
    rows = [[name, *row] for name, table in tables.items() for row in table[1:]]
    return [["run", "measure", *_COLUMN_TITLES.values()], *rows] if rows else []


def build_sections(runs: Sequence[FinishedRun]) -> list[Section]:
    """Build a report section for each of `runs` that has an audit."""
    sections = []
    for run in runs:
        if audit := run.results.get("audit"):
            title = f"What is left of {audit['class']}" + (f" ({run.name})" if runs[1:] else "")
            note = AUDIT_NOTES[run.results["kind"]]
            sections.append(Section(title, note=note, table=build_run_table(run.results)))
    return sections


def _collect_metrics(audit: Results) -> dict[str, float]:
    metrics = {title: audit[k] for k, title in _METRIC_TITLES.items() if audit.get(k) is not None}
    metrics |= {f"relearned from {n} images": v for n, v in audit["relearning"].items()}
    if "training_seconds" in audit:
        metrics["training seconds"] = audit["training_seconds"]
    return metrics
