"""The `svcil evaluate` command."""

import json
from argparse import Namespace

from svcil_jax.classifier.model import Classifier
from svcil_jax.cli import output, progress
from svcil_jax.errors import InputError, escape_text
from svcil_jax.model.encoders import format_unreadable
from svcil_jax.reporting.evaluation import tables


def run(arguments: Namespace) -> None:
    """Print the metrics of `arguments.model`, then raise InputError if an image is unreadable."""
    model = Classifier.open(arguments.model)
    if arguments.report:
        from svcil_jax.reporting import page  # The report's libraries are slow to import.
        from svcil_jax.reporting.evaluation.report import write_evaluation_report

        page.check_replaceable(arguments.report)
    with progress.show_progress() as monitor:
        metrics = model.evaluate(
            arguments.images,
            reject_below=arguments.reject_below,
            skip_unreadable=True,
            monitor=monitor,
        )
        if arguments.report:
            write_evaluation_report(metrics, arguments.report, model.config.backbone.value_range)
            monitor.notice(f"Wrote {escape_text(arguments.report)}.")
    if arguments.json:
        print(json.dumps(metrics))
    else:
        output.print_table(*tables.build_class_table(metrics))
        if confusions := tables.build_confusion_table(metrics, max_row_count=10):
            print()
            output.print_table(*confusions, text_column_count=2)
        print("", *tables.describe_metrics(metrics), sep="\n")
    if metrics["unreadable"]:
        raise InputError(format_unreadable(metrics["unreadable"]))
