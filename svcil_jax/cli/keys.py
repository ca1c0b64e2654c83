"""Config keys as command-line options."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence

from svcil_jax.config import fields
from svcil_jax.errors import InputError
from svcil_jax.experiment.config_files import parse_value
from svcil_jax.experiment.resolvers import EXPERIMENT_RESOLVERS, MODEL_RESOLVERS


def parse_with_keys(
    parser: ArgumentParser, argv: Sequence[str], *, is_experiment: bool
) -> Namespace:
    """Add an option for each config key to `parser`, and parse the arguments.

    Args:
        parser: A parser that has the command's other options.
        argv: The command's arguments.
        is_experiment: Whether to accept an experiment's keys and `--sweep.KEY`, rather than only a
            model's keys.

    Returns:
        The arguments, in which `overrides` maps the given keys to their values.

    Raises:
        InputError: If an argument is unknown, or a list is not valid YAML.
    """
    sweep_prefix = "sweep." if is_experiment else ""
    keys = _add_key_options(parser, is_experiment)
    # The keys of a user-defined method are not declared anywhere.
    for option in {argument.split("=")[0] for argument in argv if argument.startswith("--")}:
        if fields.is_user_key(key := option[2:].removeprefix(sweep_prefix)):
            parser.add_argument(option, default=SUPPRESS, help=SUPPRESS)
            keys.append(key)
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    values = vars(arguments)
    overrides = {key: values.pop(key) for key in list(values) if key.removeprefix("sweep.") in keys}
    if unknown and not unknown[0].startswith("-"):
        raise InputError(f"Unexpected argument {unknown[0]}. Put a list in quotes: '[1, 2]'.")
    if unknown:
        key = unknown[0].lstrip("-").split("=")[0].removeprefix(sweep_prefix)
        raise fields.build_unknown_key_error(key, keys + [n.replace("_", "-") for n in values])
    arguments.overrides = {key: parse_value(key, text) for key, text in overrides.items()}
    return arguments


def _add_key_options(parser: ArgumentParser, is_experiment: bool) -> list[str]:
    """Add the options, grouped by the kind of model that they apply to, and return the keys."""
    resolvers = EXPERIMENT_RESOLVERS if is_experiment else MODEL_RESOLVERS
    help_texts: dict[str, dict[str, str]] = {}
    for kind, resolver in resolvers.items():
        defaults = fields.dump_config(resolver.config_class())
        for key, field in fields.get_fields(resolver.config_class).items():
            default = "null" if defaults[key] is None else defaults[key]
            help_texts.setdefault(key, {})[kind] = f"{field.metadata['help']} ({default})"
    help_texts["kind"]["generator"] = help_texts["kind"]["classifier"]
    common_group = parser.add_argument_group("keys of both kinds")
    groups = {kind: parser.add_argument_group(f"keys of {kind}s") for kind in resolvers}
    for key, text_by_kind in help_texts.items():
        help_text, *other_texts = set(text_by_kind.values())
        if other_texts:
            help_text = " ".join(f"For a {kind}: {text}" for kind, text in text_by_kind.items())
        group = common_group if len(text_by_kind) > 1 else groups[next(iter(text_by_kind))]
        group.add_argument(f"--{key}", default=SUPPRESS, metavar="V", help=help_text)
        if is_experiment:
            group.add_argument(f"--sweep.{key}", default=SUPPRESS, help=SUPPRESS)
    return list(help_texts)
