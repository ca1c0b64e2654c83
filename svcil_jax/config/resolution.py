"""Resolution of settings under a method: its defaults, and the keys that it ignores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from svcil_jax.config.fields import Settings, build_config, dump_config
from svcil_jax.config.user_keys import parse_user_values
from svcil_jax.errors import InputError, find_closest_match

# Maps each key or section that has no effect to the key whose value disables it.
type IgnoredKeys = dict[str, str]


def collect_ignored_keys(rules: Iterable[tuple[object, str, Iterable[str]]]) -> IgnoredKeys:
    """Combine rules of the form (condition, disabling key, disabled keys)."""
    return {name: cause for condition, cause, names in rules if condition for name in names}


@dataclass(frozen=True, kw_only=True)
class ConfigResolver[Config]:
    """Applies the method-dependent rules to a config class, which is plain data.

    Attributes:
        config_class: A dataclass of config fields.
        get_defaults: Returns the selected method's defaults, which replace the fields' own.
        get_ignored_keys: Returns the keys that have no effect.
        prepare: Runs once on settings that the user gave, and never on stored ones.
    """

    config_class: type[Config]
    get_defaults: Callable[[Config], Settings]
    get_ignored_keys: Callable[[Config], IgnoredKeys]
    prepare: Callable[[Config], None] = lambda config: None

    def resolve(self, settings: Settings) -> Config:
        """Build a validated config from a user's flat settings and the method's defaults.

        Raises:
            InputError: If a key is unknown or a value is invalid.
        """
        config = build_config(self.config_class, parse_user_values(settings, {}))
        self.prepare(config)
        defaults = self.get_defaults(config)
        settings = parse_user_values({**defaults, **settings}, defaults)
        return build_config(self.config_class, settings)

    def get_effective_settings(self, config: Config) -> Settings:
        """Return the keys that have an effect, with their values."""
        ignored = self.get_ignored_keys(config)
        settings = dump_config(config).items()
        return {name: value for name, value in settings if not _get_cause(ignored, name)}

    def check_keys_have_effect(self, names: Iterable[str], configs: Sequence[Config]) -> None:
        """Raise InputError if one of `names` has no effect in any of `configs`."""
        ignored_by_config = [self.get_ignored_keys(config) for config in configs]
        for name in names:
            if all(_get_cause(ignored, name) for ignored in ignored_by_config):
                cause = _get_cause(ignored_by_config[0], name)
                settings = self.get_effective_settings(configs[0])
                raise InputError(
                    f"{name} has no effect, because {cause} is {settings[cause]}. Remove it. "
                    f"The nearest key that has one is {find_closest_match(name, settings)}."
                )


def _get_cause(ignored: IgnoredKeys, name: str) -> str:
    return ignored.get(name) or ignored.get(name.split(".")[0], "")
