"""A reader for the image classification sets of TensorFlow Datasets that needs no TensorFlow."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from svcil_jax.data.decode import ImageRecord
from svcil_jax.data.formats import Dataset, Provenance, Split
from svcil_jax.data.lazy_images import to_object_array
from svcil_jax.errors import InputError

type _DataSource = Any  # TFDS is an optional dependency, and has no type information.

_EVALUATION_SPLITS = ("test", "val", "valid", "validation")


@dataclass(frozen=True, slots=True)
class _TfdsRecord(ImageRecord):
    source: _DataSource
    image_key: str
    index: int

    def read_bytes(self) -> bytes:
        return self.source[self.index][self.image_key]

    def __str__(self) -> str:
        return f"{self.source.dataset_info.full_name}, {self.source.split} image {self.index}"


def read_tfds(name: str, root: str | None) -> Dataset:
    """Read the labels of a TFDS data set, without decoding its images.

    Args:
        name: The name that TFDS knows it by.
        root: TFDS's data directory, or None for its default.

    Returns:
        The data set, whose images are records. Its test split is empty if no evaluation split
        has labels.

    Raises:
        InputError: If TFDS is not installed, or the data set cannot be opened or has no labelled
            training images.
    """
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise InputError(f"data.name=tfds:{name} requires the tfds extra. Install it.") from None
    # The bucket look-up may query a cloud metadata server for credentials.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    def open_sources(**options: object) -> dict[str, _DataSource]:
        try:
            return tfds.data_source(name, data_dir=root, **options)
        except Exception as error:  # Each data set's builder has different exception types.
            raise InputError(
                f"Could not open tfds:{name}: {str(error).strip().splitlines()[0]}\n"
                "Check data.name and data.root. Most data sets must be prepared once with "
                f"TensorFlow: `tfds build {name} --file_format array_record`."
            ) from None

    def find_feature_key(feature_type: type) -> str:
        """Return the first feature of `feature_type`, preferring the supervised keys."""
        for key in *(info.supervised_keys or ()), *info.features:
            if isinstance(key, str) and isinstance(info.features[key], feature_type):
                return key
        raise InputError(f"tfds:{name} has no {feature_type.__name__}. Choose another data.name.")

    def read_split(source: _DataSource) -> Split:
        labels = np.array([example[label_key] for example in source], np.int64)
        rows = np.flatnonzero(labels >= 0)  # A benchmark may withhold its test labels.
        records = [_TfdsRecord(source, image_key, row) for row in rows.tolist()]
        return Split(to_object_array(records), labels[rows])

    info = next(iter(open_sources().values())).dataset_info
    image_key, label_key = map(find_feature_key, (tfds.features.Image, tfds.features.ClassLabel))
    sources = open_sources(decoders={image_key: tfds.decode.SkipDecoding()})
    if "train" not in sources:
        raise InputError(f"tfds:{name} has no train split, only {', '.join(sources)}.")
    train = read_split(sources["train"])
    if not len(train.labels):
        raise InputError(f"tfds:{name} has no labels in its train split. Choose another data.name.")
    class_names = info.features[label_key].names
    if len(set(class_names)) < len(class_names):  # Class names must be unique.
        class_names = [f"{index} {class_name}" for index, class_name in enumerate(class_names)]
    for split_name in _EVALUATION_SPLITS:
        if split_name in sources and len((test := read_split(sources[split_name])).labels):
            return Dataset(train, test, class_names, Provenance(is_validation=split_name != "test"))
    return Dataset(train, train.take(np.arange(0)), class_names)
