"""The tables that an experiment prints to standard output when it finishes."""

from svcil_jax.cli import output
from svcil_jax.experiment.results import Results
from svcil_jax.reporting import audits, markup
from svcil_jax.reporting.classification import tables as classification
from svcil_jax.reporting.generation import tables as generation


def print_run_tables(results: Results) -> None:
    """Print the tables of one run's `results`."""
    if results["kind"] == "generator":
        _print_tables(generation.build_class_table(results), generation.build_task_table(results))
    else:
        summary = classification.build_run_table({results["method"]: results})
        _print_tables(classification.build_task_table(results), summary)
    _print_tables(audits.build_run_table(results))


def print_sweep_tables(runs: dict[str, Results]) -> None:
    """Print the tables that compare `runs`, which holds results by name."""
    if next(iter(runs.values()))["kind"] == "generator":
        _print_tables(generation.build_run_table(runs), generation.build_paper_table(runs))
    else:
        _print_tables(classification.build_run_table(runs), audits.build_sweep_table(runs))


def _print_tables(*tables: markup.Table) -> None:
    for table in filter(None, tables):
        output.print_table(*table)
        print()
