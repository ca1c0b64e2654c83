"""The `svcil merge` command."""

from argparse import Namespace
from functools import partial

from svcil_jax.classifier.model import Classifier
from svcil_jax.cli import output, progress, prompts
from svcil_jax.errors import escape_text, format_list
from svcil_jax.model.labels import find_label_indices


def run(arguments: Namespace) -> None:
    """Merge `arguments.classes` into `arguments.into`, after confirmation at a terminal."""
    model, labels = Classifier.open(arguments.model), arguments.classes
    find_label_indices(labels, model.classes)  # An unknown class fails before the question.
    if not arguments.yes:
        names = format_list(labels, len(labels))
        prompts.confirm_irreversible(f"Merge {names} into {escape_text(arguments.into)}?")
    with progress.show_progress() as monitor:
        yes = arguments.yes or partial(prompts.ask_confirmation, monitor)
        changes = model.merge(*labels, into=arguments.into, yes=yes, monitor=monitor)
    output.print_sample_changes("Relabelled", changes, arguments.model, len(model.classes))
