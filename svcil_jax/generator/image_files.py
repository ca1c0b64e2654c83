"""Samples as PNG files, in one directory for each class."""

import os
import re
import shutil
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from svcil_jax.errors import InputError, escape_text

_MAX_NAME_BYTES = 200  # File systems allow 255, and a name may get a suffix.
# What POSIX or Windows forbids or interprets, what hides a directory, and the escape character.
_UNSAFE_CHARACTER = re.compile(
    r'[\x00-\x1f\x7f-\x9f<>:"/\\|?*%]|\A[. ]|[. ]\Z'
    r"|\A(?=(?:con|prn|aux|nul|com\d|lpt\d) *(?:\.|\Z)).",
    re.IGNORECASE,
)


def build_directory_names(labels: Iterable[str]) -> dict[str, str]:
    """Map `labels` to portable directory names that differ even where letter case is ignored.

    Unsafe characters are percent-encoded. A name that is empty or in use gets a suffix such as ~2.
    """
    names, used_keys = {}, {""}
    for label in sorted(labels):
        prefix = label.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        while len((stem := _escape_name(prefix)).encode()) > _MAX_NAME_BYTES:
            prefix = prefix[:-1]
        name, number = stem, 1
        while (key := unicodedata.normalize("NFD", name).casefold()) in used_keys:
            name = f"{stem}~{(number := number + 1)}"
        names[label] = name
        used_keys.add(key)
    return names


def check_directories_absent(output_directory: Path, names: Iterable[str]) -> None:
    """Raise InputError if `output_directory` is a file, or has an entry with one of `names`."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--out must be a directory, but {output_directory} is a file.")
    for name in names:
        if os.path.lexists(path := output_directory / name):
            raise InputError(f"{escape_text(path)} exists. Choose another --out, or delete it.")


def write_image_files(output_directory: Path, samples: Mapping[str, np.ndarray]) -> None:
    """Write each sample as NAME/INDEX.png. If that fails, no class directory remains.

    Args:
        output_directory: Is created if it is missing.
        samples: uint8 images, by a result of `build_directory_names`.

    Raises:
        InputError: If the images have more than 4 channels.
        OSError: If a class's directory exists, or a write fails.
    """
    if (channels := max(images.shape[3] for images in samples.values())) > 4:
        raise InputError(f"A PNG supports up to 4 channels, got {channels}. Write a .npy file.")
    with ExitStack() as rollback:
        for name, images in samples.items():
            directory, digit_count = output_directory / name, max(len(str(len(images) - 1)), 4)
            directory.mkdir(parents=True)
            rollback.callback(shutil.rmtree, directory, ignore_errors=True)
            for index, pixels in enumerate(images):
                image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
                image.save(directory / f"{index:0{digit_count}}.png")
        rollback.pop_all()


def _escape_name(text: str) -> str:
    return _UNSAFE_CHARACTER.sub(lambda match: "%" + match[0].encode().hex("%").upper(), text)
