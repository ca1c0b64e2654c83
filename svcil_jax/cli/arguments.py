"""The argument parser. It does not import JAX, so that `--help` and usage errors are fast."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from svcil_jax.cli.options import COMMANDS, DEFAULT_COMMAND, add_arguments
from svcil_jax.errors import InputError, find_closest_match


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parse and validate a command line.

    Args:
        argv: The arguments after the program name.

    Returns:
        The arguments. `command` names the module of this package that runs them. For `learn` and
        experiments, `overrides` holds the config keys that were given.

    Raises:
        InputError: If a command or key is unknown, or the options are inconsistent.
        SystemExit: If argparse prints the help or a usage error.
    """
    if not argv or argv[0].startswith("-"):
        argv = [DEFAULT_COMMAND, *argv]
    elif argv[0] not in COMMANDS:
        suggestion = f"{find_closest_match(argv[0], COMMANDS)}, or --config {argv[0]}"
        raise InputError(f"Unknown command {argv[0]}. Did you mean {suggestion}?")
    parser = ArgumentParser("svcil", usage="svcil COMMAND ... (see --help)", add_help=False)
    parser.set_defaults(method=None, cluster=None, processes=None, process=None)
    subparsers = parser.add_subparsers(prog="svcil", dest="command", parser_class=_CommandParser)
    subparsers.add_parser(DEFAULT_COMMAND, prog="svcil", command=DEFAULT_COMMAND)
    for name, (usage, summary) in COMMANDS.items():
        subparsers.add_parser(name, usage=f"%(prog)s {usage}", description=summary, command=name)
    arguments = parser.parse_args(argv)
    _validate_arguments(arguments)
    return arguments


class _CommandParser(ArgumentParser):
    """A subparser that adds its arguments only when selected, and lets options split a list."""

    def __init__(self, command: str, **options) -> None:  # type: ignore[no-untyped-def]
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _StoreOnce)
        self._command = command

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str], namespace: None
    ) -> tuple[Namespace, list[str]]:
        """Parse the command's `args`. The main parser calls this on the selected subparser."""
        add_arguments(self, self._command)
        if self._command == "forget":  # Intermixed, `--images *` would name classes to forget.
            return super().parse_known_args(args)
        if self._command not in ("learn", DEFAULT_COMMAND):
            return self.parse_intermixed_args(args), []
        from svcil_jax.cli.keys import parse_with_keys  # The other commands import no config.

        return parse_with_keys(self, args, is_experiment=self._command == DEFAULT_COMMAND), []


class _StoreOnce(argparse.Action):
    """Stores a value and rejects a second, different one, where argparse would use the last."""

    _previous_value: object = None

    def __call__(
        self, _: ArgumentParser, namespace: Namespace, value: object, option: str | None = None
    ) -> None:
        if option and self._previous_value not in (None, value):
            values = f"{self._previous_value} and as {value}"
            raise InputError(f"Duplicate option {option}: it is given as {values}. Remove one.")
        self._previous_value = value
        setattr(namespace, self.dest, value)


def _validate_arguments(arguments: Namespace) -> None:
    command = arguments.command
    if command == DEFAULT_COMMAND and arguments.config is None:
        raise InputError("Name a command, or a config as in `svcil --config digits`. See --help.")
    if not arguments.cluster and (arguments.processes or arguments.process is not None):
        raise InputError("--processes and --process require --cluster HOST:PORT.")
    if (
        command == "sample"
        and arguments.out.suffix.lower() not in ("", ".png", ".npy")
        and not arguments.out.is_dir()
    ):
        raise InputError(
            f"--out must end in .png or .npy, or be a directory, got {arguments.out}. "
            "Create a directory first if its name has a suffix."
        )
    if command == "forget":
        _validate_forget_arguments(arguments)
    if command == "embed" and arguments.out.suffix.lower() != ".npz":
        raise InputError(f"--out must end in .npz, got {arguments.out}.")
    if (
        command == "evaluate"
        and arguments.report
        and arguments.report.suffix.lower() not in (".html", ".htm")
    ):
        raise InputError(f"--report must end in .html, got {arguments.report}.")
    if command == "report" and arguments.out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, got {arguments.out}. See --format for text.")


def _validate_forget_arguments(arguments: Namespace) -> None:
    if sum(map(bool, (arguments.classes, arguments.sample, arguments.sample_file))) != 1:
        raise InputError(
            "forget requires exactly one of CLASS, --sample ID or --sample-file IMAGE."
        )
    if arguments.images and not arguments.classes:
        raise InputError("--images requires CLASS. To delete samples by image, use --sample-file.")
