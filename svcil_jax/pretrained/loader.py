"""Loading of a model's pretrained backbone on first use."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.files import BackboneFiles
from svcil_jax.runtime import cluster
from svcil_jax.runtime.digest import compute_digest
from svcil_jax.storage.store import ArrayTree

if TYPE_CHECKING:
    from svcil_jax.pretrained.backbone import PretrainedBackbone


@dataclass(frozen=True, eq=False)
class BackboneLoader:
    """Loads a pretrained backbone, and caches the one that it returned last.

    Attributes:
        config: Names the backbone.
        assets_directory: A stored model's copy of a local backbone. None for a new model.
        legacy: Whether the model was created in formats 1 to 3.
    """

    config: BackboneConfig
    assets_directory: Path | None = None
    legacy: bool = False
    _cache: dict[str, "PretrainedBackbone"] = field(default_factory=dict, init=False, repr=False)

    def load(self, adapter: ArrayTree | None = None) -> "PretrainedBackbone":
        """Return the backbone, with `adapter` merged into its weights if there is one.

        Raises:
            InputError: If the files are missing or invalid, or do not support `config.adapter`.
        """
        # They import Flax, which `forget` does not need.
        from svcil_jax.pretrained.adapted import AdaptedBackbone, check_adaptable
        from svcil_jax.pretrained.backbone import PretrainedBackbone

        digest = compute_digest(adapter) if adapter else ""
        if (backbone := self._cache.get(digest)) is None:
            arguments = self._find_files(), self.config
            if adapter:
                backbone = AdaptedBackbone(*arguments, adapter)
            else:
                # An adapter's model has format 7 or later, so it passes every check.
                is_stored = bool(self.assets_directory) and not self.config.has_adapter
                backbone = PretrainedBackbone(*arguments, legacy=self.legacy, is_stored=is_stored)
            if self.config.has_adapter:
                check_adaptable(backbone)
            self._cache.clear()
            self._cache[digest] = backbone
        return backbone

    def _find_files(self) -> BackboneFiles:
        config, copy = self.config, self.assets_directory
        # In a cluster, only process 0 is certain to see the model's directory.
        if copy is None or config.revision or (cluster.get_process_index() and not copy.is_dir()):
            return BackboneFiles.find(config.name, config.revision)
        return BackboneFiles(copy, config.name)
