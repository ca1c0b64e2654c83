"""Images and labels of a Hugging Face data set, read without importing `datasets`."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from svcil_jax.data.decode import ImageRecord
from svcil_jax.errors import InputError, format_list

type _Dataset = Any  # `datasets` is not a dependency.


@dataclass(frozen=True, slots=True)
class _DatasetRecord(ImageRecord):
    dataset: _Dataset  # Its image column is not decoded.
    column: str
    index: int

    def read_bytes(self) -> bytes:
        if (value := self.dataset[self.index][self.column]) is None:
            return b""
        if value["bytes"] is not None:
            return value["bytes"]
        if "://" not in value["path"]:
            return Path(value["path"]).read_bytes()
        # Only the library can open a file in an archive or on the Hub.
        feature, buffer = replace(self.dataset.features[self.column], decode=True), io.BytesIO()
        feature.decode_example(value).save(buffer, "TIFF", compression="raw")
        return buffer.getvalue()

    def __str__(self) -> str:
        return f"row {self.index} of the data set"


def is_huggingface_dataset(value: object) -> bool:
    """Return whether `value` is a data set, or a dictionary of splits, of `datasets`."""
    return hasattr(value, "cast_column") and hasattr(value, "select_columns")


def list_dataset_images(dataset: _Dataset) -> list[ImageRecord]:
    """Return a record for each row's image, without reading any.

    Raises:
        InputError: If `dataset` is streamed or has splits, or has no single image column.
    """
    column = _find_column(dataset, "Image", ("image", "img"))
    dataset = dataset.with_format(None).select_columns([column])
    dataset = dataset.cast_column(column, replace(dataset.features[column], decode=False))
    return [_DatasetRecord(dataset, column, index) for index in range(len(dataset))]


def read_dataset_labels(dataset: _Dataset) -> list[str]:
    """Return each row's label as text: the name of a `ClassLabel`, or else the value.

    Raises:
        InputError: If `dataset` is streamed or has splits, has no single label column, or has a
            row without a label.
    """
    column = _find_column(dataset, "ClassLabel", ("label", "labels"))
    names = getattr(dataset.features[column], "names", None)
    values = dataset.with_format(None).select_columns([column])[:][column]
    for index, value in enumerate(values):
        if type(value) not in (str, int) or value == "" or (names and int(value) < 0):
            raise InputError(
                f"The data set's column {column!r} must hold one class in each row, got {value!r} "
                f"in row {index}. Choose a labelled split, or remove such rows with filter()."
            )
    return [names[value] if names else str(value) for value in values]


def _find_column(dataset: _Dataset, feature_type: str, default_names: tuple[str, ...]) -> str:
    """Return the only column of `feature_type`, or else the one that has a default name."""
    if isinstance(dataset, dict):
        raise InputError(
            f"The data set has the splits {format_list(list(dataset), 10)}. "
            f"Pass one of them, such as dataset[{next(iter(dataset), 'train')!r}]."
        )
    if not hasattr(dataset, "__len__"):
        raise InputError(
            "A streamed data set has no random access. Load it without streaming=True."
        )
    features = dataset.features
    columns = [name for name in features if type(features[name]).__name__ == feature_type]
    if len(columns) != 1:  # A label may also be a plain string or integer.
        candidates = columns if feature_type == "Image" else features
        columns = [name for name in candidates if name.casefold() in default_names]
    if len(columns) != 1:
        raise InputError(
            f"The data set must have one column of the type {feature_type}, got the columns "
            f"{format_list(list(features), 10)}. Use select_columns() or cast_column()."
        )
    return columns[0]
