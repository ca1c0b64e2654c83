"""Directories as data sets: split detection, duplicates and overlap."""

import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import write_class_images
from PIL import Image

from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset, require_classes
from svcil_jax.data.directories import list_labelled_images
from svcil_jax.errors import InputError
from svcil_jax.experiment import config_files
from svcil_jax.experiment.classification.experiment import ClassificationExperiment
from svcil_jax.experiment.planning import plan_runs
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor

NO_EXCLUSIONS = {"duplicate": 0, "overlapping": 0, "ambiguous": 0, "unknown_class": 0}


def write_tree(root, *parents, classes=("cat", "dog"), count=5):
    """Write distinct images into each class directory of each parent."""
    return write_class_images(root, [f"{p}/{name}" for p in parents for name in classes], count)


def load_directory(root, **options):
    return load_dataset(DataConfig(str(root), **options))


def get_top_directories(root, split):
    return {path.relative_to(root).parts[0] for path in split.images}


def read_pixels(split):
    return np.array([np.asarray(Image.open(path), float).ravel() for path in split.images])


@pytest.mark.parametrize("validation", [0, 0.25])
def test_load_scores_chance_on_duplicated_noise(tmp_path, validation):
    rng = np.random.default_rng(0)
    for label in "abcd":
        (tmp_path / label).mkdir()
        for index in range(60):
            image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
            for suffix in ".png", "-copy.png", ".bmp":
                image.save(tmp_path / label / f"{index}{suffix}")
    train, test, _, provenance = load_directory(tmp_path, validation=validation)
    distances = np.linalg.norm(read_pixels(test)[:, None] - read_pixels(train), axis=2)
    assert distances.min() > 0
    nearest_neighbor_accuracy = np.mean(train.labels[distances.argmin(1)] == test.labels)
    assert nearest_neighbor_accuracy == pytest.approx(0.25, abs=0.15)
    assert provenance.excluded_counts == NO_EXCLUSIONS | {"duplicate": 480}


def test_load_excludes_overlap_from_test_split(tmp_path):
    write_tree(tmp_path, "train", "test")
    Image.open(tmp_path / "train/cat/0.png").save(tmp_path / "test/cat/copy.tif")
    shutil.copy(tmp_path / "test/dog/0.png", tmp_path / "test/dog/copy.png")
    train, test, _, provenance = load_directory(tmp_path)
    assert list(train.images) == sorted(tmp_path.glob("train/*/?.png"))
    assert list(test.images) == sorted(tmp_path.glob("test/*/?.png"))
    assert provenance.excluded_counts == NO_EXCLUSIONS | {"overlapping": 1, "duplicate": 1}


def test_load_compares_large_images_at_full_resolution(tmp_path):
    write_tree(tmp_path, "train", "test", count=1)
    noise = np.random.default_rng(0).integers(256, size=(600, 600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "train/cat/photo.jpg")
    pixels = np.array(Image.open(tmp_path / "train/cat/photo.jpg"))
    Image.fromarray(pixels).save(tmp_path / "test/cat/copy.png")
    pixels[0, 0] ^= 1
    Image.fromarray(pixels).save(tmp_path / "test/cat/different.png")
    test_names = [path.name for path in load_directory(tmp_path).test.images]
    assert test_names == ["0.png", "different.png", "0.png"]


def test_load_holds_out_images_if_test_split_repeats_training_split(tmp_path):
    shutil.copytree(write_tree(tmp_path, "train") / "train", tmp_path / "test")
    train, test, _, provenance = load_directory(tmp_path)
    assert len(test.labels) == 2
    assert sorted([*train.images, *test.images]) == sorted(tmp_path.glob("train/*/*"))
    assert provenance.excluded_counts["overlapping"] == 10
    assert provenance.test_directory is None


def test_require_classes_names_overlap_that_empties_class(tmp_path):
    write_tree(tmp_path, "train", "test", count=1)
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / "test/cat/0.png")
    with pytest.raises(InputError, match=r"cat has no test image.*\n.*also training images"):
        require_classes(load_directory(tmp_path), [0, 1])


@pytest.mark.parametrize("split", ["train", "test"])
def test_load_excludes_image_with_two_labels(tmp_path, split):
    write_tree(tmp_path, "train", "test")
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / split / "dog/copy.png")
    train, test, _, provenance = load_directory(tmp_path)
    assert np.bincount(train.labels).tolist() == [4, 5]
    assert np.bincount(test.labels).tolist() == [5, 5]
    assert provenance.excluded_counts == NO_EXCLUSIONS | {"ambiguous": 2}


def test_load_identifies_undecodable_files_by_bytes(tmp_path):
    write_tree(tmp_path, "train", "test")
    for name, content in ("train/cat/a", b"1"), ("test/cat/a", b"1"), ("test/cat/b", b"2"):
        (tmp_path / f"{name}.tif").write_bytes(content)
    assert load_directory(tmp_path).provenance.excluded_counts == NO_EXCLUSIONS | {"overlapping": 1}


def test_load_matches_test_classes_that_differ_in_case(tmp_path):
    write_tree(tmp_path, "train")
    write_tree(tmp_path, "test", classes=["cat ", "DOG", "ant"], count=1)
    _, test, names, provenance = load_directory(tmp_path)
    actual = {path.parent.name: names[label] for path, label in zip(*test, strict=True)}
    assert actual == {"cat ": "cat", "DOG": "dog"}
    assert names == ["cat", "dog"]
    assert provenance.excluded_counts == NO_EXCLUSIONS | {"unknown_class": 1}


@pytest.mark.parametrize(
    "parents",
    [
        ("training", "testing"),
        ("TrainSet", "TestSet", "val"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("images", "holdout"),
        ("train", "test", "train_extra", "test_hard"),
    ],
)
def test_split_directories_are_recognized(tmp_path, parents):
    train, test, names, _ = load_directory(write_tree(tmp_path, *parents, count=1))
    assert names == ["cat", "dog"]
    assert {path.parents[1] for path in train.images} == {tmp_path / parents[0]}
    assert {path.parents[1] for path in test.images} == {tmp_path / parents[1]}
    with pytest.raises(InputError, match=rf"such as \S*/{parents[0]}\. "):
        list_labelled_images(tmp_path, NULL_MONITOR)


@pytest.mark.parametrize("classes", [["cat", "dog"], ["bus", "train"]])
def test_identical_subdirectories_need_marker_to_be_classes(tmp_path, classes):
    write_tree(tmp_path, *classes, classes=["2023", "2024"])
    with pytest.raises(InputError, match=r"Give one of them.*If they are classes.*svcil-classes"):
        list_labelled_images(tmp_path, NULL_MONITOR)
    with pytest.raises(InputError, match=r"rename those to train/.*svcil-classes"):
        load_directory(tmp_path)
    (tmp_path / ".svcil-classes").touch()
    assert load_directory(tmp_path).names == classes


def test_load_refuses_two_test_splits(tmp_path):
    with pytest.raises(InputError, match=r"one test split.*test_a.*test_b"):
        load_directory(write_tree(tmp_path, "train", "test_a", "test_b", count=1))


@pytest.mark.parametrize(
    "directories",
    [
        ["n01/images", "n02/images"],
        ["bus", "train"],
        ["bus/red", "bus/blue", "train/steam", "train/diesel"],
        ["cat/2023", "cat/2024", "dog/2023", "dog/2024", "fox"],
        ["cat", "cat/2023", "cat/2024", "dog", "dog/2023", "dog/2024"],
        ["blood_test", "dog_training"],
    ],
)
def test_class_directories_are_not_splits(tmp_path, directories):
    expected = sorted({directory.split("/")[0] for directory in directories})
    assert load_directory(write_class_images(tmp_path, directories, 2)).names == expected


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown", "test/test", "test/cat"])
def test_load_uses_validation_split_if_test_split_is_unlabelled(tmp_path, unlabelled):
    write_class_images(write_tree(tmp_path, "train", "valid"), [unlabelled])
    dataset = load_directory(tmp_path)
    assert dataset.names == ["cat", "dog"]
    assert get_top_directories(tmp_path, dataset.test) == {"valid"}


def test_load_holds_out_images_if_only_test_split_is_unlabelled(tmp_path):
    write_class_images(write_tree(tmp_path, "train"), ["test"])
    assert get_top_directories(tmp_path, load_directory(tmp_path).test) == {"train"}


def test_listing_names_unreadable_subdirectory(tmp_path, monkeypatch):
    write_class_images(tmp_path, ["cat", "cat/private", "dog"], 1)
    list_directory = os.listdir

    def deny_private(path):  # File modes do not restrict the root user.
        if "/cat/private" in path:
            raise PermissionError(13, "Permission denied")
        return list_directory(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", deny_private)
        with pytest.raises(InputError, match="cat/private: Permission denied"):
            list_labelled_images(tmp_path, NULL_MONITOR)


def test_experiment_reports_split_and_exclusions(tmp_path):
    write_class_images(write_tree(tmp_path, "train", "valid"), ["test"])
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / "valid/cat/copy.png")
    config = plan_runs([config_files.read_config("digits")], {"data.name": str(tmp_path)})[""]
    experiment = ClassificationExperiment(config, load_dataset(config.data))
    monitor = Mock(Monitor)
    experiment.run_task(Mock(), 0, monitor, None)
    task = {"accuracy": 50, "top5_accuracy": 100, "accuracy_by_task": [50]}
    summary = experiment.summarize_tasks([task])
    assert "also training images (1)" in monitor.notice.call_args.args[0]
    assert summary["split"] == "validation"
    assert summary["split_directory"] == "valid"
    assert summary["excluded_images"] == NO_EXCLUSIONS | {"overlapping": 1}
