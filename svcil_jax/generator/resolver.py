"""Resolution of a generator's config under its method."""

from svcil_jax.config.fields import Settings
from svcil_jax.config.resolution import ConfigResolver, IgnoredKeys, collect_ignored_keys
from svcil_jax.errors import InputError
from svcil_jax.generator.config import GeneratorConfig

_SCHEDULE_NAMES = ("published", "short", "brief")
_SCHEDULE_DEFAULTS = {  # one value for each schedule
    "train.batch_size": (256, 128, 64),
    "train.learning_rate": (1e-4, 1e-3, 1e-3),
    "pretrain.steps": (100_000, 4000, 2000),
    "forget.steps": (10_000, 500, 150),
    "learn.steps": (10_000, 500, 150),
    "fisher.samples": (50_000, 10_000, 2000),
    # λ scales with the batch size, because the loss is a sum over the batch.
    "forget.ewc": (100, 50, 25),
    "learn.ewc": (100, 50, 25),
}
# Many informative latents do not follow N(0, I), so these require a learned prior.
_CONV_MIXTURE_DEFAULTS = {
    "vae.latents": 128,
    "align.beta": 0.05,
    "align.weight": 0,
    "align.detail": 2,
    "train.batch_size": 64,
    "train.learning_rate": 3e-3,
    "pretrain.steps": 3000,
    "learn.steps": 500,
    "sample.temperature": 0.85,
}
_CONV_COMPONENT_COUNT = 16


class _GeneratorResolver(ConfigResolver[GeneratorConfig]):
    """Resolves first the keys that other defaults depend on.

    The fields' own defaults are those of stored models that predate these keys.
    """

    def resolve(self, settings: Settings) -> GeneratorConfig:
        if settings.get("method", "aligned") == "aligned":
            architecture = "mlp" if "vae.hidden" in settings else "conv"
            settings = {"vae.architecture": architecture, **settings}
            if settings["vae.architecture"] == "conv":
                settings = {"prior.components": _CONV_COMPONENT_COUNT, **settings}
        config = super().resolve(settings)
        if config.forget.steps == 0 and not _forgets_without_training(config):
            raise InputError(
                "forget.steps must be positive, got 0. Only method aligned with "
                "vae.architecture conv forgets without training."
            )
        return config


def _forgets_without_training(config: GeneratorConfig) -> bool:
    return config.method == "aligned" and config.vae.architecture == "conv"


def get_defaults(config: GeneratorConfig) -> Settings:
    """Return the defaults that depend on the method, architecture, prior and schedule."""
    if _forgets_without_training(config):
        return {"forget.steps": 0} | (_CONV_MIXTURE_DEFAULTS if config.prior.components else {})
    if config.method == "aligned":
        return {}
    column = _SCHEDULE_NAMES.index(config.schedule)
    defaults = {key: values[column] for key, values in _SCHEDULE_DEFAULTS.items()}
    return {"train.anneal": False, "sample.temperature": 1, **defaults}


def get_ignored_keys(config: GeneratorConfig) -> IgnoredKeys:
    """Return the keys that have no effect under `config`, each with the key that causes this."""
    is_aligned, can_forget = config.method == "aligned", config.forget.surrogate != "none"
    causes = [
        (not can_forget, "forget.surrogate", ["forget.steps", "forget.replay", "forget.ewc"]),
        (not can_forget and config.method == "finetune", "forget.surrogate", ["fisher"]),
        (config.method != "ewc", "method", ["learn.ewc"]),
        (is_aligned, "method", ["schedule", "fisher", "forget.replay", "forget.ewc"]),
        (not is_aligned, "method", ["align", "prior", "learn.replay"]),
        (config.vae.architecture == "mlp", "vae.architecture", ["vae.width"]),
        (config.vae.architecture == "conv", "vae.architecture", ["vae.hidden"]),
    ]
    return collect_ignored_keys(causes)


GENERATOR_RESOLVER = _GeneratorResolver(
    config_class=GeneratorConfig, get_defaults=get_defaults, get_ignored_keys=get_ignored_keys
)
