"""The `svcil forget` command."""

from argparse import Namespace

from svcil_jax.cli import models, output, progress, prompts
from svcil_jax.errors import format_list
from svcil_jax.model.labels import normalize_label
from svcil_jax.model.record import get_model_store


def run(arguments: Namespace) -> None:
    """Remove classes or samples from `arguments.model`, after confirmation at a terminal."""
    if arguments.classes:
        _forget_classes(arguments)
    else:
        _forget_samples(arguments)


def _forget_samples(arguments: Namespace) -> None:
    model = models.get_model_class("classifier").open(arguments.model)
    ids, files = arguments.sample, arguments.sample_file
    if not arguments.yes:
        prompts.confirm_irreversible(f"Forget the samples of {format_list(ids or files, 10)}?")
    with progress.show_progress() as monitor:
        changes = model.forget_samples(ids, images=files, monitor=monitor)
    output.print_sample_changes("Forgot", changes, arguments.model, len(model.classes))


def _forget_classes(arguments: Namespace) -> None:
    path, labels = arguments.model, list(dict.fromkeys(arguments.classes))
    record = get_model_store(path).read()
    names = format_list(labels, len(labels))
    # `model.forget` rejects an unknown class, so that needs no confirmation.
    are_known = {*map(normalize_label, labels)} <= {*map(normalize_label, record["classes"])}
    if are_known and not arguments.yes:
        prompts.confirm_irreversible(f"Forget {names}?")
    model = models.get_model_class(record["kind"]).open(path)
    with progress.show_progress() as monitor:
        model.forget(*labels, images=arguments.images, monitor=monitor)
    print(f"Forgot {names}. {path} knows {output.format_count(len(model.classes), 'class')}.")
    if record["kind"] == "classifier" and model.classes and model.has_trainable_backbone:
        print("A trainable backbone can retain traces of a class. `svcil audit` measures them.")
