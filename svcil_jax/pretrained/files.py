"""The files of a pretrained backbone, in a local directory or at one revision on the hub."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from svcil_jax.errors import InputError
from svcil_jax.nets.config import TRAINABLE_RESNETS
from svcil_jax.pretrained import hub
from svcil_jax.storage.directory import is_regular_file

type JsonObject = dict[str, Any]

NO_BACKBONE = "none"  # the `backbone.name` of a model that takes embeddings
CONFIG_FILE, PROCESSOR_FILE = "config.json", "preprocessor_config.json"
COMBINED_PROCESSOR_FILE = "processor_config.json"  # where transformers 5 nests a CLIP's processor
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_METADATA_FILES = CONFIG_FILE, PROCESSOR_FILE, COMBINED_PROCESSOR_FILE, INDEX_FILE
_CONVERSION_ADVICE = (
    "A pytorch_model.bin is a pickle, which is never read. To convert one, load the model with its "
    "own library, save it to a directory as safetensors, and set backbone.name to that directory."
)


def check_backbone_name(name: str) -> None:
    """Raise InputError if a pretrained backbone's `name` is no directory and has no hub owner."""
    if name != NO_BACKBONE and "/" not in name and not Path(name).expanduser().is_dir():
        raise InputError(
            f"There is no backbone {name}. backbone.name must be a network that trains from "
            f"scratch ({', '.join(TRAINABLE_RESNETS)}), a directory, or a model on the "
            "Hugging Face hub, like timm/resnet50.a1_in1k. With none, the model takes embeddings."
        )


@dataclass(frozen=True)
class BackboneFiles:
    """The location of a backbone's config and weights.

    Attributes:
        directory: The local directory, or the snapshot directory in the hub's cache.
        name: The value of `backbone.name`.
        revision: The commit on the hub, or None for a local directory.
    """

    directory: Path
    name: str
    revision: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None) -> BackboneFiles:
        """Locate a backbone. A revision that is in the hub's cache causes no request.

        Args:
            name: A local directory or a model on the hub.
            revision: A commit, tag or branch. With None, a local directory takes precedence.

        Returns:
            The location, with `revision` resolved to a commit.

        Raises:
            InputError: If the backbone does not exist or is unavailable.
        """
        check_backbone_name(name)
        directory = Path(name).expanduser()
        if not revision and (is_regular_file(directory / CONFIG_FILE) or directory.is_dir()):
            return cls(directory, name)
        snapshot = hub.resolve_snapshot(name, revision)
        return cls(snapshot, name, snapshot.name)

    def get_path(self, file_name: str) -> Path:
        """Return the local path of `file_name`, downloading it if needed, or raise InputError."""
        if self.revision:
            return hub.download_file(self.name, file_name, self.revision)
        if not self.has_file(file_name):
            raise hub.MissingFileError(f"The backbone in {self.directory} lacks {file_name}.")
        return self.directory / file_name

    def read_json(self, file_name: str) -> JsonObject:
        """Return the parsed content of `file_name`, downloading it if needed."""
        return json.loads(self.get_path(file_name).read_bytes())

    def read_processor(self) -> JsonObject:
        """Return the settings of the image processor, which a local directory may omit.

        Raises:
            InputError: If a model on the hub has none.
        """
        try:
            return self.read_json(PROCESSOR_FILE)
        except hub.MissingFileError as error:
            try:
                return self.read_json(COMBINED_PROCESSOR_FILE)["image_processor"]
            except hub.MissingFileError, KeyError:
                if self.revision:
                    raise error from None
                return {}

    def has_file(self, file_name: str) -> bool:
        """Return whether `file_name` exists. A model on the hub is assumed to have it."""
        return bool(self.revision) or is_regular_file(self.directory / file_name)

    def get_weight_paths(self) -> list[Path]:
        """Return the single weights file or all shards, downloading those that are not cached.

        Raises:
            InputError: If a file is unavailable.
            ValueError: If the shard index is invalid.
        """
        # For a hub model, `directory` is its snapshot, so a cached index causes no request.
        has_index = is_regular_file(self.directory / INDEX_FILE)
        if not has_index or is_regular_file(self.directory / WEIGHTS_FILE):
            try:
                return [self.get_path(WEIGHTS_FILE)]
            except hub.MissingFileError as error:
                try:
                    self.get_path(INDEX_FILE)
                except hub.MissingFileError:
                    raise hub.MissingFileError(f"{error} {_CONVERSION_ADVICE}") from None
        return [self.get_path(name) for name in _parse_shard_names(self.read_json(INDEX_FILE))]

    def copy(self, target: Path) -> None:
        """Create the directory `target`, and copy the config and weight files into it."""
        metadata_names = filter(self.has_file, _METADATA_FILES)
        target.mkdir()
        for path in *map(self.get_path, metadata_names), *self.get_weight_paths():
            shutil.copyfile(path, target / path.name)


def _parse_shard_names(index: JsonObject) -> list[str]:
    names = sorted(set(dict(index["weight_map"]).values()))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise ValueError(
                f"{INDEX_FILE} lists the shard {name!r}, which must be the name of a "
                ".safetensors file in the same directory"
            )
    return names
