"""The public interface of a generator."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from svcil_jax.errors import InputError
from svcil_jax.generator.architectures import build_architecture
from svcil_jax.generator.audit import GeneratorAuditor
from svcil_jax.generator.config import GeneratorConfig
from svcil_jax.generator.learner import GeneratorLearner
from svcil_jax.generator.prior import LatentPrior
from svcil_jax.generator.resolver import GENERATOR_RESOLVER
from svcil_jax.model.base import Dependencies, Model
from svcil_jax.model.labels import Label, find_label_indices
from svcil_jax.model.run_caches import clear_run_caches
from svcil_jax.model.sources import ImageInputs
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor

_MAX_SAMPLED_BYTES = 2**32


class Generator(Model[GeneratorConfig, GeneratorLearner]):
    """A conditional VAE that learns and forgets classes. Construct it with `create` or `open`."""

    _resolver = GENERATOR_RESOLVER
    _learner_class = GeneratorLearner
    _auditor = GeneratorAuditor()

    @property
    def forgotten(self) -> list[Label]:
        """The labels that were forgotten and have not been relearned."""
        return self._get_current_learner().forgotten

    def forget(
        self,
        *classes: Label,
        images: ImageInputs = None,
        monitor: Monitor = NULL_MONITOR,
        cache_directory: Path | None = None,
    ) -> None:
        """Train classes to generate a surrogate, and store the model.

        Args:
            *classes: The labels to forget.
            images: The surrogate, if `forget.surrogate` is `new_class`. Otherwise it is noise.
            monitor: Receives notices and progress.
            cache_directory: Keeps intermediate results for other models with the same inputs.

        Raises:
            InputError: If a label is not a class, or `images` conflicts with `forget.surrogate`.
            DivergedError: If training produces a value that is not finite.
        """
        with self._begin_transaction(monitor, cache_directory) as (transaction, learner):
            listed = learner.reader.list_sources([] if images is None else images, monitor)
            update = learner.forget(classes, listed.sources, transaction.cache)
            transaction.commit("forget", update, transaction.state.learned)
            clear_run_caches(self._repository.store.path)

    def sample(
        self, classes: Label | Iterable[Label] | None = None, count: int = 10, *, seed: int = 0
    ) -> np.ndarray:
        """Generate images.

        Args:
            classes: One or more labels, which may be forgotten. None selects all current classes.
            count: The number of images for each label.
            seed: Determines the latents.

        Returns:
            uint8 images of shape (labels · count, height, width, channels), grouped by label.

        Raises:
            InputError: If a label is unknown, none is selected, or `count` or `seed` is invalid.
        """
        state = self._repository.refresh()
        if classes is None:
            classes = state.classes
        elif isinstance(classes, str) or not isinstance(classes, Iterable):
            classes = [classes]
        if not (indices := find_label_indices(classes, state.labels)):
            raise InputError(f"There is no class to sample in {self._repository.store.path}.")
        image_shape = state.image_shape or ()
        row_bytes = max(math.prod(image_shape), 8 * self.config.vae.latents, 256)
        max_count = _MAX_SAMPLED_BYTES // (len(indices) * row_bytes)
        if not isinstance(count, int | np.integer) or not 0 < count <= max_count:
            raise InputError(f"count must be an integer from 1 to {max_count}, got {count!r}.")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"seed must be a non-negative integer, got {seed!r}.")
        architecture = build_architecture(self.config.vae, image_shape, len(state.labels))
        prior = LatentPrior.from_arrays(state.kept, architecture.latent_size)

        def sample_latents(index: int) -> np.ndarray:
            # Separate streams make a sample independent of `count` and of the other labels.
            rng = np.random.default_rng([seed, index])
            noise = rng.standard_normal((count, architecture.latent_size), np.float32)
            noise *= self.config.sample.temperature
            return prior.transform_noise(noise, np.full(count, index), *rng.spawn(1))

        latents = np.concatenate([*map(sample_latents, indices)])
        return architecture.sample(state.weights, latents, np.repeat(indices, count))

    @classmethod
    def _resolve_dependencies(cls, config: GeneratorConfig) -> Dependencies:
        return {}, lambda directory: None
