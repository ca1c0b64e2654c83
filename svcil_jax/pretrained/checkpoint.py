"""The tensors of a checkpoint, by their publisher's names. Only those that are used are read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import safe_open

from svcil_jax.errors import format_list

type Arrays = dict[str, np.ndarray]  # the parameters of one Flax layer


@dataclass(frozen=True)
class WeightMapping:
    """Where a publisher stores the layers of an architecture.

    Attributes:
        names: From each layer to its name in PyTorch. `|` separates alternatives, and `{}` is the
            index of a stage or block. The names of a block's layers follow the name of the block.
        ignored: A regular expression for the tensors that do not affect the features.
        prefixes: Those that the backbone's tensors may have in a larger model.
    """

    names: Mapping[str, str]
    ignored: str
    prefixes: tuple[str, ...] = ()


@dataclass
class Checkpoint:
    """A reader of safetensors files, which returns float32 arrays in PyTorch's memory layouts."""

    mapping: WeightMapping
    _locations: dict[str, tuple[safe_open, str]]
    _used_names: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, paths: Sequence[Path], mapping: WeightMapping) -> Checkpoint:
        """Index the tensors in `paths`. If some have a prefix of `mapping`, omit the others."""
        files_by_name: dict[str, safe_open] = {}
        for path in paths:
            path.open("rb").close()  # safetensors reports every open error as a missing file.
            file = safe_open(path, "numpy")
            files_by_name |= dict.fromkeys(file.keys(), file)
        prefixes = (p for p in mapping.prefixes if any(n.startswith(p) for n in files_by_name))
        prefix = next(prefixes, "")
        names = (name for name in files_by_name if name.startswith(prefix))
        return cls(mapping, {n.removeprefix(prefix): (files_by_name[n], n) for n in names})

    def find_name(self, layer: str, parent: str = "", *indices: int) -> str:
        """Return the name of `layer` within `parent`: the alternative that exists, or the first."""
        alternatives = self.mapping.names[layer].split("|")
        names = [f"{parent}.{name}".lstrip(".").format(*indices) for name in alternatives]
        return next(filter(self._has_prefix, names), names[0])

    def has_layer(self, layer: str, parent: str = "") -> bool:
        """Return whether the checkpoint has a tensor of `layer` within `parent`."""
        return layer in self.mapping.names and self._has_prefix(self.find_name(layer, parent))

    def read_tensor(self, name: str) -> np.ndarray:
        """Return the tensor `name`, or raise KeyError."""
        file, stored_name = self._locations[name]
        self._used_names.add(name)
        return file.get_tensor(stored_name).astype(np.float32, copy=False)

    def read_rows(self, layer: str, width: int, parent: str = "") -> np.ndarray:
        """Return the tensor `layer` within `parent`, as rows of length `width`."""
        return self.read_tensor(self.find_name(layer, parent)).reshape(-1, width)

    def read_layer_scale(self, layer: str, width: int, parent: str) -> np.ndarray:
        """Return the vector `layer` within `parent`, or `width` ones if it is absent."""
        if not self.has_layer(layer, parent):
            return np.ones(width, np.float32)
        return self.read_tensor(self.find_name(layer, parent))

    def read_norm(self, layer: str, parent: str = "", *indices: int) -> Arrays:
        """Return the scale and bias of the normalization `layer` within `parent`."""
        name = self.find_name(layer, parent, *indices)
        return {
            "scale": self.read_tensor(f"{name}.weight"),
            "bias": self.read_tensor(f"{name}.bias"),
        }

    def read_linear(self, layer: str, dtype: str, parent: str = "", *indices: int) -> Arrays:
        """Return the parameters of a `Linear`, from a dense layer or a convolution of patches."""
        name = self.find_name(layer, parent, *indices)
        name += "" if name.endswith("_") else "."  # as in PyTorch's in_proj_weight
        weight, bias_name = self.read_tensor(f"{name}weight"), f"{name}bias"
        has_bias = bias_name in self._locations
        return {
            "kernel": np.moveaxis(weight, 1, -1).reshape(len(weight), -1).astype(dtype, copy=False),
            "bias": self.read_tensor(bias_name) if has_bias else np.zeros(len(weight), np.float32),
        }

    def check_all_used(self) -> None:
        """Raise ValueError if a tensor that may affect the features has not been read."""
        unused = self._locations.keys() - self._used_names
        if names := sorted(name for name in unused if not re.fullmatch(self.mapping.ignored, name)):
            raise ValueError(
                f"it is an unsupported variant, with the extra tensors {format_list(names, 3)}."
            )

    def _has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._locations)
