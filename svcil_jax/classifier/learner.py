"""Learning and forgetting on one state of a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from svcil_jax.classifier import adaptation, rejection, relabelling
from svcil_jax.classifier.adaptation import AdapterSamples
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.heads.svm import BalancedSvmHead
from svcil_jax.classifier.inputs import (
    EmbeddingPipeline,
    InputPipeline,
    PretrainedPipeline,
    build_input_pipeline,
)
from svcil_jax.classifier.memory.bank_memory import FeatureBankMemory
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.methods.base import Method
from svcil_jax.classifier.methods.registry import build_method
from svcil_jax.classifier.predictor import Predictor
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.unlearning_images import check_unlearning_images
from svcil_jax.data.parallel_decode import ImageSources
from svcil_jax.errors import InputError
from svcil_jax.model.encoders import EncodedInputs, Encoder, encode_inputs
from svcil_jax.model.ingestion import TrainingData
from svcil_jax.model.labels import Label, find_label_indices
from svcil_jax.model.learner import Learner
from svcil_jax.model.samples import SampleTable
from svcil_jax.model.sources import ImageInputs, SourceList, SourceReader
from svcil_jax.model.state import HistoryEntry, ModelState
from svcil_jax.model.transaction import ModelUpdate
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.loader import BackboneLoader
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.training.stage_cache import StageCache


@dataclass(frozen=True)
class ClassifierLearner(Learner[ClassifierConfig]):
    """Connects a classifier's state to its method."""

    # Shared with the learners of later states, so that a pretrained backbone loads once.
    _loaders: dict[tuple[BackboneConfig, bool], BackboneLoader] = field(default_factory=dict)

    removes_emptied_classes = True

    @cached_property
    def method(self) -> Method:
        config, legacy = self.state.config, self.state.has_legacy_preprocessing
        loader = BackboneLoader(config.backbone, self.assets_directory, legacy)
        return build_method(config, self._loaders.setdefault((config.backbone, legacy), loader))

    @cached_property
    def pipeline(self) -> InputPipeline:
        return build_input_pipeline(self.method, self.state.weights.get("adapter"))

    @cached_property
    def predictor(self) -> Predictor:
        chain = self.method.predictor(self.state.to_arrays())
        return Predictor.create(chain, len(self.state.classes))

    @cached_property
    def feature_bank(self) -> FeatureBank:
        """The samples' stored features. Raises InputError if the method has none."""
        if not isinstance(self.method.memory, FeatureBankMemory):
            config = self.state.config
            raise InputError(
                f"This requires the stored features of each sample, which the method "
                f"{config.method} with backbone.name={config.backbone.name} does not have. The "
                "method svcil on a frozen backbone has them."
            )
        return FeatureBank.from_arrays(self.state.kept)

    @property
    def reader(self) -> SourceReader:
        return SourceReader(takes_embeddings=isinstance(self.pipeline, EmbeddingPipeline))

    @property
    def has_fixed_features(self) -> bool:
        return not self.method.trainer.is_trainable

    @property
    def trains_on_repeated_images(self) -> bool:
        return self.method.trainer.is_trainable

    def with_float32_backbone(self) -> Self:
        """Return a learner of this state whose pretrained backbone computes in float32."""
        config = self.state.config
        if config.backbone.precision != "bfloat16":
            return self
        config = replace(config, backbone=replace(config.backbone, precision="float32"))
        return replace(self, state=replace(self.state, config=config), _loaders={})

    def build_encoder(self, sources: ImageSources, cache: StageCache) -> Encoder:
        return self.pipeline.build_encoder(sources, self.state, cache)

    def encode(
        self, listed: SourceList, cache: StageCache, *, skip_unreadable: bool = False
    ) -> EncodedInputs:
        """Return the examples of the sources in `listed`. See `encode_inputs`."""
        encoder = self.build_encoder(listed.sources, cache)
        return encode_inputs(
            listed.sources, encoder, cache.monitor, skip_unreadable=skip_unreadable
        )

    def check_capacity(self, class_count: int, image_shape: tuple[int, ...]) -> None:
        self.method.check_capacity(class_count, self.pipeline.get_example_shape(image_shape))

    def check_training_data(self, data: TrainingData) -> None:
        AdapterSamples.from_state(self.state).check_training_data(data)
        if self._needs_first_adapter and len(set(data.labels)) < 2:
            raise InputError(
                "backbone.adapter=lora requires at least 2 classes in the first task, got 1. Add "
                "another class, or remove backbone.adapter."
            )

    def find_emptied_classes(self, data: TrainingData) -> list[Label]:
        return relabelling.find_emptied_classes(self.method, self.state, data)

    def update_ids(self, learned: SampleTable) -> ModelUpdate[ClassifierConfig]:
        update, cap = super().update_ids(learned), self.state.config.memory.bytes
        if cap and update.state.memory_bytes > max(cap, self.state.memory_bytes):
            raise InputError(
                f"With these ids the memory would have {update.state.memory_bytes} bytes, but "
                f"memory.bytes is {cap}. Nothing has changed. Learn the images with --replace."
            )
        return update

    def learn(self, data: TrainingData, cache: StageCache) -> ModelUpdate[ClassifierConfig]:
        state = self.state
        old_classes, kept = state.classes, state.kept
        if data.emptied_classes:
            old_classes, retained_class_mask = self.exclude_classes(data.emptied_classes)
            AdapterSamples.from_state(state).check_classes_retained(old_classes)
            kept = self.method.without(kept, retained_class_mask) if old_classes else {}
        classes, labels = data.index_labels(old_classes)
        metrics: HistoryEntry = {}
        task = Task(
            examples=data.examples,
            labels=labels,
            hashes=data.hashes,
            classes=len(classes),
            rng=state.create_rng(state.config.seed),
            old=state.weights,
            kept=kept,
            measure=metrics.update,
            monitor=cache.monitor,
            overhead_bytes=data.learned.nbytes,
            repeated_mask=data.repeated_mask if data.repeated_mask.any() else None,
            removal=relabelling.get_sample_removal(data, old_classes),
        )
        if self._needs_first_adapter:
            weights = adaptation.train_first_adapter(self.method, task, cache)
            pipeline = PretrainedPipeline(self.method.backbone_loader, weights["adapter"])
            features = pipeline.encode_pixels(task.examples, state, cache)
            task = replace(task, examples=features, old=weights)
        weights, kept = self.method.learn(task, cache)
        next_state = replace(state, classes=classes, labels=classes, weights=weights, kept=kept)
        return ModelUpdate(next_state, metrics)

    def forget(
        self,
        forgotten: Sequence[Label],
        sources: ImageSources,
        labels: np.ndarray,
        cache: StageCache,
    ) -> ModelUpdate[ClassifierConfig]:
        """Remove classes.

        Args:
            forgotten: Their labels.
            sources: Images for unlearning, beside those in memory.
            labels: The class index of each image.
            cache: Holds the checkpoints.

        Returns:
            The model without those classes. With no class left, it has no weights.

        Raises:
            InputError: If a label is unknown, or the backbone cannot unlearn the classes.
        """
        state = self.state
        classes, retained_class_mask = self.exclude_classes(forgotten)
        next_state = replace(state, classes=classes, labels=classes, weights={}, kept={})
        if not classes:
            return ModelUpdate(next_state, {})
        AdapterSamples.from_state(state).check_classes_retained(classes)
        examples, hashes = np.zeros(0), np.zeros(0, np.uint64)
        metrics: HistoryEntry = {}
        has_few_images, is_trainable = False, self.method.trainer.is_trainable
        if is_trainable:
            self._check_unlearnable(retained_class_mask)
            inputs = encode_inputs(sources, self.build_encoder(sources, cache), cache.monitor)
            examples, hashes = inputs.examples, inputs.hashes
            has_few_images = check_unlearning_images(
                state, self.method.memory, retained_class_mask, labels, hashes
            )
        task = Task(
            examples=examples,
            labels=labels,
            hashes=hashes,
            classes=len(state.classes),
            rng=state.create_rng(state.config.seed),
            old=state.weights,
            kept=state.kept,
            monitor=cache.monitor,
            measure=metrics.update if is_trainable else dict,
            overhead_bytes=state.learned.select_classes(classes).nbytes,
            has_few_images=has_few_images,
        )
        weights, kept = self.method.forget(task, retained_class_mask, cache)
        return ModelUpdate(replace(next_state, weights=weights, kept=kept), metrics)

    def finalize_state(
        self, state: ModelState[ClassifierConfig], monitor: Monitor
    ) -> ModelState[ClassifierConfig]:
        calibration = rejection.Calibration.from_state(state)
        if not calibration or state.kept is self.state.kept:
            return state
        if calibration.source == "images":
            monitor.notice("The rejection threshold predates this change. Calibrate it again.")
            return state
        calibration = rejection.calibrate_on_samples(state, calibration.known_recall)
        return rejection.set_calibration(state, calibration)

    def calibrate(self, known_recall: float) -> rejection.Calibration:
        """Fit a rejection threshold to the stored features.

        Raises:
            InputError: If they do not show the familiarity of unseen images.
        """
        config = self.state.config
        # A sample cannot be left out of an adapter, which makes it seem more familiar.
        is_biased = config.memory.is_capped or config.backbone.has_adapter
        if not isinstance(self.method.head, BalancedSvmHead) or is_biased:
            raise InputError(
                "This model can be calibrated only on held-out images of its classes. Give them "
                "with --images. The stored samples suffice for the method svcil on a frozen "
                "backbone with no memory cap and no adapter."
            )
        return rejection.calibrate_on_samples(self.state, known_recall)

    def embed(self, images: ImageInputs, cache: StageCache) -> np.ndarray:
        """Return the result of `Classifier.embed`."""
        pipeline = self.pipeline
        if isinstance(pipeline, EmbeddingPipeline):
            raise InputError("embed requires a backbone, but backbone.name is none.")
        sources = self.reader.list_sources(images, cache.monitor).sources
        encoder = self.build_encoder(sources, cache)
        if isinstance(pipeline, PretrainedPipeline):
            encoder = replace(encoder, encode=pipeline.backbone.compute_features)
            return encode_inputs(sources, encoder, cache.monitor).examples.astype(np.float32)
        pixels = encode_inputs(sources, encoder, cache.monitor).examples
        return np.asarray(self.method.trainer.extract_features(self.state.weights, pixels))

    def exclude_classes(self, labels: Sequence[Label]) -> tuple[list[Label], np.ndarray]:
        """Return the classes other than `labels`, and their mask."""
        classes = self.state.classes
        mask = ~np.isin(np.arange(len(classes)), find_label_indices(labels, classes))
        return list(compress(classes, mask)), mask

    @property
    def _needs_first_adapter(self) -> bool:
        state = self.state
        return state.config.backbone.has_adapter and self.has_fixed_features and not state.weights

    def _check_unlearnable(self, retained_class_mask: np.ndarray) -> None:
        config = self.state.config
        if config.backbone.has_adapter:
            raise InputError(
                f"This classifier cannot forget: {config.method} trains its adapter in every task. "
                f"{adaptation.REMEDY}"
            )
        cause = f"Its backbone, {config.backbone.name}, was trained on the class"
        if not self.method.can_forget:
            raise InputError(
                f"This classifier cannot forget. {cause}, and what {config.method} stores would "
                "not match a changed backbone. The method svcil can forget."
            )
        if retained_class_mask.sum() == 1:
            raise InputError(
                f"This classifier cannot forget all classes but one. {cause}, and one class gives "
                "no training signal. Forget them all, and learn that one again."
            )
