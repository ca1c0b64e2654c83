"""The interface between the shared model facade and one kind of model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from svcil_jax.data.parallel_decode import ImageSources
from svcil_jax.model.encoders import Encoder
from svcil_jax.model.ingestion import TrainingData
from svcil_jax.model.labels import Label
from svcil_jax.model.samples import SampleTable
from svcil_jax.model.sources import SourceReader
from svcil_jax.model.state import ModelState
from svcil_jax.model.transaction import ModelUpdate
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.training.stage_cache import StageCache


@dataclass(frozen=True)
class Learner[Config](ABC):
    """The operations on one state of a model. They return updates, and store nothing.

    Attributes:
        state: The state to operate on.
        assets_directory: Holds the model's copy of a pretrained backbone, if it has one.
    """

    state: ModelState[Config]
    assets_directory: Path

    removes_emptied_classes: ClassVar[bool] = False  # those that `find_emptied_classes` returns

    @property
    def reader(self) -> SourceReader:
        """Lists the inputs of this model."""
        return SourceReader(takes_embeddings=False)

    @property
    def has_fixed_features(self) -> bool:
        """Whether the model learns from features that never change, as opposed to pixels."""
        return False

    @property
    @abstractmethod
    def trains_on_repeated_images(self) -> bool:
        """Whether `learn` also receives the given images that the model has already learned."""

    @abstractmethod
    def build_encoder(self, sources: ImageSources, cache: StageCache) -> Encoder:
        """Return the encoder from `sources` to the examples that `learn` takes."""

    @abstractmethod
    def check_capacity(self, class_count: int, image_shape: tuple[int, ...]) -> None:
        """Raise InputError if the model cannot hold `class_count` classes of such images."""

    def check_training_data(self, data: TrainingData) -> None:  # noqa: B027 (an optional hook)
        """Raise InputError if the model cannot learn `data`. In a dry run it has no examples."""

    def find_emptied_classes(self, data: TrainingData) -> list[Label]:
        """Return the classes that lose all their examples to other labels.

        Raises:
            InputError: If the model cannot relabel these images.
        """
        return sorted(set(data.previous_labels.values()) - data.list_populated_classes())

    def update_ids(self, learned: SampleTable) -> ModelUpdate[Config]:
        """Return the model with `learned`, in which only ids differ from its own samples.

        Raises:
            InputError: If the ids exceed the model's memory cap.
        """
        return ModelUpdate(self.state.with_learned(learned), {})

    def finalize_state(self, state: ModelState[Config], monitor: Monitor) -> ModelState[Config]:
        """Return an operation's resulting `state`, with whatever derives from it up to date."""
        return state

    @abstractmethod
    def learn(self, data: TrainingData, cache: StageCache) -> ModelUpdate[Config]:
        """Return the model after it has learned `data`."""
