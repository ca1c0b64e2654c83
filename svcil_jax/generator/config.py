"""The config keys of a generator."""

from dataclasses import dataclass, field
from typing import Literal

from svcil_jax.config.fields import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seed,
    config_field,
)
from svcil_jax.nets.vae_config import VaeConfig
from svcil_jax.training.config import KIND_HELP, LoopConfig


@dataclass(frozen=True)
class AdamConfig(LoopConfig):
    """The `train.*` config keys."""

    batch_size: PositiveInt = config_field(128, "Images per source and step, over all devices.")
    learning_rate: PositiveFloat = config_field(1.5e-3, "Adam's peak learning rate.")
    anneal: bool = config_field(True, "Warm the learning rate up, then apply cosine decay to 0.")


@dataclass(frozen=True)
class PretrainConfig:
    """The `pretrain.*` config keys."""

    steps: PositiveInt = config_field(4000, "Training steps of a model's first learn.")


@dataclass(frozen=True)
class LearnConfig:
    """The `learn.*` config keys."""

    steps: PositiveInt = config_field(1500, "Training steps of each later learn.")
    replay: NonNegativeFloat = config_field(1.0, "aligned: an old class's relative loss weight.")
    ewc: NonNegativeFloat = config_field(100.0, "ewc: penalty weight, relative to the summed loss.")


@dataclass(frozen=True)
class ForgetConfig:
    """The `forget.*` config keys."""

    surrogate: Literal["none", "noise", "new_class"] = config_field(
        "noise", "What replaces a forgotten class: noise or new_class. none disables forgetting."
    )
    steps: NonNegativeInt = config_field(
        400, "Training steps of each forget; 0 for conv under aligned, which needs none."
    )
    replay: NonNegativeFloat = config_field(1.0, "finetune, ewc: the replay loss weight (gamma).")
    ewc: NonNegativeFloat = config_field(100.0, "finetune, ewc: the EWC penalty weight (lambda).")


@dataclass(frozen=True)
class FisherConfig:
    """The `fisher.*` config keys."""

    samples: PositiveInt = config_field(50_000, "Generated samples for the Fisher estimate.")


@dataclass(frozen=True)
class AlignConfig:
    """The `align.*` config keys."""

    weight: NonNegativeFloat = config_field(
        10.0, "aligned: the weight of each class's KL divergence to N(0, I), per 784 pixels."
    )
    beta: NonNegativeFloat = config_field(0.6, "aligned: the per-image KL weight, per 784 pixels.")
    detail: NonNegativeFloat = config_field(
        0.0, "aligned: the weight of the edge and texture loss; 2 for conv."
    )


@dataclass(frozen=True)
class PriorConfig:
    """The `prior.*` config keys."""

    components: NonNegativeInt = config_field(
        0, "aligned: the most Gaussians in a class's learned prior; 16 for conv. 0 uses N(0, I)."
    )


@dataclass(frozen=True)
class SampleConfig:
    """The `sample.*` config keys."""

    temperature: PositiveFloat = config_field(
        0.9, "Scales the prior's standard deviations. Lower trades diversity for fidelity."
    )


@dataclass(frozen=True)
class GeneratorConfig:
    """All config keys of a generator."""

    kind: Literal["generator"] = config_field("generator", KIND_HELP)
    method: Literal["aligned", "finetune", "ewc"] = config_field(
        "aligned", "aligned (recommended), or the paper's finetune or ewc."
    )
    seed: Seed = config_field(0, "Seeds the weights, batches and noise.")
    schedule: Literal["short", "published", "brief"] = config_field(
        "short", "finetune, ewc: presets for steps, rate and batch size: published, short or brief."
    )
    vae: VaeConfig = field(default_factory=VaeConfig)
    train: AdamConfig = field(default_factory=AdamConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    learn: LearnConfig = field(default_factory=LearnConfig)
    forget: ForgetConfig = field(default_factory=ForgetConfig)
    fisher: FisherConfig = field(default_factory=FisherConfig)
    align: AlignConfig = field(default_factory=AlignConfig)
    prior: PriorConfig = field(default_factory=PriorConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
