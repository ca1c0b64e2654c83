"""Conversion of images or embeddings to a model's examples, in bounded memory."""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Self, cast

import numpy as np

from svcil_jax.data.inputs import check_array_shape
from svcil_jax.data.lazy_images import LazyImages, to_object_array
from svcil_jax.data.parallel_decode import (
    DecodedImage,
    ImageSources,
    build_resize_spec,
    decode_images,
    describe_source,
    infer_input_shape,
)
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError, format_list
from svcil_jax.model.embeddings import find_invalid_rows, hash_rows
from svcil_jax.model.state import ModelState
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.vae_config import VaeConfig
from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor

_IMAGES_PER_GATHER = 64  # that each process decodes before all exchange their results
_EMBEDDING_VALUES_PER_CHUNK = 2**21


@dataclass(frozen=True)
class InputEncoder:
    """How a model turns images into examples.

    Attributes:
        resize_spec: The preprocessing.
        encode: Maps preprocessed images to features. With None, the examples are the pixels.
        chunk_size: The number of images in one call of `encode`.
        cache_bytes: Pixel examples above this size are decoded lazily.
        legacy_hashes: The samples that formats 1 to 3 identified by their cropped pixels.
    """

    resize_spec: ResizeSpec
    encode: Callable[[np.ndarray], np.ndarray] | None = None
    chunk_size: int = 1024
    cache_bytes: int = 0
    legacy_hashes: Container[int] = ()

    def configure(self, config: BackboneConfig | VaeConfig, state: ModelState) -> Self:
        """Return this encoder with the preprocessing settings of a model applied."""
        legacy = state.has_legacy_preprocessing
        resize_spec = self.resize_spec.configure(config.resize, config.value_range, legacy=legacy)
        return replace(self, resize_spec=resize_spec, legacy_hashes=state.learned if legacy else ())

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of a preprocessed image."""
        return self.resize_spec.shape


@dataclass(frozen=True)
class EmbeddingEncoder:
    """How a model without a backbone turns embeddings into examples.

    Attributes:
        input_shape: The width of an embedding, as a shape.
        encode: Maps float32 embeddings to examples.
    """

    input_shape: tuple[int, ...]
    encode: Callable[[np.ndarray], np.ndarray]


type Encoder = InputEncoder | EmbeddingEncoder


@dataclass(frozen=True, kw_only=True)
class EncodedInputs:
    """The result of `encode_inputs`. Arrays have an entry for each readable source.

    Attributes:
        indices: The index of the source.
        hashes: The hash that identifies the sample.
        pixel_hashes: The hash of the network's input, which differs from that after a crop.
        selected_mask: Whether the source was selected.
        examples: The selected sources only. Pixels may be a LazyImages.
        unreadable: The name and cause of each other source.
    """

    indices: np.ndarray
    hashes: np.ndarray
    pixel_hashes: np.ndarray
    selected_mask: np.ndarray
    examples: np.ndarray
    unreadable: list[str]


def build_pixel_encoder(
    sources: ImageSources, config: BackboneConfig | VaeConfig, state: ModelState
) -> InputEncoder:
    """Return the encoder of a network that trains on pixels. Its first images fix their shape.

    Raises:
        InputError: If `sources` is an array of another shape.
    """
    shape = state.image_shape or infer_input_shape(sources, config.image_size)
    check_array_shape(sources, None if config.image_size else shape)
    encoder = InputEncoder(build_resize_spec(shape), cache_bytes=state.config.train.cache_bytes)
    return encoder.configure(config, state)


def encode_inputs(
    sources: ImageSources,
    encoder: Encoder,
    monitor: Monitor,
    *,
    skip_unreadable: bool = False,
    select: Callable[[int, int], bool] = lambda index, sample_hash: True,
) -> EncodedInputs:
    """Decode, hash and encode images, or hash and encode embeddings.

    Args:
        sources: The images or embeddings.
        encoder: The model's encoder.
        monitor: Receives the progress.
        skip_unreadable: Whether to continue without the images that cannot be decoded.
        select: Decides, from an image's index and hash, whether to encode it.

    Returns:
        The examples and their hashes.

    Raises:
        InputError: If an image is unreadable and not skipped. It names all such images.
    """
    if isinstance(encoder, EmbeddingEncoder):
        return _encode_embeddings(np.asarray(sources), encoder, monitor, skip_unreadable)
    shape, encode = encoder.resize_spec.shape, encoder.encode
    is_preprocessed = isinstance(sources, np.ndarray) and sources.shape[1:] == shape
    fits_in_cache = len(sources) * math.prod(shape) <= encoder.cache_bytes
    collects_pixels = bool(encode) or (fits_in_cache and not is_preprocessed)
    rows: list[tuple[int, int, int, bool]] = []
    unreadable, encoded_chunks = [], []
    chunk: list[np.ndarray] = []

    def flush_chunk() -> None:
        images = np.array(chunk, np.uint8).reshape(-1, *shape)
        encoded_chunks.append(encode(images) if encode else images)
        chunk.clear()

    for image in _decode_across_processes(sources, encoder.resize_spec, collects_pixels, monitor):
        if image.cause:
            unreadable.append(f"{describe_source(sources, image.row)}: {image.cause}")
        elif skip_unreadable or not unreadable:  # After a failure only the other names matter.
            is_legacy = image.pixel_hash in encoder.legacy_hashes
            sample_hash = image.pixel_hash if is_legacy else image.sample_hash
            is_selected = select(image.row, sample_hash)
            rows.append((image.row, sample_hash, image.pixel_hash, is_selected))
            if is_selected and image.pixels is not None:
                chunk.append(image.pixels)
            if len(chunk) == encoder.chunk_size:
                flush_chunk()
    if unreadable and not skip_unreadable:
        raise InputError(
            f"{format_unreadable(unreadable)}\nNothing has changed. Fix or remove these files. "
            "`svcil learn` can skip them: --skip-unreadable, or skip_unreadable=True."
        )
    if chunk or not encoded_chunks:
        flush_chunk()

    indices, hashes, pixel_hashes, selected = np.array(rows, np.uint64).reshape(-1, 4).T.copy()
    indices, selected_mask = indices.astype(int), selected.astype(bool)
    if collects_pixels:
        examples = np.concatenate(encoded_chunks)
    elif is_preprocessed:
        examples = np.asarray(sources if selected_mask.all() else np.array(sources)[selected_mask])
    else:
        files = to_object_array(sources)[indices[selected_mask]]
        lazy_images = LazyImages(files, pixel_hashes[selected_mask], encoder.resize_spec)
        examples = cast(np.ndarray, lazy_images)
    return EncodedInputs(
        indices=indices,
        hashes=hashes,
        pixel_hashes=pixel_hashes,
        selected_mask=selected_mask,
        examples=examples,
        unreadable=unreadable,
    )


def hash_inputs(sources: ImageSources, encoder: Encoder, monitor: Monitor) -> np.ndarray:
    """Return the hash of each of `sources`, without running a backbone. See `encode_inputs`."""
    return encode_inputs(sources, disable_backbone(encoder), monitor).hashes


def disable_backbone(encoder: Encoder) -> Encoder:
    """Return an encoder that computes the same hashes, and neither features nor stored pixels."""
    if isinstance(encoder, EmbeddingEncoder):
        return encoder
    return replace(encoder, encode=None, cache_bytes=0)


def format_unreadable(unreadable: list[str]) -> str:
    """Return a message that lists `EncodedInputs.unreadable`."""
    return "\n  ".join([f"Could not read {len(unreadable)} of the images:", *unreadable])


def _encode_embeddings(
    embeddings: np.ndarray, encoder: EmbeddingEncoder, monitor: Monitor, skip_invalid: bool
) -> EncodedInputs:
    count, width = embeddings.shape
    chunk_size = max(_EMBEDDING_VALUES_PER_CHUNK // width, 1)
    valid_mask, invalid, hashes, examples = np.ones(count, bool), [], [], []
    for start in range(0, max(count, 1), chunk_size):
        monitor.progress("embeddings", start, max(count, 1))
        with np.errstate(over="ignore"):  # The infinite result is reported.
            rows = embeddings[start : start + chunk_size].astype(np.float32)
        for index, cause in find_invalid_rows(rows).items():
            valid_mask[start + index] = False
            invalid.append(f"embedding {start + index}: {cause}")
        rows = rows[valid_mask[start : start + chunk_size]]
        hashes.append(hash_rows(rows))
        examples.append(encoder.encode(rows))
    monitor.progress("embeddings", max(count, 1), max(count, 1))
    if invalid and not skip_invalid:
        raise InputError(
            f"Embeddings must be finite in float32 and not zero, but {len(invalid)} of {count} are "
            f"invalid ({format_list(invalid)}). Nothing has changed. Fix or remove these rows, or "
            "skip them: --skip-unreadable, or skip_unreadable=True."
        )
    all_hashes = np.concatenate(hashes)
    return EncodedInputs(
        indices=np.flatnonzero(valid_mask),
        hashes=all_hashes,
        pixel_hashes=all_hashes,
        selected_mask=np.ones(len(all_hashes), bool),
        examples=np.concatenate(examples),
        unreadable=invalid,
    )


def _decode_across_processes(
    sources: ImageSources, resize_spec: ResizeSpec, with_pixels: bool, monitor: Monitor
) -> Iterator[DecodedImage]:
    process_count = cluster.get_process_count()
    local_slice = slice(cluster.get_process_index(), None, process_count)
    with closing(decode_images(sources, resize_spec, local_slice)) as local_images:
        for start in range(0, len(sources), _IMAGES_PER_GATHER * process_count):
            monitor.progress("images", start, len(sources))
            images = [
                image if with_pixels else image._replace(pixels=None)
                for image in islice(local_images, _IMAGES_PER_GATHER)
            ]
            yield from sorted(chain(*cluster.all_gather(images)), key=lambda image: image.row)
    monitor.progress("images", len(sources), len(sources))
