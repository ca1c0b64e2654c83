"""Tests of `Generator` on color stripes, whose class can be read from the pixels."""

import shutil
import unicodedata

import numpy as np
import pytest
from helpers import TINY_GENERATOR_SETTINGS, read_all_files

from svcil_jax import Classifier, Generator
from svcil_jax.errors import DivergedError, InputError
from svcil_jax.generator.resolver import GENERATOR_RESOLVER
from svcil_jax.model.record import get_model_store
from svcil_jax.runtime.monitor import Monitor

LABELS = ["red", "grün", "=1+1", "<b>", "007", *(f"extra {i}" for i in range(13))]
CONV_SETTINGS = {"vae.architecture": "conv", "vae.width": 8, "vae.latents": 4}
CONV_SETTINGS |= {"train.batch_size": 32, "train.learning_rate": 0.01}
CONV_SETTINGS |= {"pretrain.steps": 150, "learn.steps": 150}


def make_stripes(*classes, count=40, low=150, high=255):
    """Make 6×5 RGB images. Class i has a random intensity in channel i % 3 of row i // 3."""
    rng, labels = np.random.default_rng(0), np.repeat(classes, count)
    images = np.zeros((len(labels), 6, 5, 3), np.uint8)
    for image, label in zip(images, labels, strict=True):
        row, channel = divmod(LABELS.index(label), 3)
        image[row, :, channel] = rng.integers(low, high + 1)
    return images, labels


def sample_intensities(model, label):
    """Return the intensity of every class's stripe in each of 200 samples of `label`."""
    return model.sample(label, 200).mean(2).reshape(200, len(LABELS))


def assert_generates_class(model, label):
    """Assert that over 95% of the samples of `label` have its stripe and no other."""
    actual = sample_intensities(model, label) > 100
    expected = np.arange(len(LABELS)) == LABELS.index(label)
    assert (actual == expected).all(1).mean() > 0.95, label


def assert_generates_gray(model, label):
    assert np.abs(model.sample(label, 200) - 128.0).max() <= 6, label


def create_model(directory, **settings):
    return Generator.create(directory / "model", TINY_GENERATOR_SETTINGS | settings)


def make_step_settings(step_count):
    return {f"{section}.steps": step_count for section in ("pretrain", "learn", "forget")}


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generator")
    create_model(directory).learn(*make_stripes(*LABELS[:3]))
    return directory / "model"


@pytest.fixture
def model(trained_directory, tmp_path):
    return Generator.open(shutil.copytree(trained_directory, tmp_path / "model"))


def test_forget_needs_no_data_and_persists_through_later_tasks(model, tmp_path):
    initial_samples = model.sample("red", 100).astype(int)
    model.forget("grün")
    assert_generates_gray(model, "grün")
    for label in "<b>", "007":
        model.learn(*make_stripes(label))
    model = Generator.open(tmp_path / "model")
    assert model.classes == ["=1+1", "red", "<b>", "007"]
    assert model.forgotten == ["grün"]
    for label in model.classes:
        assert_generates_class(model, label)
    assert_generates_gray(model, "grün")
    assert np.abs(model.sample("red", 100) - initial_samples).mean() < 2
    assert [entry["operation"] for entry in model.history] == ["learn", "forget", "learn", "learn"]


def test_learn_grows_label_capacity(tmp_path):
    model = create_model(tmp_path, **{"learn.steps": 1500})
    model.learn(*make_stripes(*LABELS[:3]))
    model.learn(*make_stripes(*LABELS[3:]))
    assert len(model.classes) == 18
    for label in LABELS:
        assert_generates_class(model, label)


def test_learn_restores_class_after_all_are_forgotten(model):
    model.forget(*LABELS[:3])
    assert model.classes == []
    for label in LABELS[:3]:
        assert_generates_gray(model, label)
    with pytest.raises(InputError, match="no class to sample"):
        model.sample()
    model.learn(*make_stripes("red", count=1))
    assert model.classes == ["red"]
    assert model.forgotten == ["=1+1", "grün"]
    assert_generates_class(model, "red")
    assert_generates_gray(model, "grün")


def test_learn_adds_examples_to_known_class(model):
    model.learn(*make_stripes("red", low=40, high=60))
    assert len(model.classes) == 3
    assert_generates_class(model, "grün")
    # The earlier half of the examples was bright. Without it, the mean intensity would be 50.
    assert 100 < sample_intensities(model, "red")[:, 0].mean() < 150


@pytest.mark.parametrize("method", ["aligned", "finetune"])
def test_forget_replaces_class_with_surrogate_images(tmp_path, method):
    model = create_model(tmp_path, method=method, **{"forget.surrogate": "new_class"})
    model.learn(*make_stripes(*LABELS[:3]))
    with pytest.raises(InputError, match="needs images"):
        model.forget("red")
    model.forget("red", images=make_stripes("007")[0])
    intensities = sample_intensities(model, "red").mean(0)
    assert intensities[LABELS.index("007")] > 100
    assert intensities[LABELS.index("red")] < 100
    assert_generates_class(model, "grün")


def test_selective_amnesia_replaces_classes_with_noise_including_last(tmp_path):
    model = create_model(tmp_path, method="ewc")
    model.learn(*make_stripes("red", "grün"))
    model.forget("red")
    assert_generates_class(model, "grün")
    assert sample_intensities(model, "red")[:, 2:].mean() > 60
    model.forget("grün")
    model.learn(*make_stripes("007"))
    assert model.classes == ["007"]
    assert sample_intensities(model, "007").mean(0).argmax() == LABELS.index("007")


def test_ewc_preserves_old_classes_better_than_finetune(tmp_path):
    drift = {}
    for method, settings in ("finetune", {}), ("ewc", {"learn.ewc": 1e6}):
        model = create_model(tmp_path / method, method=method, **settings)
        model.learn(*make_stripes("red", "grün"))
        initial_samples = model.sample(count=100).astype(int)
        model.learn(*make_stripes("007"))
        drift[method] = np.abs(model.sample(["grün", "red"], 100) - initial_samples).mean()
    assert drift["ewc"] < drift["finetune"] / 2


def test_conv_forgets_exactly_and_learns_from_new_class_alone(tmp_path):
    model = Generator.create(tmp_path / "model", CONV_SETTINGS)
    model.learn(*make_stripes("red", "grün", count=250))
    initial_samples = model.sample("red", 100)
    np.testing.assert_array_equal(model.sample("red", 3), initial_samples[:3])
    model.forget("grün")
    np.testing.assert_array_equal(model.sample("red", 100), initial_samples)
    prior = get_model_store(tmp_path / "model").load()[1]["kept"]["prior"]
    assert prior["labels"].tolist() == [1, 1]  # Labels are sorted, so 1 is red.

    model.learn(*make_stripes("007"))
    model = Generator.open(tmp_path / "model")
    assert (model.sample("grün", 200) == 128).all()
    assert_generates_class(model, "007")
    assert np.abs(model.sample("red", 100) - initial_samples.astype(int)).mean() < 2
    # The intensities are uniform in 150..255, with a standard deviation of 30.
    assert 18 < sample_intensities(model, "red")[:, 0].std() < 36

    model.learn(*make_stripes("007", low=40, high=60))
    assert 100 < sample_intensities(model, "007")[:, LABELS.index("007")].mean() < 150


def test_conv_forgets_by_selective_amnesia(tmp_path):
    settings = CONV_SETTINGS | {"method": "ewc", "fisher.samples": 100, "forget.steps": 150}
    model = Generator.create(tmp_path / "model", settings)
    model.learn(*make_stripes("red", "grün"))
    assert_generates_class(model, "red")
    model.forget("red")
    assert_generates_class(model, "grün")
    assert sample_intensities(model, "red")[:, 2:].mean() > 60


def test_sample_follows_label_order_and_seed(model):
    samples = model.sample(["red", "grün"], 3)
    assert samples.shape == (6, 6, 5, 3)
    assert samples.dtype == np.uint8
    decomposed_label = unicodedata.normalize("NFD", "grün")
    np.testing.assert_array_equal(samples[3:], model.sample(decomposed_label, 3))
    assert (samples != model.sample(["red", "grün"], 3, seed=1)).any()
    assert len(model.sample()) == 30


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.forget("red", "gren"), "no class 'gren'. Did you mean 'grün'"),
        (lambda model: model.forget(), "at least one class"),
        (lambda model: model.forget("red", images=make_stripes("007")[0]), "takes no images"),
        (lambda model: model.sample("rde"), "Did you mean 'red'"),
        (lambda model: model.sample("red", 0), "count must be an integer from 1"),
        (lambda model: model.sample("red", 10**12), "count must be an integer from 1"),
        (lambda model: model.sample("red", seed=-1), "seed must be"),
        (lambda model: model.learn(np.zeros((1, 5, 5), np.uint8), ["a"]), r"shape \(6, 5, 3\)"),
        (lambda model: model.learn(make_stripes("red")[0], range(40)), "all str or all int"),
    ],
)
def test_invalid_input_raises_and_leaves_files_unchanged(model, tmp_path, call, message):
    expected = read_all_files(tmp_path)
    with pytest.raises(InputError, match=message):
        call(model)
    assert read_all_files(tmp_path) == expected


def test_forget_rejects_forgotten_class(model):
    model.forget("red")
    with pytest.raises(InputError, match="'red' is forgotten already"):
        model.forget("red")


def test_forget_rejects_empty_model(tmp_path):
    with pytest.raises(InputError, match="It has none"):
        create_model(tmp_path).forget("red")


def test_learn_rejects_oversized_images(tmp_path):
    with pytest.raises(InputError, match="too large"):
        create_model(tmp_path).learn(np.zeros((1, 300, 300), np.uint8), [0])


def test_classifier_open_rejects_generator(trained_directory):
    with pytest.raises(InputError, match="holds a generator, not a classifier"):
        Classifier.open(trained_directory)


@pytest.mark.parametrize("method", ["aligned", "ewc"])
def test_every_effective_setting_changes_result(tmp_path, method):
    settings = {"method": method, **make_step_settings(3)}
    if method == "ewc":
        settings["fisher.samples"] = 100

    def run_tasks(name, overrides):
        model = create_model(tmp_path / name, **settings | overrides)
        model.learn(*make_stripes("red", "grün"))
        model.forget("red")
        model.learn(*make_stripes("007"))
        return model.checksum, model.sample().tobytes()

    baseline = run_tasks("baseline", {})
    config = Generator.open(tmp_path / "baseline/model").config
    # The first two and the last would cause a compilation. The others change no result.
    skipped = "vae.latents", "train.batch_size", "train.checkpoint_seconds", "train.cache_bytes"
    skipped += "train.deterministic", "align.detail"
    for key, value in GENERATOR_RESOLVER.get_effective_settings(config).items():
        if isinstance(value, int | float) and key not in skipped:
            changed_value = not value if isinstance(value, bool) else 2 * value or 1
            assert run_tasks(key, {key: changed_value}) != baseline, key


def test_divergence_leaves_model_unchanged(tmp_path):
    model = create_model(tmp_path, **{"train.learning_rate": 1e30})
    with pytest.raises(DivergedError, match="task 1, at step"):
        model.learn(*make_stripes("red"))
    assert Generator.open(tmp_path / "model").classes == []


class InterruptingMonitor(Monitor):
    def progress(self, label, done, total):
        if label.startswith("task") and done == 20:
            raise KeyboardInterrupt


class NoticeRecorder(Monitor, list):
    notice = list.append


@pytest.mark.parametrize("method", ["aligned", "ewc"])
def test_resumed_training_matches_uninterrupted_training(tmp_path, method):
    settings = {"method": method, **make_step_settings(30)}
    uninterrupted = create_model(tmp_path / "uninterrupted", **settings)
    resumed = create_model(tmp_path, **settings, **{"train.checkpoint_seconds": 0})
    for operation, arguments in (
        (Generator.learn, make_stripes("red", "grün")),
        (Generator.forget, ["red"]),
        (Generator.learn, make_stripes("007")),
    ):
        operation(uninterrupted, *arguments)
        initial_checksum, notices = resumed.checksum, NoticeRecorder()
        with pytest.raises(KeyboardInterrupt):
            operation(resumed, *arguments, monitor=InterruptingMonitor())
        assert Generator.open(tmp_path / "model").checksum == initial_checksum
        operation(resumed, *arguments, monitor=notices)
        assert "10 of 30 steps come from a checkpoint" in notices[0]
        assert resumed.checksum == uninterrupted.checksum
