"""Expansion of config files, overrides and sweeps into the configs of runs."""

from collections.abc import Sequence
from itertools import product
from math import prod
from urllib.parse import quote

from svcil_jax.config.fields import Settings, flatten_tree, get_fields
from svcil_jax.config.resolution import ConfigResolver
from svcil_jax.errors import InputError, resolve_local_path
from svcil_jax.experiment.config import ExperimentConfig, GenerationConfig
from svcil_jax.experiment.resolvers import ALL_KEYS, EXPERIMENT_RESOLVERS
from svcil_jax.runtime.digest import compute_digest
from svcil_jax.training.config import TrainConfig

type Runs = dict[str, ExperimentConfig]  # by the name of the run's subdirectory
type Resolvers = dict[str, ConfigResolver]  # by the value of `kind`
type Block = dict[str, list]  # the values of each swept key; a run for each combination
type RateChoice = tuple[str, str, str]  # a learning rate's key, its value, and its optimizer

SWEEP_KEY = "sweep"  # the key of a list of blocks, whose runs are concatenated
SWEEP_PREFIX = "sweep."
MAX_RUN_COUNT = 10_000
_LEARNING_RATE_KEYS = ("train.learning_rate", "train.later_learning_rate")


def plan_runs(
    files: Sequence[Settings], overrides: Settings, resolvers: Resolvers = EXPERIMENT_RESOLVERS
) -> Runs:
    """Merge settings, and expand their sweep.

    Args:
        files: The settings of each config file. Later files take precedence.
        overrides: The settings from the command line, which take precedence over all files.
        resolvers: The resolver for each kind of model.

    Returns:
        Each run's config by subdirectory name. Without a sweep, the only name is "".

    Raises:
        InputError: If a key is unknown, duplicated or without effect, a value is invalid, or the
            sweep has more than `MAX_RUN_COUNT` combinations.
    """
    merged: Settings = {}
    rate_choices: set[RateChoice] = set()
    configs_by_layer = []
    for layer in *files, overrides:
        _check_not_shadowed(layer)
        merged = _merge_layers(merged, layer)
        swept_keys, combinations, resolver = _expand_sweep(merged, resolvers)
        configs = [
            _resolve_run(settings, layer, rate_choices, resolver) for settings in combinations
        ]
        # A sweep over both protocol.forget and protocol.learn skips the pairs of equal classes.
        configs = [config for config in configs if not _has_equal_pair(config)] or configs
        configs_by_layer.append(configs)

    resolver.check_keys_have_effect(_list_keys(overrides), configs)
    # A later layer may disable a file's keys, as `--method finetune` does. The file itself may not.
    remaining_keys = set(_list_keys(merged)) - set(_list_keys(overrides))
    for file, file_configs in zip(files, configs_by_layer, strict=False):
        earlier_configs = [config for config in file_configs if config.kind == configs[0].kind]
        keys = sorted(remaining_keys.intersection(_list_keys(file)))
        resolver.check_keys_have_effect(keys, configs + earlier_configs)

    runs = {}
    for config in configs:
        settings = resolver.get_effective_settings(config)
        for key in "data.root", "data.name", "data.train_index":
            resolve_local_path(settings.get(key) or "", key)
        # Combinations that differ only in keys without effect have the same name, and run once.
        runs[_format_run_name({k: settings[k] for k in swept_keys if k in settings})] = config
    return runs


def _check_not_shadowed(layer: Settings) -> None:
    """Reject a value that a sweep in the same file or command line replaces in every run."""
    blocks = _get_blocks(layer)
    for key, value in layer.items():
        is_in_every_block = all(key.removeprefix(SWEEP_PREFIX) in block for block in blocks)
        if is_in_every_block or SWEEP_PREFIX + key in layer:
            raise InputError(
                f"Duplicate key {key}: it is given as {value!r}, and the sweep replaces that in "
                "every run. Remove one."
            )


def _get_blocks(settings: Settings) -> list[Block]:
    blocks = settings.get(SWEEP_KEY, [{}])
    if not isinstance(blocks, list) or {type(block) for block in blocks} != {dict}:
        raise InputError("sweep must map keys to lists of values, or be a list of such blocks.")
    return [_validate_block(flatten_tree(block)) for block in blocks]


def _validate_block(block: Block) -> Block:
    for key, values in block.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"sweep.{key} must be a list of values like [1, 2], got {values!r}.")
    return block


def _list_keys(settings: Settings) -> list[str]:
    """List the keys that are set or swept."""
    keys = [key.removeprefix(SWEEP_PREFIX) for key in settings if key != SWEEP_KEY]
    return keys + [key for block in _get_blocks(settings) for key in block]


def _list_values(settings: Settings, key: str) -> list:
    """List the values to which `key` is set or swept."""
    values = [settings[key]] if key in settings else settings.get(SWEEP_PREFIX + key, [])
    return values + [value for block in _get_blocks(settings) for value in block.get(key, [])]


def _merge_layers(base: Settings, layer: Settings) -> Settings:
    replaced = {key.removeprefix(SWEEP_PREFIX) for key in layer}
    if "memory.size" in _list_keys(layer):  # An earlier memory.bytes would take precedence.
        replaced.add("memory.bytes")
    merged = {k: v for k, v in base.items() if k.removeprefix(SWEEP_PREFIX) not in replaced}
    if SWEEP_KEY in merged:
        blocks = _get_blocks(merged)
        for key, value in layer.items():
            # `--method icarl` selects that method's blocks, with their other settings.
            if any(value in block.get(key, []) for block in blocks):
                blocks = [block for block in blocks if value in block.get(key, [value])]
        merged[SWEEP_KEY] = [
            {k: v for k, v in block.items() if k not in replaced} for block in blocks
        ]
    return {**merged, **layer}


def _expand_sweep(
    settings: Settings, resolvers: Resolvers
) -> tuple[list[str], list[Settings], ConfigResolver]:
    """Return the swept keys, the settings for each combination of them, and their resolver."""
    fixed = {key: value for key, value in settings.items() if key.split(".")[0] != SWEEP_KEY}
    axes = {k.partition(".")[2]: v for k, v in settings.items() if k.startswith(SWEEP_PREFIX)}
    blocks = [_validate_block(axes) | block for block in _get_blocks(settings)]
    if (run_count := sum(prod(map(len, block.values())) for block in blocks)) > MAX_RUN_COUNT:
        raise InputError(
            f"The sweep has {run_count:,} combinations, but the limit is {MAX_RUN_COUNT:,}. "
            "Shorten its lists, or split it into several sweeps."
        )
    swept_keys = list(dict.fromkeys(key for block in blocks for key in block))
    kind = settings.get("kind", "classifier")
    if "kind" in swept_keys or kind not in list(resolvers):  # `kind` may be unhashable.
        raise InputError("kind must be classifier or generator, and cannot be swept.")
    fields = get_fields(resolvers[kind].config_class)
    for key in *fixed, *swept_keys:
        if key in ALL_KEYS and key not in fields:
            raise InputError(f"{key} has no effect, because kind is {kind}. Remove it.")
    combinations: list[Settings] = [
        fixed | dict(zip(block, values, strict=True))
        for block in blocks
        for values in product(*block.values())
    ]
    return swept_keys, combinations, resolvers[kind]


def _resolve_run(
    settings: Settings, layer: Settings, rate_choices: set[RateChoice], resolver: ConfigResolver
) -> ExperimentConfig:
    """Resolve a run without the learning rates that an earlier layer gave to another optimizer.

    Adam diverges at SGD's rates. The rates of `layer` itself are added to `rate_choices`.
    """
    config = resolver.resolve(settings)
    optimizer = getattr(config.train, "optimizer", TrainConfig.optimizer)
    choices = {(k, repr(settings[k]), optimizer) for k in _LEARNING_RATE_KEYS if k in settings}
    rate_choices |= {c for c in choices if settings[c[0]] in _list_values(layer, c[0])}
    if stale_keys := {key for key, _, _ in choices - rate_choices}:
        return resolver.resolve({k: v for k, v in settings.items() if k not in stale_keys})
    return config


def _has_equal_pair(config: ExperimentConfig) -> bool:
    return isinstance(config, GenerationConfig) and config.protocol.forget == config.protocol.learn


def _format_run_name(settings: Settings) -> str:
    name = ",".join(f"{key}={_quote_value(value)}" for key, value in settings.items())
    return name if len(name) <= 200 else f"{name[:183]}-{compute_digest(name)[:16]}"


def _quote_value(value: object) -> str:
    return "_".join(map(_quote_value, value)) if isinstance(value, list) else quote(str(value), "")
