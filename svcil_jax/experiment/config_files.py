"""Parsing of config files and of values from the command line."""

from pathlib import Path

from svcil_jax.config.fields import Settings, flatten_tree
from svcil_jax.errors import InputError, find_closest_match, resolve_local_path
from svcil_jax.experiment.resolvers import ALL_KEYS
from svcil_jax.experiment.yaml_loader import parse_yaml


def list_shipped_configs() -> dict[str, Path]:
    """Return the paths of the shipped configs by name, such as "cifar100/t10"."""
    package = Path(__file__).parents[1]
    # The configs are inside the package in a wheel, and next to it in a clone.
    root = (package if (package / "configs").is_dir() else package.parent) / "configs"
    paths = sorted(root.rglob("*.yaml"))
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}


def read_config(name: str) -> Settings:
    """Read a config file.

    Args:
        name: The path of a file or, if there is no such file, the name of a shipped config.

    Returns:
        The values by dotted key. Scalars other than null are strings.

    Raises:
        InputError: If there is no such config, or it is not a valid YAML mapping.
    """
    path = resolve_local_path(name, "--config")
    if not path.is_file():
        shipped_paths = list_shipped_configs()
        if name.removesuffix(".yaml") not in shipped_paths:
            raise InputError(
                f"{name} is neither a file nor a shipped config. "
                f"Did you mean {find_closest_match(name, shipped_paths)}?"
            )
        path = shipped_paths[name.removesuffix(".yaml")]
    with path.open("rb") as file:
        tree = parse_yaml(file, str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold keys and values, such as `method: svcil`.")
    # A section whose lines are all commented out parses as null.
    sections = {"sweep"} | {key.split(".")[0] for key in ALL_KEYS if "." in key}
    return flatten_tree({k: v for k, v in tree.items() if v is not None or k not in sections})


def parse_value(key: str, text: str) -> object:
    """Parse the `text` of the option --`key` if it is null or a list, or else return it as is."""
    return parse_yaml(text, f"--{key}") if text == "null" or text.startswith("[") else text
