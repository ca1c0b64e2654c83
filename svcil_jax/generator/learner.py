"""Learning and forgetting on one state of a generator."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from svcil_jax.data.parallel_decode import ImageSources
from svcil_jax.errors import InputError
from svcil_jax.generator.architectures import build_architecture
from svcil_jax.generator.config import GeneratorConfig
from svcil_jax.generator.methods import METHODS
from svcil_jax.generator.methods.base import Method, Phase, Task
from svcil_jax.generator.prior import LatentPrior
from svcil_jax.model.encoders import InputEncoder, build_pixel_encoder, encode_inputs
from svcil_jax.model.ingestion import TrainingData
from svcil_jax.model.labels import Label, find_label_indices
from svcil_jax.model.learner import Learner
from svcil_jax.model.state import ModelState
from svcil_jax.model.transaction import ModelUpdate
from svcil_jax.training.stage_cache import StageCache
from svcil_jax.training.step import build_adam_step

_MAX_IMAGE_VALUE_COUNT = 128 * 128 * 3  # In the MLP, each value costs 1,024 parameters.


class GeneratorLearner(Learner[GeneratorConfig]):
    """Trains the phases that a generator's method builds from its state."""

    @cached_property
    def method(self) -> Method:
        """The method that the config selects."""
        return METHODS[self.state.config.method](self.state.config)

    @property
    def forgotten(self) -> list[Label]:
        """The labels that were forgotten and have not been relearned."""
        return [label for label in self.state.labels if label not in self.state.classes]

    @property
    def trains_on_repeated_images(self) -> bool:
        return self.method.needs_old_images

    def build_encoder(self, sources: ImageSources, cache: StageCache) -> InputEncoder:
        return build_pixel_encoder(sources, self.state.config.vae, self.state)

    def check_capacity(self, class_count: int, image_shape: tuple[int, ...]) -> None:
        check_image_shape(image_shape)

    def learn(self, data: TrainingData, cache: StageCache) -> ModelUpdate[GeneratorConfig]:
        state, changes = self.state, data.changes
        labels, indices = data.index_labels(state.labels)
        # A class whose examples are replaced is initialized again, like a new class.
        task = self._build_task(data.examples, labels, changes.added | changes.replaced, cache)
        step_count = state.config.learn.steps if state.labels else state.config.pretrain.steps
        trained = self._train(task, self.method.build_learning_phase(task, indices), step_count)
        classes = state.classes + [label for label in labels if label in changes.added]
        return ModelUpdate(replace(trained, classes=classes, labels=labels), {})

    def forget(
        self, labels: Sequence[Label], sources: ImageSources, cache: StageCache
    ) -> ModelUpdate[GeneratorConfig]:
        """Train classes to generate the surrogate.

        Args:
            labels: The classes to forget.
            sources: The surrogate images if `forget.surrogate` is `new_class`. Otherwise empty.
            cache: Holds the checkpoints.

        Returns:
            The model without these classes.

        Raises:
            InputError: If a label is not a class, or `sources` conflicts with `forget.surrogate`.
        """
        state, config = self.state, self.state.config.forget
        if not labels:
            raise InputError("Name at least one class to forget.")
        indices = np.unique(find_label_indices(labels, state.labels)).astype(np.int32)
        labels = [state.labels[index] for index in indices]
        if forgotten := [label for label in labels if label not in state.classes]:
            raise InputError(f"The class {forgotten[0]!r} is forgotten already.")
        if config.surrogate == "none":
            raise InputError("This model cannot forget, because its forget.surrogate is none.")
        images = encode_inputs(sources, self.build_encoder(sources, cache), cache.monitor).examples
        if bool(len(images)) != (config.surrogate == "new_class"):
            rule = "takes no images" if len(images) else "needs images to replace the class"
            raise InputError(f"forget {rule}, because forget.surrogate is {config.surrogate}.")
        task = self._build_task(images, state.labels, [], cache)
        trained = self._train(task, self.method.build_forgetting_phase(task, indices), config.steps)
        classes = [label for label in state.classes if label not in labels]
        return ModelUpdate(replace(trained, classes=classes), {})

    def _build_task(
        self, images: np.ndarray, labels: list[Label], new: Collection[Label], cache: StageCache
    ) -> Task:
        """Build a task for all of `labels`, and initialize the parameters of the `new` ones."""
        state, config, method = self.state, self.state.config, self.method
        rng = state.create_rng(config.seed)
        architecture = build_architecture(config.vae, images.shape[1:], len(labels))
        weights = state.weights or method.initialize_weights(architecture, images)
        weights = architecture.resize_labels(weights, architecture.label_capacity)
        new_indices = [index for index, label in enumerate(labels) if label in new]
        fan_in = None if method.uses_large_label_weights else len(labels)
        active = [label for label in state.classes if label not in new]
        return Task(
            architecture=architecture,
            weights=architecture.add_labels(weights, new_indices, rng, fan_in),
            kept=state.kept,
            prior=LatentPrior.from_arrays(state.kept, architecture.latent_size),
            images=images,
            label_count=len(labels),
            active_labels=np.array(find_label_indices(active, state.labels), np.int32),
            forgotten_labels=np.array(find_label_indices(self.forgotten, state.labels), np.int32),
            rng=rng,
            cache=cache,
        )

    def _train(self, task: Task, phase: Phase, step_count: int) -> ModelState[GeneratorConfig]:
        adam, seed = self.state.config.train, task.draw_seed()
        weights = task.weights if phase.weights is None else phase.weights
        if step_count:
            step = build_adam_step(phase.loss, adam.learning_rate, step_count, adam.anneal)
            weights = task.cache.train(
                step, weights, phase.sampler, step_count=step_count, seed=seed
            )
        kept = phase.build_kept(weights)
        weights = task.architecture.resize_labels(weights, task.label_count)
        return replace(self.state, weights=weights, kept=kept)


def check_image_shape(image_shape: Sequence[int]) -> None:
    """Raise InputError if images of `image_shape` are too large for a generator."""
    if math.prod(image_shape) > _MAX_IMAGE_VALUE_COUNT:
        raise InputError(
            f"Images of shape {tuple(image_shape)} are too large for a generator, which supports "
            f"{_MAX_IMAGE_VALUE_COUNT} values per image (128 × 128 × 3). Set vae.image_size."
        )
