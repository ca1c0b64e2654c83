"""A classifier's input pipeline: pixels for a network that trains, features or embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from svcil_jax.classifier.features import quantize_features
from svcil_jax.data.inputs import check_array_shape
from svcil_jax.data.parallel_decode import ImageSources
from svcil_jax.errors import InputError
from svcil_jax.model.base import Dependencies
from svcil_jax.model.encoders import EmbeddingEncoder, Encoder, InputEncoder, build_pixel_encoder
from svcil_jax.model.state import ModelState
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.files import NO_BACKBONE
from svcil_jax.pretrained.loader import BackboneLoader
from svcil_jax.runtime import devices
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.stage_cache import StageCache

if TYPE_CHECKING:
    from svcil_jax.classifier.methods.base import Method
    from svcil_jax.pretrained.backbone import PretrainedBackbone

_PIXELS_PER_STAGE = 256 * 224 * 224  # of the images whose features are cached together
_IMAGE_KEYS = "image_size", "resize", "value_range", "revision", "precision", "adapter"


class InputPipeline(Protocol):
    """Everything that depends on whether examples are pixels, pretrained features or embeddings."""

    def build_encoder(self, sources: ImageSources, state: ModelState, cache: StageCache) -> Encoder:
        """Return the encoder from `sources` to examples."""

    def get_example_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the example of one preprocessed image."""

    def build_export_chain(self) -> list[Callable]:
        """Return the functions from preprocessed images to examples."""

    def resolve_dependencies(self) -> Dependencies:
        """Return the settings that a new model pins, and the function that installs its files."""


@dataclass(frozen=True)
class PixelPipeline:
    """Examples are the preprocessed images."""

    config: BackboneConfig

    def build_encoder(
        self, sources: ImageSources, state: ModelState, cache: StageCache
    ) -> InputEncoder:
        return build_pixel_encoder(sources, self.config, state)

    def get_example_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return image_shape

    def build_export_chain(self) -> list[Callable]:
        return []

    def resolve_dependencies(self) -> Dependencies:
        return {}, lambda directory: None


@dataclass(frozen=True)
class EmbeddingPipeline:
    """Examples are the user's embeddings, quantized. The first that are learned fix the width."""

    config: BackboneConfig

    def build_encoder(
        self, sources: ImageSources, state: ModelState, cache: StageCache
    ) -> EmbeddingEncoder:
        shape = np.shape(sources)[1:]
        if state.image_shape and shape != state.image_shape:
            raise InputError(
                f"The model takes embeddings of width {state.image_shape[0]}, got width "
                f"{shape[0]}. Compute them with the network that computed the learned ones."
            )
        return EmbeddingEncoder(shape, _quantize_embeddings)

    def get_example_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return image_shape or (1,)  # A new model has no width yet.

    def build_export_chain(self) -> list[Callable]:
        raise InputError("An export takes images, so backbone.name must not be none.")

    def resolve_dependencies(self) -> Dependencies:
        for key in _IMAGE_KEYS:
            if getattr(self.config, key) != getattr(BackboneConfig(), key):
                raise InputError(
                    f"backbone.{key} has no effect, because backbone.name is none. Remove it."
                )
        return {}, lambda directory: None


@dataclass(frozen=True, eq=False)
class PretrainedPipeline:
    """Examples are a frozen backbone's quantized features. The backbone loads on first use.

    Attributes:
        loader: Loads the backbone.
        adapter: The trained adapter to merge into it, if any.
    """

    loader: BackboneLoader
    adapter: ArrayTree | None = None

    @cached_property
    def backbone(self) -> "PretrainedBackbone":
        return self.loader.load(self.adapter)

    def build_encoder(
        self, sources: ImageSources, state: ModelState, cache: StageCache
    ) -> InputEncoder:
        if self.loader.config.has_adapter and not self.adapter:  # The first task trains it.
            return AdapterPipeline(self.loader).build_encoder(sources, state, cache)
        check_array_shape(sources, None)
        resize_spec = self.backbone.resize_spec

        def extract_features(backbone_identity: str, images: np.ndarray) -> ArrayTree:
            return {"features": quantize_features(self.backbone.compute_features(images))}

        if cache.is_enabled:
            chunk_size = _PIXELS_PER_STAGE // (resize_spec.height * resize_spec.width)
            chunk_size = min(max(chunk_size, 1), 1024)
            extract = partial(cache.get_or_compute, extract_features, self.backbone.cache_key)
        else:  # The identity of a local backbone is a hash of its weights, which is slow.
            chunk_size = 64 if devices.is_cpu_backend() else 1024
            extract = partial(extract_features, "")
        encoder = InputEncoder(resize_spec, lambda images: extract(images)["features"], chunk_size)
        return encoder.configure(self.loader.config, state)

    def encode_pixels(self, pixels: np.ndarray, state: ModelState, cache: StageCache) -> np.ndarray:
        """Return the examples of preprocessed `pixels`, which may be a LazyImages."""
        encoder, chunks = self.build_encoder([], state, cache), []
        assert encoder.encode
        for start in range(0, len(pixels), encoder.chunk_size):
            cache.monitor.progress("features", start, len(pixels))
            chunks.append(encoder.encode(np.asarray(pixels[start : start + encoder.chunk_size])))
        cache.monitor.progress("features", len(pixels), len(pixels))
        return np.concatenate(chunks)

    def get_example_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.backbone.feature_size,)

    def build_export_chain(self) -> list[Callable]:
        return [self.backbone.feature_function, quantize_features]

    def resolve_dependencies(self) -> Dependencies:
        return _pin_backbone(self.backbone)


@dataclass(frozen=True)
class AdapterPipeline:
    """Examples are the pixels that a pretrained backbone takes, on which an adapter trains."""

    loader: BackboneLoader

    def build_encoder(
        self, sources: ImageSources, state: ModelState, cache: StageCache
    ) -> InputEncoder:
        check_array_shape(sources, None)
        resize_spec, cache_bytes = self.loader.load().resize_spec, state.config.train.cache_bytes
        encoder = InputEncoder(resize_spec, cache_bytes=cache_bytes)
        return encoder.configure(self.loader.config, state)

    def get_example_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.loader.load().resize_spec.shape

    def build_export_chain(self) -> list[Callable]:
        return []

    def resolve_dependencies(self) -> Dependencies:
        return _pin_backbone(self.loader.load())


def build_input_pipeline(method: "Method", adapter: ArrayTree | None = None) -> InputPipeline:
    """Return the input pipeline of `method`, given the frozen `adapter` of its model, if any."""
    config = method.config.backbone
    if config.name == NO_BACKBONE:
        return EmbeddingPipeline(config)
    if not method.trainer.is_trainable:
        return PretrainedPipeline(method.backbone_loader, adapter)
    return AdapterPipeline(method.backbone_loader) if config.has_adapter else PixelPipeline(config)


def _pin_backbone(backbone: "PretrainedBackbone") -> Dependencies:
    files = backbone.files
    pinned = {"backbone.revision": files.revision, "backbone.precision": backbone.dtype}
    # The hub keeps every revision, but a local directory may change.
    return pinned, lambda directory: None if files.revision else files.copy(directory)


def _quantize_embeddings(embeddings: np.ndarray) -> np.ndarray:
    # Scaling by a power of two is exact, and keeps tiny rows above the quantizer's lower bound.
    _, exponents = np.frexp(abs(embeddings).max(1, keepdims=True))
    return quantize_features(np.ldexp(embeddings, -exponents))
