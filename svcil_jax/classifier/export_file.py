"""Writing of an export, which may overwrite only an earlier export."""

import re
from pathlib import Path

import jax
import numpy as np

from svcil_jax.errors import InputError
from svcil_jax.storage.directory import write_bytes

OUTPUT_NAMES = ["label", "probabilities", "familiarity"]

# The serialized fields (onnx.proto) that identify an export, each as tag, length and value.
# Matching them needs neither the onnx extra nor a copy of the weights in memory.
_ONNX_SIGNATURE = re.compile(
    rb"\x08.\x12\x08jax2onnx.*"  # ir_version and producer_name, at the start of the file
    + rb".{,99}".join(rb"\x62.\x0a.%b\x12" % name.encode() for name in OUTPUT_NAMES)  # graph.output
    + rb".*\x0a\x07classes\x12",  # the key of an entry of metadata_props
    re.DOTALL,
)


def check_output_path(path: Path) -> None:
    """Check that writing an export to `path` destroys nothing but an earlier export.

    Args:
        path: The destination. It may be missing, an empty file, or an export in either format.

    Raises:
        InputError: `path` is anything else.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} must be a file outside the model, such as out.jax.")
    if not path.stat().st_size:
        return
    content = np.memmap(path, mode="r").data
    if not (_ONNX_SIGNATURE.match(content) or _is_jax_export(content)):
        raise InputError(
            f"{path} exists and is not an svcil export, so it was not overwritten. "
            "Choose another output path, or delete the file first."
        )


def write_export(path: Path, content: bytes) -> None:
    """Write an export atomically, and create its directory.

    Args:
        path: The destination, which is checked again because a conversion can take minutes.
        content: The serialized export.

    Raises:
        InputError: `check_output_path` refuses `path`.
        OSError: The write failed. An existing file is unchanged.
    """
    check_output_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content)


def _is_jax_export(content: memoryview) -> bool:
    try:
        exported = jax.export.deserialize(content)  # type: ignore[arg-type]
        outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
        return set(outputs) - {"resize"} == {*OUTPUT_NAMES, "classes"}  # Older ones lack it.
    except Exception:  # FlatBuffers does not validate, so other content raises arbitrary errors.
        return False
