"""An array-like view of image sources that are decoded on each access."""

from dataclasses import dataclass, replace

import numpy as np

from svcil_jax.data.parallel_decode import ImageSources, decode_images, describe_source, hash_pixels
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError

_CHUNK_SIZE = 1024


@dataclass(frozen=True, eq=False)
class LazyImages:
    """A substitute for a uint8 array of images. Indexing is lazy, and `np.asarray` decodes.

    Attributes:
        sources: An object array of image sources.
        hashes: The expected hash of each image's pixels. `compute_digest` uses them as content.
        resize_spec: The shape and preprocessing of the decoded images.
    """

    sources: np.ndarray
    hashes: np.ndarray
    resize_spec: ResizeSpec

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded array: (count, height, width, channels)."""
        return len(self), *self.resize_spec.shape

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: slice | np.ndarray) -> LazyImages:
        return replace(self, sources=self.sources[rows], hashes=self.hashes[rows])

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        images = np.empty(self.shape, self.dtype)
        for row, pixels, cause, _, pixel_hash in decode_images(self.sources, self.resize_spec):
            if pixels is None or pixel_hash != self.hashes[row]:
                name, cause = describe_source(self.sources, row), cause or "its pixels differ"
                raise InputError(f"{name} has changed while it was in use: {cause}.")
            images[row] = pixels
        return images

    def mean(self, axis: int) -> np.ndarray:
        """Return the float64 mean image, decoding one chunk at a time. `axis` must be 0."""
        chunks = (self[start : start + _CHUNK_SIZE] for start in range(0, len(self), _CHUNK_SIZE))
        return sum(np.asarray(chunk).sum(axis, dtype=np.float64) for chunk in chunks) / len(self)


def to_object_array(sources: ImageSources) -> np.ndarray:
    """Return `sources` as a one-dimensional object array, even if they are arrays themselves."""
    return np.fromiter(sources, object, len(sources))


def concatenate_images[Images: (np.ndarray, LazyImages)](
    images: Images, extra_images: np.ndarray
) -> Images:
    """Return `images` followed by `extra_images`, without decoding a LazyImages."""
    if not isinstance(images, LazyImages):
        return np.concatenate([images, extra_images])
    sources = np.concatenate([images.sources, to_object_array(extra_images)])
    hashes = np.concatenate([images.hashes, np.fromiter(map(hash_pixels, extra_images), np.uint64)])
    return replace(images, sources=sources, hashes=hashes)
