"""Tests of classifiers with `backbone.adapter: lora`."""

import shutil
import sys
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import pytest
from backbones import write_resnet
from helpers import (
    format_options,
    load_model_arrays,
    make_images,
    read_all_files,
    read_checksum,
    read_results,
    write_class_images,
)
from numpy.testing import assert_allclose, assert_array_equal

from svcil_jax import Classifier
from svcil_jax.classifier.features import quantize_features
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER
from svcil_jax.errors import InputError
from svcil_jax.runtime.monitor import Monitor

ADAPTER_ERROR = "adapter trained on those images.*new model"


def make_task(*labels, count=6, start=0):
    images = np.concatenate([make_images(label, count, start) for label in labels])
    return images, np.repeat(labels, count).tolist()


def list_ids(model, label):
    return [row["id"] for row in model.list_samples(label)]


def assert_trees_equal(actual, expected):
    jax.tree.map(assert_array_equal, actual, expected)


@pytest.fixture(scope="module")
def settings(backbone_directory):
    backbone = {"backbone.name": str(backbone_directory), "backbone.precision": "float32"}
    training = {"train.epochs": 10, "train.batch_size": 8, "train.learning_rate": 0.003}
    return backbone | training | {"backbone.adapter": "lora", "augment.shift": 1}


@pytest.fixture(scope="module")
def base_directory(settings, tmp_path_factory):
    """A model whose adapter trained on cats and dogs."""
    directory = tmp_path_factory.mktemp("adapter") / "model"
    Classifier.create(directory, settings).learn(*make_task("cat", "dog"))
    return directory


@pytest.fixture(scope="module")
def extended_directory(base_directory):
    """That model after a task with foxes, owls and more cats."""
    directory = shutil.copytree(base_directory, base_directory.with_name("extended"))
    images, labels = make_task("cat", "fox", "owl", start=50)
    Classifier.open(directory).learn(images, labels, ids=[f"later-{i}" for i in range(18)])
    return directory


@pytest.fixture
def model(extended_directory, tmp_path):
    return Classifier.open(shutil.copytree(extended_directory, tmp_path / "model"))


def test_adapter_separates_first_classes_more_than_frozen_backbone(model, settings, tmp_path):
    frozen_settings = {name: settings[name] for name in ("backbone.name", "backbone.precision")}
    frozen = Classifier.create(tmp_path / "frozen", frozen_settings)

    def compute_mean_distance(classifier):
        cats, dogs = np.split(classifier.embed(make_task("cat", "dog")[0]), 2)
        return np.linalg.norm(cats.mean(0) - dogs.mean(0))

    assert compute_mean_distance(model) > compute_mean_distance(frozen) + 0.1


def test_later_task_leaves_adapter_unchanged(base_directory, extended_directory):
    actual, expected = map(load_model_arrays, (extended_directory, base_directory))
    assert_trees_equal(actual["weights"], expected["weights"])


def test_stored_features_of_every_task_are_adapted(model, extended_directory):
    stored = set(map(bytes, load_model_arrays(extended_directory)["kept"]["features"]))
    images = np.concatenate([make_task("dog")[0], make_task("owl", start=50)[0]])
    assert set(map(bytes, quantize_features(model.embed(images)))) <= stored
    images, labels = make_task("cat", "dog", "fox", "owl", start=100)
    assert model.evaluate(images, labels)["accuracy"] > 90


def test_forgetting_later_data_is_exact(model, base_directory, tmp_path):
    model.forget("fox")
    model.merge("owl", into="dog")
    model.relabel("dog", ["later-0"])
    model.forget_samples([f"later-{i}" for i in (*range(6), *range(12, 18))])
    assert model.checksum == read_checksum(base_directory)


REJECTED_OPERATIONS = {
    "forget": lambda model: model.forget("fox", "hound"),
    "forget_sample": lambda model: model.forget_samples(list_ids(model, "hound")[0]),
    "forget_image": lambda model: model.forget_samples(images=make_images("cat", 1)),
    "relabel": lambda model: model.relabel("fox", list_ids(model, "hound")[0]),
    "merge": lambda model: model.merge("hound", into="fox"),
    "merge_into_new": lambda model: model.merge("hound", "owl", into="other"),
    "learn_relabelled": lambda model: model.learn(make_images("cat", 1), ["fox"]),
    "dry_run": lambda model: model.learn(make_images("cat", 1), ["fox"], dry_run=True),
    "replace": lambda model: model.learn(*make_task("cat", count=5), replace=True),
}


@pytest.mark.parametrize("name", REJECTED_OPERATIONS)
def test_removing_adapter_data_is_rejected_after_rename(model, tmp_path, name):
    model.rename("dog", "hound")
    expected = read_all_files(tmp_path)
    with pytest.raises(InputError, match=ADAPTER_ERROR):
        REJECTED_OPERATIONS[name](model)
    assert read_all_files(tmp_path) == expected


def test_forgetting_adapter_class_is_rejected_after_merge_into_it(model):
    model.merge("fox", "dog", into="dog")
    with pytest.raises(InputError, match=f"remove 'dog'.*{ADAPTER_ERROR}"):
        model.forget("dog")


def test_unrecorded_adapter_samples_are_protected(settings, tmp_path):
    model = Classifier.create(tmp_path / "model", settings)
    model.learn(*make_task("cat", "dog"), deduplicate=False)
    with pytest.raises(InputError, match=ADAPTER_ERROR):
        model.forget_samples(list_ids(model, "cat")[0])


def test_replace_with_all_adapter_samples_is_accepted(model):
    model.learn(*make_task("cat", count=7), replace=True)
    assert len(list_ids(model, "cat")) == 7


def test_forgetting_all_classes_deletes_adapter(model, base_directory):
    model.forget(*model.classes)
    assert model.weight_bytes == 0
    with pytest.raises(InputError, match="knows no class"):
        model.embed(make_images("cat", 1))
    with pytest.raises(InputError, match="at least 2 classes"):
        model.learn(*make_task("cat"))
    model.learn(*make_task("cat", "dog"))
    assert model.checksum == read_checksum(base_directory)


def test_info_names_adapter(svcil, base_directory):
    assert "Adapter: lora, of rank 8\n" in svcil("info", base_directory)[1]


def test_calibration_requires_held_out_images(model):
    with pytest.raises(InputError, match="held-out images"):
        model.calibrate(0.5)
    assert model.calibrate(0.5, *make_task("cat", "fox", start=100)) > 0


def test_interrupted_streamed_training_resumes(settings, base_directory, tmp_path):
    class InterruptingMonitor(Monitor):
        def progress(self, label, done, total):
            if (label, done) == ("task 1", total):
                raise KeyboardInterrupt

    class RecordingMonitor(Monitor):
        def notice(self, text):
            notices.append(text)

    notices, loop_settings = [], {"train.checkpoint_seconds": 0, "train.cache_bytes": 0}
    model = Classifier.create(tmp_path / "model", settings | loop_settings)
    with pytest.raises(KeyboardInterrupt):
        model.learn(*make_task("cat", "dog"), monitor=InterruptingMonitor())
    model.learn(*make_task("cat", "dog"), monitor=RecordingMonitor())
    assert notices == ["task 1: 10 of 20 steps come from a checkpoint."]
    assert model.checksum == read_checksum(base_directory)


def test_export_includes_adapter(model, tmp_path):
    images = make_task("cat", "fox", count=2, start=100)[0][:, :16, :16]
    model.export(tmp_path / "model.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert_allclose(exported.call(images)["probabilities"], model.predict_proba(images), atol=5e-3)


def test_sweep_does_not_share_frozen_features_with_adapter(svcil, settings, tmp_path):
    data = write_class_images(tmp_path / "data/train", ["cat", "dog", "fox"]).parent
    write_class_images(data / "test", ["cat", "dog", "fox"], count=2, start=100)
    options = {name: value for name, value in settings.items() if name != "backbone.adapter"}
    options |= {"data.name": str(data), "protocol.increment": 1, "output": str(tmp_path / "runs")}
    options |= {"sweep.backbone.adapter": ["none", "lora"]}
    status, _, error = svcil("--config", "folder", *format_options(options))
    assert status == 0, error
    runs = [path.parent for path in sorted((tmp_path / "runs").glob("*/results.json"))]
    features = {bytes(load_model_arrays(run / "model")["kept"]["features"]) for run in runs}
    assert len(features) == 2
    assert len({read_results(run)["parameter_bytes"] for run in runs}) == 2


def test_ranpac_adapts_with_published_settings(backbone_directory, tmp_path):
    settings = {"method": "ranpac", "backbone.name": str(backbone_directory)}
    settings |= {"backbone.adapter": "lora", "ranpac.width": 64}
    train = CLASSIFIER_RESOLVER.resolve(settings).train
    actual = train.optimizer, train.learning_rate, train.epochs, train.batch_size, train.decay
    assert actual == ("sgd", 0.01, 20, 48, "cosine")
    model = Classifier.create(tmp_path / "model", settings | {"train.batch_size": 8})
    for labels in ("cat", "dog"), ("fox",):
        model.learn(*make_task(*labels))
    assert load_model_arrays(tmp_path / "model")["weights"]["adapter"]["last"]["mix"]["up"].all()
    assert model.evaluate(*make_task("cat", "dog", "fox", start=100))["accuracy"] > 90


def test_documented_method_trains_adapter_in_every_task(settings, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/own-method.md").read_text("utf-8")
    section, module = page.split("## Training an adapter")[1], ModuleType("adapted")
    monkeypatch.setitem(sys.modules, "adapted", module)
    exec(section.split("```python")[1].split("```")[0], vars(module))
    path, factors = tmp_path / "model", []
    model = Classifier.create(path, settings | {"method": "adapted:AdapterReplay"})
    for labels in ("cat", "dog"), ("fox",):
        model.learn(*make_task(*labels))
        factors.append(load_model_arrays(path)["weights"]["params"]["backbone"]["last"]["mix"])
    assert (factors[0]["up"] != factors[1]["up"]).all()
    images, labels = make_task("cat", "dog", "fox", start=100)
    assert Classifier.open(path).predict(images).tolist() == labels
    with pytest.raises(InputError, match=r"trains its adapter in every task.*new model"):
        model.forget("fox")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone.name": "resnet18"}, "backbone.adapter has no effect, because backbone.name"),
        ({"backbone.name": "none"}, "backbone.adapter has no effect, because backbone.name"),
        ({"method": "icarl"}, "choose a method that supports backbone.adapter"),
        ({"backbone.adapter_rank": 0}, "backbone.adapter_rank is 0"),
        ({"backbone.adapter": "none", "backbone.adapter_rank": 4}, "because backbone.adapter is"),
        ({"train.later_epochs": 2}, "train.later_epochs has no effect"),
    ],
)
def test_invalid_settings_are_rejected(backbone_directory, tmp_path, overrides, message):
    settings = {"backbone.name": str(backbone_directory), "backbone.adapter": "lora"}
    with pytest.raises(InputError, match=message):
        Classifier.create(tmp_path / "model", settings | overrides)


def test_convolutional_backbone_is_rejected(tmp_path):
    settings = {"backbone.name": write_resnet(tmp_path / "resnet", bottleneck=False)}
    with pytest.raises(InputError, match="requires a vision transformer"):
        Classifier.create(tmp_path / "model", settings | {"backbone.adapter": "lora"})
    assert not (tmp_path / "model").exists()
