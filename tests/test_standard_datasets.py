"""ImageNet-100, ImageNet-R, CUB-200 and few-shot index files, on generated directories."""

import json

import numpy as np
import pytest
from helpers import NO_ATTENTION_SETTINGS, format_options, write_cifar100
from PIL import Image
from scipy.io import savemat

from svcil_jax import Classifier
from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset
from svcil_jax.data.formats import Dataset, Split
from svcil_jax.errors import InputError
from svcil_jax.experiment.classification.protocol import IncrementalProtocol
from svcil_jax.experiment.config import ProtocolConfig
from svcil_jax.experiment.config_files import read_config
from svcil_jax.experiment.planning import plan_runs

SYNSETS = [f"n{1443537 + index:08}" for index in range(1000)]
BIRDS = [f"{index + 1:03}.Bird" for index in range(200)]
# The lowest of the 100 indices in FOSTER's imagenet-sub list, among the sorted 1,000 classes.
FIRST_SUBSET_INDICES = [7, 11, 14, 44, 54, 62]


def write_files(directory, relative_paths):
    """Create empty files, since loading a data set decodes no image."""
    for path in (directory / relative_path for relative_path in relative_paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def write_classes(directory, names, image_count=1):
    write_files(directory, (f"{name}/{i}.JPEG" for name in names for i in range(image_count)))


def write_cub(root):
    """Write the archive's layout with four images per class, of which the second is for testing."""
    directory, names = root / "CUB_200_2011", [f"{b}/{i}.jpg" for b in BIRDS for i in range(4)]
    write_files(directory / "images", names)
    (directory / "images.txt").write_text("".join(f"{i + 1} {n}\n" for i, n in enumerate(names)))
    lines = [f"{index + 1} {int(index % 4 != 1)}\r\n" for index in range(len(names))]
    (directory / "train_test_split.txt").write_text("".join(lines))
    return directory


def write_index(directory, *sessions):
    directory.mkdir()
    for number, lines in enumerate(sessions, start=1):
        (directory / f"session_{number}.txt").write_text("".join(f"{line}\n" for line in lines))
    return str(directory)


def list_directory_names(split):
    return [path.parent.name for path in split.images]


@pytest.mark.parametrize(
    ("name", "directory", "test_directory", "classes"),
    [
        ("imagenet100", "imagenet-100", "val", SYNSETS[:100]),
        ("imagenet_r", "imagenet-r", "test", SYNSETS[:200]),
        ("cub200", "cub", "test", BIRDS),
        ("cub200", ".", "test", BIRDS),
    ],
)
def test_load_reads_split_directories(tmp_path, name, directory, test_directory, classes):
    write_classes(tmp_path / directory / "train", classes, 2)
    write_classes(tmp_path / directory / test_directory, classes)
    write_classes(tmp_path / directory / "train", [".ipynb_checkpoints"])
    dataset = load_dataset(DataConfig(name, str(tmp_path)))
    assert dataset.names == classes
    assert [classes[label] for label in dataset.train.labels] == list_directory_names(dataset.train)
    assert list_directory_names(dataset.test) == classes
    assert len(dataset.train.labels) == 2 * len(classes)
    assert not dataset.provenance.is_validation


@pytest.mark.parametrize("label_source", ["devkit", "kaggle"])
def test_imagenet100_selects_standard_subset_and_labels_flat_validation(tmp_path, label_source):
    root = tmp_path / "imagenet"
    images = root / "ILSVRC/Data/CLS-LOC" if label_source == "kaggle" else root
    write_classes(images / "train", SYNSETS)
    expected = {f"ILSVRC2012_val_{i + 1:08}": SYNSETS[7 * i % 1000] for i in range(1000)}
    write_files(images / "val", (f"{stem}.JPEG" for stem in expected))
    config = DataConfig("imagenet100", str(tmp_path))
    with pytest.raises(InputError, match="their labels must be there too"):
        load_dataset(config)
    if label_source == "kaggle":
        rows = [f"{stem},{synset} 1 2 3 4\n" for stem, synset in reversed(expected.items())]
        (root / "LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(rows))
    else:
        (data := root / "ILSVRC2012_devkit_t12/data").mkdir(parents=True)
        identifiers = {synset: 1000 - index for index, synset in enumerate(SYNSETS)}
        fields = [("ILSVRC2012_ID", object), ("WNID", object), ("words", object)]
        synsets = np.array([(key, synset, "fish") for synset, key in identifiers.items()], fields)
        savemat(data / "meta.mat", {"synsets": synsets[:, None]})
        lines = [f"{identifiers[synset]}\n" for synset in expected.values()]
        (data / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(lines))
    dataset = load_dataset(config)
    assert dataset.names[:6] == [SYNSETS[index] for index in FIRST_SUBSET_INDICES]
    assert list_directory_names(dataset.train) == dataset.names
    actual = [dataset.names[label] for label in dataset.test.labels]
    assert actual == [expected[path.stem] for path in dataset.test.images]
    assert len(actual) == 100
    assert all(path.exists() for path in dataset.test.images)


def test_imagenet_r_archive_holds_out_fifth_with_notice(tmp_path):
    write_classes(tmp_path / "imagenet-r", SYNSETS[:200], 5)
    write_files(tmp_path / "imagenet-r", ["README.txt"])
    dataset = load_dataset(DataConfig("imagenet_r", str(tmp_path)))
    assert list_directory_names(dataset.test) == SYNSETS[:200]
    assert len({*dataset.train.images, *dataset.test.images}) == 1000
    assert "not a published one" in dataset.provenance.notices[0]


def test_cub_archive_follows_split_file(tmp_path):
    directory = write_cub(tmp_path)
    dataset = load_dataset(DataConfig("cub200", str(tmp_path)))
    assert list(dataset.test.images) == [directory / "images" / bird / "1.jpg" for bird in BIRDS]
    assert list(dataset.train.labels) == list(np.repeat(range(200), 3))
    (directory / "images.txt").write_text("1 001.Bird/0.jpg\n")
    with pytest.raises(InputError, match=r"train_test_split\.txt.*Unpack"):
        load_dataset(DataConfig("cub200", str(tmp_path)))


def test_load_refuses_missing_or_partial_photo_dataset(tmp_path):
    config = DataConfig("imagenet100", str(tmp_path))
    with pytest.raises(InputError, match="not downloaded automatically"):
        load_dataset(config)
    write_classes(tmp_path / "train", SYNSETS[:99])
    with pytest.raises(InputError, match="100 or 1000 class directories, got 99"):
        load_dataset(config)
    write_classes(tmp_path / "train", SYNSETS[:100])
    with pytest.raises(InputError, match="lacks val/"):
        load_dataset(config)
    write_classes(tmp_path / "val", SYNSETS[:99])
    with pytest.raises(InputError, match=f"lacks the class directory {SYNSETS[99]}"):
        load_dataset(config)


def test_train_index_selects_cifar_rows_for_each_task(tmp_path):
    (images, _), _ = write_cifar100(tmp_path)
    base_rows = [0, 1, 100, 101, 200, 201]
    write_index(tmp_path / "index", base_rows, [202, 103])
    dataset = load_dataset(DataConfig("cifar100", str(tmp_path), train_index="index"))
    protocol = IncrementalProtocol.from_config(dataset, ProtocolConfig("natural", 4, 2, 2))
    np.testing.assert_array_equal(protocol.get_train_split(0).images, images[base_rows])
    np.testing.assert_array_equal(protocol.get_train_split(1).images, images[[103, 202]])
    with pytest.raises(InputError, match=r"classes of session_1\.txt.*protocol\.base to 2"):
        IncrementalProtocol.from_config(dataset, ProtocolConfig((2, 0, 1, 3), 4, 2, 2))


def test_train_index_refuses_sessions_that_share_class(tmp_path):
    write_cifar100(tmp_path)
    index = write_index(tmp_path / "index", [0, 1], [2, 101])
    with pytest.raises(InputError, match="publisher's order"):
        load_dataset(DataConfig("cifar100", str(tmp_path), train_index=index))


def test_train_index_keeps_shots_under_validation(tmp_path):
    write_cub(tmp_path)
    base = [f"CUB_200_2011/images/{BIRDS[0]}/{index}.jpg" for index in (0, 2, 3)]
    shots = [f"CUB_200_2011/images/{bird}/2.jpg" for bird in BIRDS[1:]]
    index = write_index(tmp_path / "index", base, shots)
    dataset = load_dataset(DataConfig("cub200", str(tmp_path), 0.6, train_index=index))
    assert list(dataset.train.labels) == list(range(200))
    assert {path.name for path in dataset.train.images[1:]} == {"2.jpg"}
    assert set(dataset.test.labels) == set(range(200))
    assert not {*dataset.train.images} & {*dataset.test.images}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0\n\n600\n", "Line 3 .* '600' matches 0"),
        ("-1\n", "Line 1"),
        ("images/001.Bird/1.jpg", "another split"),
        ("\n", "lists no image"),
        (None, "Could not read"),
    ],
)
def test_train_index_refuses_invalid_file(tmp_path, content, message):
    write_cub(tmp_path)
    if content:
        (tmp_path / "index.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig("cub200", str(tmp_path), train_index="index.txt"))


@pytest.mark.parametrize(
    ("name", "expected_sizes"),
    [
        ("cifar10/b0_t5", 5 * [2]),
        ("cifar100/b0_t5", 5 * [20]),
        ("cifar100/b0_t20", 20 * [5]),
        ("imagenet100/t5", [50] + 5 * [10]),
        ("imagenet100/t10", [50] + 10 * [5]),
        ("imagenet100/b0_t10", 10 * [10]),
        ("imagenet_r/b0_t10", 10 * [20]),
        ("cub200/b0_t10", 10 * [20]),
        ("cub200/fewshot", [100] + 10 * [10]),
    ],
)
def test_bundled_config_has_expected_task_sizes(name, expected_sizes):
    config, labels = plan_runs([read_config(name)], {})[""], np.arange(sum(expected_sizes))
    dataset = Dataset(Split(labels, labels), Split(labels, labels), [*map(str, labels)])
    assert config.data.name == name.partition("/")[0]
    tasks = IncrementalProtocol.from_config(dataset, config.protocol).tasks
    assert [*map(len, tasks)] == expected_sizes


def test_imagenet_config_trains_large_stem_on_streamed_images(svcil, tmp_path):
    classes, rng = SYNSETS[:100], np.random.default_rng(0)
    for split, image_count in ("train", 2), ("val", 1):
        write_classes(tmp_path / split, classes, image_count)
        for path in (path for name in classes[:2] for path in (tmp_path / split / name).iterdir()):
            Image.fromarray(rng.integers(256, size=(240, 300, 3), dtype=np.uint8)).save(
                path, "JPEG"
            )
    settings = {"protocol.order": "natural", "protocol.classes": 2, "protocol.base": 2}
    settings |= {"backbone.name": "resnet10", "backbone.width": 2, **NO_ATTENTION_SETTINGS}
    settings |= {"method": "finetune", "train.max_steps": 2, "train.cache_bytes": 0}
    settings |= {"backbone.image_size": 128, "train.batch_size": 4}
    command = ["--config", "imagenet100/t5", "--data.root", tmp_path, "--output", tmp_path / "run"]
    assert svcil(*command, *format_options(settings))[0] == 0
    assert json.loads((tmp_path / "run/results.json").read_text())["class_order"] == classes[:2]
    assert Classifier.open(tmp_path / "run/model").config.backbone.stem == "large"
