"""Bytes, file objects, single arrays and Hugging Face data sets as images."""

import io
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from svcil_jax.data.huggingface import read_dataset_labels
from svcil_jax.data.inputs import normalize_image_inputs
from svcil_jax.errors import InputError
from svcil_jax.runtime.monitor import NULL_MONITOR


@dataclass
class Image:
    decode: bool = True


@dataclass
class ClassLabel:
    names: list[str]


@dataclass
class FakeDataset:
    """The part of `datasets.Dataset` that is used. It records the rows that are read."""

    features: dict
    columns: dict
    read_rows: list = field(default_factory=list)

    def with_format(self, format_type):
        return self

    def select_columns(self, names):
        return replace(self, features={name: self.features[name] for name in names})

    def cast_column(self, name, feature):
        return replace(self, features=self.features | {name: feature})

    def __len__(self):
        return len(self.columns["photo"])

    def __getitem__(self, rows):
        if "photo" in self.features:
            assert not self.features["photo"].decode
            self.read_rows.append(rows)
        return {name: self.columns[name][rows] for name in self.features}


def normalize(images):
    return normalize_image_inputs(images, NULL_MONITOR)


def build_dataset(**label_columns):
    features = {name: feature for name, (feature, _) in label_columns.items()}
    columns = {name: values for name, (_, values) in label_columns.items()}
    photos = [{"bytes": b"first", "path": "1.png"}, {"bytes": None, "path": __file__}]
    return FakeDataset({"photo": Image(), **features}, {"photo": photos, **columns})


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((8, 9), (1, 8, 9, 1)),
        ((8, 9, 1), (1, 8, 9, 1)),
        ((8, 9, 3), (1, 8, 9, 3)),
        ((3, 8, 9), (3, 8, 9, 1)),
        ((7, 4, 4), (7, 4, 4, 1)),
        ((1, 8, 9, 3), (1, 8, 9, 3)),
    ],
)
def test_normalize_tells_single_array_from_batch(shape, expected):
    assert normalize(np.zeros(shape, np.uint8)).shape == expected


def test_normalize_reads_bytes_and_file_objects(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"file")
    buffer = io.BytesIO()
    buffer.write(b"buffer")
    with path.open("rb") as file:
        sources = normalize([b"bytes", bytearray(b"array"), buffer, file])
    assert [source.read_bytes() for source in sources] == [b"bytes", b"array", b"buffer", b"file"]
    assert [*map(str, sources)] == ["image 0", "image 1", "image 2", str(path)]


def test_normalize_rejects_text_and_closed_files():
    (closed := io.BytesIO()).close()
    for file in io.StringIO("text"), closed:
        with pytest.raises(InputError, match='mode "rb"'):
            normalize(file)


def test_dataset_images_are_read_on_demand():
    dataset = build_dataset()
    first, second = normalize(dataset)
    assert dataset.read_rows == []
    assert first.read_bytes() == b"first"
    assert second.read_bytes().startswith(b'"""Bytes')


def test_dataset_labels_are_class_names_or_values():
    dataset = build_dataset(kind=(ClassLabel(["cat", "dog"]), [1, 0]))
    assert read_dataset_labels(dataset) == ["dog", "cat"]
    assert dataset.read_rows == []
    assert read_dataset_labels(build_dataset(label=(None, [7, 3]))) == ["7", "3"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": (ClassLabel(["cat"]), [0, -1])}, "got -1 in row 1"),
        ({"label": (None, ["cat", None])}, "got None in row 1"),
        (dict.fromkeys(["fine", "coarse"], (ClassLabel(["cat"]), [0, 0])), "photo, fine, coarse"),
    ],
)
def test_dataset_labels_reject_missing_or_ambiguous(columns, message):
    with pytest.raises(InputError, match=message):
        read_dataset_labels(build_dataset(**columns))
