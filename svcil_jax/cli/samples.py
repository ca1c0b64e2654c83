"""The `svcil samples` command."""

from argparse import Namespace

from svcil_jax.classifier.model import Classifier
from svcil_jax.cli import output


def run(arguments: Namespace) -> None:
    """Print the id and label of each sample of `arguments.classes`, or of all classes."""
    samples = Classifier.open(arguments.model).list_samples(*arguments.classes)
    output.print_records(samples, ["id", "label"], arguments.format, text_column_count=2)
