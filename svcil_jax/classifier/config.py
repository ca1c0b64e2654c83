"""Settings of a classifier."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from svcil_jax.classifier.method_config import (
    METHOD_NAMES,
    classic,
    exemplar_free,
    few_shot,
    rehearsal,
)
from svcil_jax.config.fields import (
    NonNegativeFloat,
    PositiveInt,
    Seed,
    UnitInterval,
    config_field,
)
from svcil_jax.data.config import AugmentConfig
from svcil_jax.losses.config import LossConfig
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.svm.config import SvmConfig
from svcil_jax.training.config import KIND_HELP, TrainConfig

_METHOD_HELP = f"{', '.join(METHOD_NAMES)}, or module:Name for your own."


@dataclass(frozen=True)
class MemoryConfig:
    """What is stored of the training data, and its cap."""

    store: Literal["images", "features"] = config_field(
        "images", "What is stored: images, or only features (svcil, svcil_paper, frozen backbones)."
    )
    size: PositiveInt | None = config_field(
        2000, "A cap on the stored items, divided equally among classes. Frozen svcil has none."
    )
    bytes: PositiveInt | None = config_field(None, "A cap in bytes, which replaces memory.size.")
    codec: Literal["raw", "avif"] = config_field(
        "raw", "How images are stored: raw, or avif (the default under memory.bytes)."
    )
    quality: Annotated[int, Field(ge=0, le=100)] = config_field(60, "The AVIF quality, 0 to 100.")
    packed: bool = config_field(False, "Under memory.bytes: 4-bit features, 8-bit coefficients.")
    rule: Literal["boundary", "random", "herding", "support_herding", "merge"] = config_field(
        "boundary", "How items are selected: boundary, random, herding, support_herding or merge."
    )
    nearest: bool = config_field(True, "Boundary rule: rank by distance to the boundary.")
    cosine: bool = config_field(True, "Boundary rule: drop vectors similar to a selected one.")
    similarity: UnitInterval = config_field(0.85, "Boundary rule: the cosine threshold for that.")
    farthest: bool = config_field(True, "Boundary rule: sample farthest points from a pool.")
    pool: PositiveInt = config_field(3, "Boundary rule: that pool's size, in quotas.")

    @property
    def is_capped(self) -> bool:
        return bool(self.size or self.bytes)


@dataclass(frozen=True)
class ForgetConfig:
    """Unlearning in a backbone that trains."""

    stages: PositiveInt = config_field(
        2, "The number of upper stages that forget trains again. With all, no weight is reused."
    )
    steps: PositiveInt | None = config_field(
        None, "Its steps. null: train.epochs over the available images, and at least 200."
    )
    feature_weight: NonNegativeFloat | None = config_field(
        None, "Distills the old features, which leaves traces. null: 0, or 10 with few images."
    )


@dataclass(frozen=True)
class ClassifierConfig:
    """All keys of a classifier. `own` holds those of a user's method."""

    kind: Literal["classifier"] = config_field("classifier", KIND_HELP)
    method: str = config_field("svcil", _METHOD_HELP)
    seed: Seed = config_field(0, "Seeds the weights, batches, augmentation and random memory.")
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    svm: SvmConfig = field(default_factory=SvmConfig)
    forget: ForgetConfig = field(default_factory=ForgetConfig)
    svcil: classic.SvcilConfig = field(default_factory=classic.SvcilConfig)
    ewc: classic.EwcConfig = field(default_factory=classic.EwcConfig)
    podnet: classic.PodnetConfig = field(default_factory=classic.PodnetConfig)
    protoaug: classic.ProtoaugConfig = field(default_factory=classic.ProtoaugConfig)
    teen: classic.TeenConfig = field(default_factory=classic.TeenConfig)
    fecam: classic.FecamConfig = field(default_factory=classic.FecamConfig)
    ranpac: classic.RanpacConfig = field(default_factory=classic.RanpacConfig)
    il2a: exemplar_free.Il2aConfig = field(default_factory=exemplar_free.Il2aConfig)
    ssre: exemplar_free.SsreConfig = field(default_factory=exemplar_free.SsreConfig)
    praka: exemplar_free.PrakaConfig = field(default_factory=exemplar_free.PrakaConfig)
    fser: exemplar_free.FserConfig = field(default_factory=exemplar_free.FserConfig)
    topic: few_shot.TopicConfig = field(default_factory=few_shot.TopicConfig)
    cec: few_shot.CecConfig = field(default_factory=few_shot.CecConfig)
    cfscil: few_shot.CfscilConfig = field(default_factory=few_shot.CfscilConfig)
    der: rehearsal.DerConfig = field(default_factory=rehearsal.DerConfig)
    bic: rehearsal.BicConfig = field(default_factory=rehearsal.BicConfig)
    foster: rehearsal.FosterConfig = field(default_factory=rehearsal.FosterConfig)
    own: dict[str, JsonValue] = field(default_factory=dict)
