"""The `svcil relabel` command."""

from argparse import Namespace
from functools import partial

from svcil_jax.classifier.model import Classifier
from svcil_jax.cli import output, progress, prompts


def run(arguments: Namespace) -> None:
    """Give the samples `arguments.sample` of `arguments.model` the class `arguments.label`."""
    model = Classifier.open(arguments.model)
    with progress.show_progress() as monitor:
        yes = arguments.yes or partial(prompts.ask_confirmation, monitor)
        changes = model.relabel(arguments.label, arguments.sample, yes=yes, monitor=monitor)
    output.print_sample_changes("Relabelled", changes, arguments.model, len(model.classes))
