"""`svcil report`: compare finished runs."""

from argparse import Namespace
from dataclasses import replace

from svcil_jax.cli import output
from svcil_jax.cli.progress import show_progress
from svcil_jax.errors import InputError, escape_text
from svcil_jax.experiment.results import describe_missing_runs, find_finished_runs
from svcil_jax.reporting import page, reports
from svcil_jax.reporting.classification.published import read_published_results


def run(arguments: Namespace) -> None:
    """Write the report of the runs in `arguments`, and print its main tables."""
    page.check_replaceable(arguments.out)
    published = [row for name in arguments.published for row in read_published_results(name)]
    with show_progress() as monitor:
        for warning in (missing := describe_missing_runs(arguments.runs)):
            monitor.notice(warning)
        runs, include_images = find_finished_runs(arguments.runs, monitor), arguments.include_images
        if include_images and runs[0].results["kind"] == "generator":
            raise InputError("--include-images has no effect: a generator stores none. Remove it.")
        if published and runs[0].results["kind"] == "generator":
            raise InputError("--published is for classifiers, but these are generators. Remove it.")
        report = reports.build_report(runs, published=published, include_images=include_images)
        for warning in report.warnings:
            monitor.notice(warning)
        report = replace(report, warnings=[*missing, *report.warnings])
        if arguments.figures:
            from svcil_jax.reporting.figure_files import write_figure_files  # It loads Matplotlib.

            write_figure_files(arguments.figures, report.figures)
            count = output.format_count(len(report.figures), "figure")
            monitor.notice(f"Wrote {count} to {arguments.figures}, as PDF and SVG.")
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        report.write_html(arguments.out)
        monitor.notice(f"The report is in {arguments.out}.")
    if arguments.format == "table":
        _print_tables(report)
    else:
        texts = {name.lower(): text for name, text in report.format_tables().items()}
        print(texts[arguments.format], end="")


def _print_tables(report: page.Report) -> None:
    for index, section in enumerate(report.tables):
        if len(report.tables) > 1:
            print(("\n" if index else "") + escape_text(section.title))
        header, *rows = section.table
        output.print_table([*map(str, header)], *rows)
        for footnote in section.footnotes:
            print(escape_text(footnote))
