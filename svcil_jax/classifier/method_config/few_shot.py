"""Few-shot baselines, with their settings."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from svcil_jax.config.fields import NonNegativeFloat, PositiveFloat, PositiveInt, config_field

METHOD_NAMES = ["topic", "cec", "cfscil"]


@dataclass(frozen=True)
class TopicConfig:
    """Settings of the method `topic`."""

    weight: NonNegativeFloat = config_field(350.0, "topic: the weight of the anchor loss.")
    anchor_ce: NonNegativeFloat = config_field(
        1.0, "topic: the weight of cross-entropy on the anchors. The authors' loss has none."
    )
    min_steps: PositiveInt = config_field(70, "topic: the minimum step count of a later task.")


@dataclass(frozen=True)
class CecConfig:
    """Settings of the method `cec`."""

    ways: PositiveInt = config_field(15, "cec: the maximum number of base classes in an episode.")
    shots: PositiveInt = config_field(1, "cec: an episode's support images of each class.")
    queries: PositiveInt = config_field(15, "cec: an episode's query images of each class.")
    length: PositiveFloat = config_field(
        0.8, "cec: the image count of all episodes, relative to that of train.epochs."
    )
    learning_rate: PositiveFloat = config_field(0.0002, "cec: SGD's learning rate in episodes.")


@dataclass(frozen=True)
class CfscilConfig:
    """Settings of the method `cfscil`."""

    mode: Annotated[int, Field(ge=1, le=3)] = config_field(
        3, "cfscil: 1 fixes the projection; 2 refits it to bipolar prototypes, 3 to nudged ones."
    )
    width: PositiveInt = config_field(512, "cfscil: the output size of the projection.")
    ways: PositiveInt = config_field(60, "cfscil: the maximum number of classes in an episode.")
    shots: PositiveInt = config_field(5, "cfscil: an episode's support images of each class.")
    queries: PositiveInt = config_field(10, "cfscil: an episode's query images of each class.")
    length: PositiveFloat = config_field(
        1.0, "cfscil: the image count of all episodes, relative to that of train.epochs."
    )
    learning_rate: PositiveFloat = config_field(
        0.01, "cfscil: SGD's rate in episodes, and when it refits the projection."
    )
