"""The `svcil rename` command. It does not import JAX."""

from argparse import Namespace

from svcil_jax.errors import escape_text
from svcil_jax.model.record import rename_class


def run(arguments: Namespace) -> None:
    """Change the label `arguments.old` of `arguments.model` to `arguments.new`."""
    rename_class(arguments.model, arguments.old, arguments.new)
    print(f"Renamed {escape_text(arguments.old)} to {escape_text(arguments.new)}.")
