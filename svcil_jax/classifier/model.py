"""The public interface of a classifier."""

from pathlib import Path
from typing import Any

import numpy as np

from svcil_jax.classifier import evaluation, rejection
from svcil_jax.classifier.assessment import (
    Predictions,
    assess_inputs,
    predict_top_classes,
    select_labels,
)
from svcil_jax.classifier.audit import ClassifierAuditor
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.curation import (
    SampleChanges,
    SampleEditor,
    find_sample_hashes,
    list_samples,
)
from svcil_jax.classifier.inputs import build_input_pipeline
from svcil_jax.classifier.label_errors import list_label_errors
from svcil_jax.classifier.learner import ClassifierLearner
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.neighbors import find_neighbors
from svcil_jax.data.parallel_decode import ImageSources, infer_input_shape
from svcil_jax.errors import InputError, resolve_local_path
from svcil_jax.model.base import Dependencies, Model
from svcil_jax.model.encoders import InputEncoder
from svcil_jax.model.ingestion import Confirmation
from svcil_jax.model.labels import (
    Label,
    LabelInputs,
    find_label_indices,
    resolve_target_label,
)
from svcil_jax.model.preparation import confirm_similar_labels
from svcil_jax.model.record import PathLike
from svcil_jax.model.run_caches import clear_run_caches
from svcil_jax.model.samples import SampleIds, validate_ids
from svcil_jax.model.sources import ImageInputs
from svcil_jax.model.transaction import ModelUpdate
from svcil_jax.pretrained.files import NO_BACKBONE
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor


class Classifier(Model[ClassifierConfig, ClassifierLearner]):
    """An image classifier that learns and forgets classes. Use `create` or `open` to get one."""

    _resolver = CLASSIFIER_RESOLVER
    _learner_class = ClassifierLearner
    _auditor = ClassifierAuditor()

    @property
    def has_trainable_backbone(self) -> bool:
        """Whether the backbone trains from scratch, or has an adapter that trains in every task."""
        return self._learner.method.trainer.is_trainable

    @property
    def threshold(self) -> float:
        """The familiarity below which an image is rejected. It is 0 before `calibrate`."""
        return rejection.get_threshold(self._repository.refresh())

    def forget(
        self,
        *classes: Label,
        images: ImageInputs = None,
        labels: LabelInputs = None,
        monitor: Monitor = NULL_MONITOR,
    ) -> None:
        """Remove classes, and store the model.

        A backbone that trains has its upper stages trained again, on the other classes' images in
        memory and in `images`. Together these must show every class that stays.

        Args:
            *classes: The labels to remove.
            images: As for `learn`. They are not stored.
            labels: As for `learn`.
            monitor: Receives notices and progress.

        Raises:
            InputError: If a class is unknown or cannot be unlearned. Nothing has changed then.
        """
        if not classes:
            raise InputError("Name at least one class to forget.")
        if images is not None and not self.has_trainable_backbone:
            raise InputError("forget takes no images, because the backbone is frozen.")
        with self._begin_transaction(monitor) as (transaction, learner):
            state = transaction.state
            sources: ImageSources = []
            indices = np.zeros(0, np.int32)
            if images is not None:
                listed, indices = evaluation.list_known_sources(learner, images, labels, monitor)
                sources = listed.sources
            update = learner.forget(classes, sources, indices, transaction.cache)
            transaction.commit("forget", update, state.learned)
            clear_run_caches(self._repository.store.path)

    def list_samples(self, *classes: Label) -> list[dict[str, Label]]:
        """Return the `id` and `label` of each sample of `classes`, or of all, by class and id.

        Raises:
            InputError: If a class is unknown.
        """
        table = list_samples(self._get_current_learner())
        if classes:
            class_indices = find_label_indices(classes, table.classes)
            table = table.select_rows(np.isin(table.labels, class_indices))
        rows = sorted(zip(table.labels.tolist(), table.get_ids(table.hashes), strict=True))
        return [{"id": sample_id, "label": table.classes[index]} for index, sample_id in rows]

    def forget_samples(
        self,
        ids: SampleIds | None = None,
        *,
        images: ImageInputs = None,
        monitor: Monitor = NULL_MONITOR,
    ) -> SampleChanges:
        """Delete samples, and store the model. A class that loses all its samples is removed.

        Args:
            ids: One id or several, as `list_samples` returns them.
            images: Instead of `ids`: the samples' images or embeddings, as for `assess`.
            monitor: Receives notices and progress.

        Returns:
            What changed.

        Raises:
            InputError: If a sample is unknown or cannot be removed alone. Nothing has changed then.
        """
        if (ids is None) == (images is None):
            raise InputError("forget_samples requires exactly one of ids and images.")
        with self._begin_transaction(monitor) as (transaction, learner):
            editor = SampleEditor.create(learner)
            if ids is None:
                hashes = find_sample_hashes(learner, images, transaction.cache)
            else:
                hashes = list_samples(learner).resolve_ids(validate_ids(ids))
            update, changes = editor.move_samples(hashes, None, monitor)
            if changes:
                transaction.commit("forget_samples", update, update.state.learned)
                clear_run_caches(self._repository.store.path)
        return changes

    def relabel(
        self,
        label: Label,
        ids: SampleIds,
        *,
        yes: Confirmation = False,
        monitor: Monitor = NULL_MONITOR,
    ) -> SampleChanges:
        """Move samples to a class, and store the model. A class that loses all is removed.

        Args:
            label: A known or new class.
            ids: One id or several, as `list_samples` returns them.
            yes: Confirms a new `label` that differs from another only in case or whitespace.
            monitor: Receives notices and progress.

        Returns:
            What changed.

        Raises:
            InputError: If a sample is unknown or cannot be moved alone. Nothing has changed then.
        """
        with self._begin_transaction(monitor) as (transaction, learner):
            editor, classes = SampleEditor.create(learner), learner.state.classes
            hashes = list_samples(learner).resolve_ids(validate_ids(ids))
            label = resolve_target_label(classes, label)
            confirm_similar_labels([label], classes, yes)
            update, changes = editor.move_samples(hashes, label, monitor)
            if changes:
                transaction.commit("relabel", update, update.state.learned)
        return changes

    def merge(
        self,
        *classes: Label,
        into: Label,
        yes: Confirmation = False,
        monitor: Monitor = NULL_MONITOR,
    ) -> SampleChanges:
        """Move all samples of some classes to another, and store the model.

        Args:
            *classes: The labels that are removed, unless one is `into`.
            into: A known or new class.
            yes: As for `relabel`.
            monitor: Receives notices and progress.

        Returns:
            What changed.

        Raises:
            InputError: If a class is unknown, or the method cannot merge. Nothing has changed then.
        """
        if not classes:
            raise InputError("Name at least one class to merge.")
        with self._begin_transaction(monitor) as (transaction, learner):
            editor = SampleEditor.create(learner)
            other_classes, retained_class_mask = learner.exclude_classes(classes)
            into = resolve_target_label(learner.state.classes, into)
            if into not in learner.state.classes:
                confirm_similar_labels([into], other_classes, yes)
            update, changes = editor.merge_classes(~retained_class_mask, into, monitor)
            if changes:
                transaction.commit("merge", update, update.state.learned)
        return changes

    def predict(self, images: ImageInputs) -> np.ndarray:
        """Return the label of each of `images`, or None for a rejected one. See `assess`."""
        learner = self._get_fitted_learner()
        listed = learner.reader.list_sources(images, NULL_MONITOR)
        inputs = learner.encode(listed, self._repository.create_stage_cache(NULL_MONITOR, None))
        return select_labels(learner.state, predict_top_classes(learner, inputs.examples))

    def predict_proba(self, images: ImageInputs) -> np.ndarray:
        """Return, for each of `images`, the probability of each of `classes`. See `assess`."""
        return self.assess(images).probabilities

    def assess(
        self,
        images: ImageInputs,
        *,
        neighbors: int = 0,
        skip_unreadable: bool = False,
        monitor: Monitor = NULL_MONITOR,
        cache_directory: Path | None = None,
    ) -> Predictions:
        """Predict labels, probabilities and familiarity.

        Args:
            images: Images and directories, or embeddings if `backbone.name` is none.
            neighbors: The number of most similar stored samples to list for each image.
            skip_unreadable: Whether to continue without the images that cannot be decoded.
            monitor: Receives notices and progress.
            cache_directory: Keeps a frozen backbone's features for later calls.

        Returns:
            The predictions.

        Raises:
            InputError: If the model has no class, an image is invalid, or `neighbors` is
                requested of a model that does not store its samples' features.
        """
        if neighbors < 0:
            raise InputError(f"neighbors must not be negative, got {neighbors}.")
        learner = self._get_fitted_learner()
        bank = learner.feature_bank if neighbors else None
        listed = learner.reader.list_sources(images, monitor)
        cache = self._repository.create_stage_cache(monitor, cache_directory)
        inputs = learner.encode(listed, cache, skip_unreadable=skip_unreadable)
        predictions = assess_inputs(learner, listed, inputs)
        if bank is None:
            return predictions
        nearest = find_neighbors(bank, learner.state.learned, inputs.examples, neighbors)
        return predictions._replace(neighbors=nearest)

    def find_label_errors(
        self, images: ImageInputs = None, *, monitor: Monitor = NULL_MONITOR
    ) -> list[dict[str, Any]]:
        """List the samples that score higher under another label, when they are left out.

        Args:
            images: The learned files, as a directory, a manifest or paths, to add their `path`.
            monitor: Receives notices and progress.

        Returns:
            The rows that `svcil find-label-errors` prints, the most suspicious first.

        Raises:
            InputError: If the model does not store its samples' features.
        """
        cache = self._repository.create_stage_cache(monitor, None)
        return list_label_errors(self._get_fitted_learner(), images, cache)

    def calibrate(
        self,
        known_recall: float,
        images: ImageInputs = None,
        labels: LabelInputs = None,
        *,
        monitor: Monitor = NULL_MONITOR,
    ) -> float:
        """Store the familiarity threshold below which predictions have no label.

        Args:
            known_recall: The fraction of known images to accept. 1 removes the threshold.
            images: Held-out images, as for `learn`. Without them, the stored samples are used,
                and the threshold follows every later change of the model.
            labels: As for `learn`.
            monitor: Receives notices and progress.

        Returns:
            The threshold.

        Raises:
            InputError: If there are too few samples, or the model requires `images`.
        """
        if not 0 < known_recall <= 1:
            raise InputError(f"known_recall must be above 0 and at most 1, got {known_recall}.")
        self._get_fitted_learner()
        with self._begin_transaction(monitor) as (transaction, learner):
            if known_recall == 1:
                calibration = None
            elif images is None:
                calibration = learner.calibrate(float(known_recall))
            else:
                listed, _ = evaluation.list_known_sources(learner, images, labels, monitor)
                scores = evaluation.score_held_out_sources(learner, listed, transaction.cache)
                calibration = rejection.Calibration.fit(scores, float(known_recall), "images")
            if calibration:
                calibration.check_sample_count()
            state = rejection.set_calibration(learner.state, calibration)
            transaction.commit("calibrate", ModelUpdate(state, {}), state.learned)
        return rejection.get_threshold(state)

    def embed(self, images: ImageInputs, *, monitor: Monitor = NULL_MONITOR) -> np.ndarray:
        """Compute the features of images, which a model of `backbone.name` none can learn.

        Args:
            images: As for `assess`.
            monitor: Receives notices and progress.

        Returns:
            float32 features of shape (count, width). A frozen backbone's are its unquantized
            output, and a trainable backbone's have unit length.

        Raises:
            InputError: If an image is invalid, or the backbone is absent or not trained yet.
        """
        is_trained = self.has_trainable_backbone or self.config.backbone.has_adapter
        learner = self._get_fitted_learner() if is_trained else self._get_current_learner()
        cache = self._repository.create_stage_cache(monitor, None)
        return learner.embed(images, cache)

    def evaluate(
        self,
        images: ImageInputs,
        labels: LabelInputs = None,
        *,
        reject_below: float | None = None,
        skip_unreadable: bool = False,
        monitor: Monitor = NULL_MONITOR,
    ) -> dict[str, Any]:
        """Measure the model on labelled images. Unknown classes count only toward rejection.

        Args:
            images: As for `learn`.
            labels: As for `learn`.
            reject_below: Replaces the threshold that `calibrate` stored.
            skip_unreadable: Whether to continue without the images that cannot be decoded.
            monitor: Receives notices and progress.

        Returns:
            The object that `svcil evaluate --json` prints.

        Raises:
            InputError: If no image is readable and of a known class.
        """
        learner = self._get_fitted_learner()
        threshold = rejection.get_threshold(learner.state) if reject_below is None else reject_below
        listed = learner.reader.list_labelled_sources(images, labels, [], monitor)
        cache = self._repository.create_stage_cache(monitor, None)
        return evaluation.evaluate_sources(learner, listed, threshold, cache, skip_unreadable)

    def export(self, path: PathLike) -> None:
        """Write the classifier as one file that runs without this package.

        Args:
            path: The output file. The suffix .onnx selects ONNX, and any other `jax.export`.

        Raises:
            InputError: If `path` is inside the model or is not an export, or conversion fails.
        """
        from svcil_jax.classifier import export, export_file

        learner, path = self._get_fitted_learner(), resolve_local_path(path)
        if path.resolve().is_relative_to(self._repository.store.path):
            raise InputError(f"{path} must be a file outside the model, such as out.jax.")
        export_file.check_output_path(path)
        if is_onnx := path.suffix.lower() == ".onnx":
            learner = learner.with_float32_backbone()  # Few runtimes have bfloat16.
        chain = learner.pipeline.build_export_chain()
        chain += learner.method.predictor(learner.state.to_arrays())
        encoder = learner.build_encoder([], self._repository.create_stage_cache(NULL_MONITOR, None))
        assert isinstance(encoder, InputEncoder)  # Other pipelines have no export chain.
        serialize = export.export_onnx if is_onnx else export.export_jax
        classes, threshold = learner.state.classes, rejection.get_threshold(learner.state)
        export_file.write_export(path, serialize(encoder.resize_spec, chain, classes, threshold))

    @classmethod
    def _resolve_dependencies(cls, config: ClassifierConfig) -> Dependencies:
        method = build_method(config)
        method.memory.validate()
        pipeline = build_input_pipeline(method)
        if config.backbone.frozen:  # Otherwise the first images decide the shape.
            method.check_capacity(1, pipeline.get_example_shape(()))
        return pipeline.resolve_dependencies()


def check_learnable(config: ClassifierConfig, class_count: int, images: ImageSources) -> None:
    """Raise InputError if a new model of `config` could not learn so many classes of `images`."""
    method = build_method(config)
    method.memory.validate()
    if config.backbone.name == NO_BACKBONE:
        raise InputError("An experiment reads images, so backbone.name must not be none.")
    shape = () if config.backbone.frozen else infer_input_shape(images, config.backbone.image_size)
    method.check_capacity(class_count, build_input_pipeline(method).get_example_shape(shape))
