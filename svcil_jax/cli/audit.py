"""The `svcil audit` command."""

import json
from argparse import Namespace

from svcil_jax.cli import models, output, progress
from svcil_jax.errors import escape_text
from svcil_jax.model import record
from svcil_jax.reporting import audits


def run(arguments: Namespace) -> None:
    """Print what `arguments.model` retains of the class `arguments.label`."""
    kind = record.get_model_store(arguments.model).read()["kind"]
    model = models.get_model_class(kind).open(arguments.model)
    with progress.show_progress() as monitor:
        audit = model.audit(arguments.label, arguments.images, monitor=monitor)
    if arguments.json:
        print(json.dumps(audit))
        return
    verb = "is" if audit["known"] else "is not"
    print(f"{escape_text(audit['class'])} {verb} one of the model's classes.\n")
    output.print_table(*audits.build_audit_table({output.format_count(audit["images"]): audit}))
    print(f"\n{audits.AUDIT_NOTES[kind]}")
    is_frozen = kind == "classifier" and not model.has_trainable_backbone
    if is_frozen and not model.config.backbone.has_adapter:
        print("The backbone is frozen, so the probe measures only its pretrained features.")
    if learned_count := audit["learned_images"]:
        print(f"The model learned from {learned_count:,} of these images. Prefer held-out images.")
