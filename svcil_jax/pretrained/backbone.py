"""A frozen pretrained backbone, which maps resized images to L2-normalized features."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jax import Array
from safetensors import SafetensorError

from svcil_jax.errors import InputError
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.layers import l2_normalize_clamped
from svcil_jax.pretrained import timm_format, transformers_format
from svcil_jax.pretrained.checkpoint import Checkpoint
from svcil_jax.pretrained.family import BackboneFamily
from svcil_jax.pretrained.files import CONFIG_FILE, BackboneFiles
from svcil_jax.runtime import devices
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.digest import compute_digest
from svcil_jax.storage.store import ArrayTree

_CPU_BATCH_PIXELS = 8 * 112 * 112  # large enough for fast matmuls, small enough for the CPU cache
_ACCELERATOR_BATCH_PIXELS = 128 * 224 * 224


class PretrainedBackbone:
    """A pretrained feature extractor. Its weights are loaded on first use.

    Args:
        files: The location of the publisher's files.
        config: The image size and precision.
        legacy: Use a timm model's training resolution, as models stored in format 3 require.
        is_stored: Whether a stored model uses it. Formats 1 to 6 ignored some settings and tensors
            that a new model rejects.

    Raises:
        InputError: If the files are missing or invalid, or `config.image_size` is below one patch.
    """

    def __init__(
        self,
        files: BackboneFiles,
        config: BackboneConfig,
        *,
        legacy: bool = False,
        is_stored: bool = False,
    ) -> None:
        self.files, self._is_stored = files, is_stored
        with self._report_load_errors():
            self.family = _read_family(files, legacy=legacy, is_stored=is_stored)
        self.resize_spec = self.family.resize_spec
        if config.image_size:
            self.resize_spec = self.resize_spec.with_image_size(config.image_size)
        if min(self.resize_spec.shape[:2]) < self.family.min_image_size:
            raise InputError(
                f"backbone.image_size is {config.image_size}, but a patch of {files.name} has "
                f"{self.family.min_image_size} pixels. Set it to a multiple of the patch size."
            )
        self.dtype: str = config.precision
        if self.dtype == "auto":
            # On a CPU, XLA uses bfloat16 instructions for matmuls but not for convolutions.
            has_kernels = self.family.is_matmul_bound or not devices.is_cpu_backend()
            self.dtype = "bfloat16" if devices.supports_bfloat16() and has_kernels else "float32"

    @cached_property
    def feature_size(self) -> int:
        """The feature dimension. Raises InputError if the weights do not match the network."""
        image = jax.ShapeDtypeStruct((1, *self.resize_spec.shape), np.uint8)
        with self._report_load_errors():
            embed = partial(_embed_images, self.family, self.dtype)
            return jax.eval_shape(embed, *self.feature_function.arrays, image).shape[1]

    @cached_property
    def cache_key(self) -> str:
        """A cache key that covers the architecture, preprocessing, precision and weights."""
        with self._report_load_errors():
            weights_id = self.files.revision or compute_digest(
                *(np.memmap(path, mode="r") for path in self.files.get_weight_paths())
            )
        return repr((self.family, self.resize_spec, self.dtype, weights_id))

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        """Compute features. The batch size is fixed, so no result depends on the other images.

        Args:
            images: A uint8 array of shape (count, *resize_spec.shape).

        Returns:
            One L2-normalized float32 row for each image.

        Raises:
            InputError: If the weights cannot be loaded, or produce NaN or infinity.
        """
        if not len(images):
            return np.zeros((0, self.feature_size), np.float32)
        features = self.feature_function(images)
        if not np.isfinite(features).all():
            raise InputError(f"The features of the backbone {self.files.name} are not finite.")
        return features

    @cached_property
    def feature_function(self) -> BatchedFunction:
        """The compiled function from images to features, with its weights on the devices."""
        with self._report_load_errors():
            checkpoint = Checkpoint.open(self.files.get_weight_paths(), self.family.mapping)
            variables = self.family.convert_weights(checkpoint, self.resize_spec, self.dtype)
            if not self._is_stored:
                checkpoint.check_all_used()
            arrays = (devices.replicate(variables),)
        max_pixels = _CPU_BATCH_PIXELS if devices.is_cpu_backend() else _ACCELERATOR_BATCH_PIXELS
        height, width, _ = self.resize_spec.shape
        batch_size = min(max(max_pixels // (height * width), 1), 512)
        return BatchedFunction(_embed_images, (self.family, self.dtype), arrays, batch_size)

    @contextmanager
    def _report_load_errors(self) -> Iterator[None]:
        """Convert the errors of invalid files to an InputError that names the backbone."""
        try:
            yield
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, SafetensorError, FlaxError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"The backbone {self.files.name} in {self.files.directory} cannot be used: {cause}"
            ) from None


def _read_family(files: BackboneFiles, *, legacy: bool, is_stored: bool) -> BackboneFamily:
    config = files.read_json(CONFIG_FILE)
    if config.get("model_type") in transformers_format.MODEL_TYPES:
        processor = files.read_processor() | ({"rescale_factor": None} if is_stored else {})
        return transformers_format.parse_config(config, processor)
    if "architecture" in config:
        if is_stored and config["architecture"].startswith("resnet"):
            config |= {"model_args": None, "global_pool": None}
        return timm_format.parse_config(config, legacy=legacy)
    raise ValueError(
        f"it is a {config.get('model_type', 'model of an unknown library')}. Choose one of timm's "
        "ViTs, ResNets or ConvNeXts, or a model of transformers whose model_type is one of "
        f"{', '.join(transformers_format.MODEL_TYPES)}."
    )


def _embed_images(family: BackboneFamily, dtype: str, variables: ArrayTree, images: Array) -> Array:
    standardized = (images / 255 - jnp.array(family.mean)) / jnp.array(family.std)
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        return l2_normalize_clamped(family.compute_features(variables, standardized, dtype))
