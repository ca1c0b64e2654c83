"""A pretrained backbone with a trained adapter merged into its weights."""

from dataclasses import replace
from functools import cached_property, partial
from typing import cast

from svcil_jax.errors import InputError
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.lora import merge_adapter
from svcil_jax.pretrained.backbone import PretrainedBackbone
from svcil_jax.pretrained.files import BackboneFiles
from svcil_jax.pretrained.vit import VitFamily
from svcil_jax.runtime import devices
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.digest import compute_digest
from svcil_jax.storage.store import ArrayTree


class AdaptedBackbone(PretrainedBackbone):
    """Runs the compiled program of the unadapted backbone, on weights that include `adapter`."""

    def __init__(self, files: BackboneFiles, config: BackboneConfig, adapter: ArrayTree) -> None:
        super().__init__(files, config)
        self._adapter = adapter
        # A temporary instance, so that the unadapted weights are released after the merge.
        self._build_unadapted = partial(PretrainedBackbone, files, config)

    @cached_property
    def cache_key(self) -> str:
        """A cache key that also covers the adapter."""
        return f"{self._build_unadapted().cache_key} {compute_digest(self._adapter)}"

    @cached_property
    def feature_function(self) -> BatchedFunction:
        """The compiled function from images to features, with the merged weights."""
        function = self._build_unadapted().feature_function
        params = merge_adapter(get_pretrained_params(function), self._adapter)
        return replace(function, arrays=(devices.replicate({"params": params}),))


def get_pretrained_params(feature_function: BatchedFunction) -> ArrayTree:
    """Return the parameters of a vision transformer's `feature_function`."""
    return cast(ArrayTree, feature_function.arrays[0])["params"]


def check_adaptable(backbone: PretrainedBackbone) -> None:
    """Raise InputError unless `backbone` is a vision transformer."""
    if not isinstance(backbone.family, VitFamily):
        raise InputError(
            f"backbone.adapter=lora requires a vision transformer, but {backbone.files.name} is "
            "convolutional. Remove backbone.adapter, or set backbone.name to a ViT such as "
            "facebook/dinov2-small."
        )
