"""The `svcil export` command."""

import sys
from argparse import Namespace

from rich.filesize import decimal

from svcil_jax.classifier.export_file import check_output_path
from svcil_jax.classifier.model import Classifier


def run(arguments: Namespace) -> None:
    """Export the classifier `arguments.model` to the file `arguments.out`."""
    check_output_path(arguments.out)  # Fail before the model is loaded.
    Classifier.open(arguments.model).export(arguments.out)
    print(f"Wrote {decimal(arguments.out.stat().st_size)} to {arguments.out}.", file=sys.stderr)
