"""Resolution of the configs of experiments and of their models."""

from dataclasses import replace

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.config.fields import Settings, build_config, get_fields, is_valid_key
from svcil_jax.config.resolution import ConfigResolver, IgnoredKeys
from svcil_jax.experiment.config import ClassificationConfig, ExperimentConfig, GenerationConfig
from svcil_jax.generator.config import GeneratorConfig
from svcil_jax.generator.resolver import GENERATOR_RESOLVER


def _get_ignored_classifier_keys(config: ClassificationConfig) -> IgnoredKeys:
    method = build_method(config)
    ignored = method.get_ignored_keys()
    if not method.trainer.is_trainable:
        ignored["protocol.forget_images"] = "backbone.name"
    elif config.protocol.forget is None:
        ignored["protocol.forget_images"] = "protocol.forget"
    return ignored


def _get_ignored_generator_keys(config: GenerationConfig) -> IgnoredKeys:
    ignored = GENERATOR_RESOLVER.get_ignored_keys(config)
    if config.forget.surrogate != "none":
        ignored["protocol.equal_compute"] = "forget.surrogate"
    else:
        ignored["protocol.audit"] = "forget.surrogate"
    if config.protocol.sequence is not None:
        keys = "protocol.forget", "protocol.learn", "protocol.equal_compute", "protocol.audit"
        ignored |= dict.fromkeys(keys, "protocol.sequence")
    if config.protocol.equal_compute and "protocol.equal_compute" not in ignored:
        del ignored["forget.steps"]
    return ignored


MODEL_RESOLVERS: dict[str, ConfigResolver] = {
    "classifier": CLASSIFIER_RESOLVER,
    "generator": GENERATOR_RESOLVER,
}
EXPERIMENT_RESOLVERS: dict[str, ConfigResolver] = {
    "classifier": replace(
        MODEL_RESOLVERS["classifier"],
        config_class=ClassificationConfig,
        get_ignored_keys=_get_ignored_classifier_keys,
    ),
    "generator": replace(
        MODEL_RESOLVERS["generator"],
        config_class=GenerationConfig,
        get_ignored_keys=_get_ignored_generator_keys,
    ),
}
ALL_KEYS = list(get_fields(ClassificationConfig) | get_fields(GenerationConfig))
MODEL_KEYS = set(get_fields(ClassifierConfig) | get_fields(GeneratorConfig))


def get_effective_settings(config: ExperimentConfig) -> Settings:
    """Return the keys of an experiment's `config` that have an effect, with their values."""
    return EXPERIMENT_RESOLVERS[config.kind].get_effective_settings(config)


def get_model_settings(config: ExperimentConfig) -> Settings:
    """Return those effective settings of `config` that belong to the experiment's model."""
    resolver, settings = MODEL_RESOLVERS[config.kind], get_effective_settings(config)
    settings = {k: v for k, v in settings.items() if is_valid_key(resolver.config_class, k)}
    return resolver.get_effective_settings(build_config(resolver.config_class, settings))
