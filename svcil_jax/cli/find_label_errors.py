"""The `svcil find-label-errors` command."""

from argparse import Namespace

from svcil_jax.classifier.model import Classifier
from svcil_jax.cli import output, progress


def run(arguments: Namespace) -> None:
    """Print the samples of `arguments.model` that may be mislabelled, the most suspicious first."""
    model = Classifier.open(arguments.model)
    with progress.show_progress() as monitor:
        suspects = model.find_label_errors(arguments.images, monitor=monitor)
    columns = ["id", "label", "suggested_label", *(["path"] if arguments.images else []), "score"]
    if suspects or arguments.format != "table":
        output.print_records(
            suspects, columns, arguments.format, text_column_count=len(columns) - 1
        )
    else:
        print("Every sample scores highest under its own label.")
