"""Experiment configs: a model's config, extended by the data and the protocol."""

from dataclasses import dataclass, field
from typing import Literal

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.config.fields import NonNegativeInt, PositiveInt, Seed, config_field
from svcil_jax.data.config import DataConfig
from svcil_jax.generator.config import GeneratorConfig
from svcil_jax.nets.config import BACKBONE_NAME_HELP, BackboneConfig, NonEmptyStr


@dataclass(frozen=True)
class ProtocolConfig:
    """The `protocol` section for a classifier: the division of the classes into tasks."""

    order: Seed | Literal["natural"] | tuple[NonNegativeInt, ...] = config_field(
        1993, "The class order: a seed, natural, or a list of class indices."
    )
    classes: PositiveInt | None = config_field(None, "The number of classes to use; null is all.")
    base: PositiveInt = config_field(2, "Classes in the first task.")
    increment: PositiveInt | tuple[PositiveInt, ...] = config_field(
        2, "Classes in each later task, or a list with the size of each."
    )
    shots: PositiveInt | None = config_field(
        None, "The maximum number of training images per class after the first task."
    )
    forget: NonNegativeInt | None = config_field(None, "A class index to forget last, and audit.")
    forget_images: PositiveInt | None = config_field(
        None, "Training images per class that this forget receives, in addition to the memory."
    )


@dataclass(frozen=True)
class _ExperimentBackboneConfig(BackboneConfig):
    name: NonEmptyStr = config_field("resnet18", BACKBONE_NAME_HELP)


@dataclass(frozen=True)
class ClassificationConfig(ClassifierConfig):
    """The config of an experiment on a classifier."""

    backbone: _ExperimentBackboneConfig = field(default_factory=_ExperimentBackboneConfig)
    data: DataConfig = field(default_factory=DataConfig)
    protocol: ProtocolConfig = field(default_factory=ProtocolConfig)


@dataclass(frozen=True)
class ReplacementConfig:
    """The `protocol` section for a generator. By default, one class replaces another."""

    forget: NonNegativeInt = config_field(9, "The index of the class to forget.")
    learn: NonNegativeInt = config_field(1, "The index of the class to hold out, and learn last.")
    equal_compute: bool = config_field(
        False, "Where nothing is forgotten, spend that compute on more learning steps."
    )
    sequence: tuple[str, ...] | None = config_field(
        None, "A custom protocol, such as [learn 0 1, learn 2, forget 0]."
    )
    joint: bool = config_field(False, "Also train on all classes at once, as a recall baseline.")
    audit: bool = config_field(False, "Audit the forgotten class, and a model that never saw it.")


@dataclass(frozen=True)
class JudgeConfig:
    """The `judge` section: the classifier that scores a generator's samples."""

    steps: PositiveInt = config_field(2000, "Training steps of the judge, a CNN over all classes.")
    samples: PositiveInt = config_field(10_000, "Samples per class that the judge scores.")


@dataclass(frozen=True)
class GenerationConfig(GeneratorConfig):
    """The config of an experiment on a generator."""

    data: DataConfig = field(default_factory=DataConfig)
    protocol: ReplacementConfig = field(default_factory=ReplacementConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)


ExperimentConfig = ClassificationConfig | GenerationConfig
