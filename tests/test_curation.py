"""Sample ids, and the deletion, relabelling and merging of samples without their images."""

import csv
import io
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from helpers import load_model_arrays, make_blobs, make_images, read_all_files, write_class_images

from svcil_jax import Classifier
from svcil_jax.classifier.memory import feature_bank
from svcil_jax.config.fields import flatten_tree
from svcil_jax.errors import InputError

EMBEDDINGS, CLASS_INDICES, _ = make_blobs([12, 9, 2, 1], features=64, spread=0.7)
LABELS = np.array(list("abcd"))[CLASS_INDICES]
IDS = np.array([f"sample-{index:02}" for index in range(len(LABELS))])
FIXTURE_DIRECTORY = Path(__file__).parent / "stored"


@pytest.fixture
def create_model(tmp_path):
    def create(name="model", **settings):
        model = Classifier.create(tmp_path / name, {"backbone.name": "none"} | settings)
        model.learn(EMBEDDINGS, LABELS, ids=IDS)
        return model

    return create


@pytest.fixture
def photo_directory(tmp_path):
    return write_class_images(tmp_path / "photos", ["cat", "dog"])


@pytest.fixture
def learn(svcil, backbone_directory, tmp_path):
    """A function that runs `svcil learn` on the model of `list_rows`."""
    options = "--backbone.name", backbone_directory
    return lambda *arguments: svcil("learn", tmp_path / "model", *arguments, *options)


@pytest.fixture
def list_rows(svcil, tmp_path):
    def list_rows(*classes):
        lines = svcil("samples", tmp_path / "model", *classes, "--format", "jsonl")[1].splitlines()
        return [*map(json.loads, lines)]

    return list_rows


def apply_random_operation(model, labels, rng):
    """Edit `model`, and return the expected label of each embedding, with "" for none."""
    labels, operation = labels.copy(), rng.choice(["forget", "relabel", "merge"], p=[0.4, 0.4, 0.2])
    rows = rng.choice(np.flatnonzero(labels != ""), rng.integers(1, 4))
    # A new class is last in `classes`, so its label must sort last to match a single `learn`.
    target = str(rng.choice([*model.classes, chr(ord(model.classes[-1]) + 1)]))
    if operation == "forget":
        model.forget_samples(IDS[rows])
        labels[rows] = ""
    elif operation == "relabel":
        model.relabel(target, IDS[rows])
        labels[rows] = target
    else:
        model.merge(*labels[rows[:2]], into=target)
        labels[np.isin(labels, labels[rows[:2]])] = target
    return labels


@pytest.mark.parametrize(
    ("seed", "settings"),
    [(0, {}), (1, {}), (2, {"svm.C": 100}), (3, {"method": "svcil_paper", "memory.size": None})],
)
def test_edited_model_equals_model_learned_from_start(create_model, tmp_path, seed, settings):
    model, labels, rng = create_model(**settings), LABELS, np.random.default_rng(seed)
    for step in range(4):
        labels = apply_random_operation(model, labels, rng)
        path, mask = tmp_path / f"expected-{step}", labels != ""
        expected = Classifier.create(path, {"backbone.name": "none"} | settings)
        expected.learn(EMBEDDINGS[mask], labels[mask], ids=IDS[mask])
        assert model.classes == expected.classes
        np.testing.assert_equal(load_model_arrays(tmp_path / "model"), load_model_arrays(path))


def test_edited_model_of_many_classes_equals_model_learned_from_start(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_bank, "ALL_PAIRS_LIMIT", feature_bank.NEIGHBOR_COUNT)
    embeddings, labels, _ = make_blobs([3] * 40, features=64, spread=0.7)
    ids, settings = np.arange(len(labels)), {"backbone.name": "none"}
    actual, expected = (Classifier.create(tmp_path / name, settings) for name in "xy")
    actual.learn(embeddings, labels, ids=ids)
    actual.merge(5, 30, into=12)
    actual.relabel(40, ids[:2])
    actual.forget_samples(ids[-3:])
    labels = np.where(ids < 2, 40, np.where(np.isin(labels, [5, 30]), 12, labels))
    expected.learn(embeddings[:-3], labels[:-3], ids=ids[:-3])
    np.testing.assert_equal(load_model_arrays(tmp_path / "x"), load_model_arrays(tmp_path / "y"))


def test_forgotten_sample_leaves_no_bytes(create_model, tmp_path):
    model = create_model()
    before = load_model_arrays(tmp_path / "model")
    (tmp_path / "model.svcil-checkpoints").mkdir()
    model.forget_samples(images=EMBEDDINGS[0])
    after = load_model_arrays(tmp_path / "model")
    (row,) = np.flatnonzero(~np.isin(before["kept"]["hashes"], after["kept"]["hashes"]))
    content = b"".join(array.tobytes() for array in flatten_tree(after).values())
    content += b"".join(read_all_files(tmp_path).values())
    assert before["kept"]["features"][row].tobytes() not in content
    assert before["kept"]["hashes"][row].tobytes() not in content
    assert IDS[0].encode() not in content
    assert [path.name for path in tmp_path.glob("**/arrays-*")] == ["arrays-2"]
    assert not (tmp_path / "model.svcil-checkpoints").exists()


def test_model_without_samples_learns_again(create_model):
    model = create_model()
    checksum = model.checksum
    assert model.forget_samples(IDS).emptied == list("abcd")
    assert model.list_samples() == []
    model.learn(EMBEDDINGS, LABELS, ids=IDS)
    assert model.checksum == checksum


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.forget_samples([IDS[0], "missing"]), "the id 'missing'"),
        (lambda model: model.forget_samples(images=-EMBEDDINGS[:1]), "content of image 0"),
        (lambda model: model.forget_samples(), "exactly one"),
        (lambda model: model.relabel(" ", IDS[0]), "it is empty"),
        (lambda model: model.relabel("A", IDS[0]), "differ only in case"),
        (lambda model: model.merge("a", "x", into="b"), "no class 'x'"),
        (lambda model: model.learn(-EMBEDDINGS[0], "a", ids=IDS[0]), "share the id"),
        (lambda model: model.learn(-EMBEDDINGS, LABELS, ids=IDS[1:]), "24 images and 23 ids"),
        (lambda model: model.learn(-EMBEDDINGS[0], "a", ids=[1.5]), "got float"),
        (lambda model: model.learn(-EMBEDDINGS[0], "a", ids="a\0b"), "NUL"),
        (lambda model: model.learn(-EMBEDDINGS[0], "a", id_from="path"), "requires files"),
        (lambda model: model.learn(-EMBEDDINGS[0], "a", ids=1, deduplicate=False), "store ids"),
    ],
)
def test_invalid_edit_changes_nothing(create_model, tmp_path, edit, message):
    model = create_model()
    before = read_all_files(tmp_path)
    with pytest.raises(InputError, match=message):
        edit(model)
    assert read_all_files(tmp_path) == before


def test_relabel_to_current_class_stores_nothing(create_model):
    model = create_model()
    assert not model.relabel(str(LABELS[0]), IDS[0])
    assert len(model.history) == 1


@pytest.mark.parametrize("name", ["trained", "replay", "simplecil"])
def test_method_without_sample_features_refuses(create_model, tmp_path, name):
    if name == "simplecil":
        model = create_model(method=name)
    else:
        shutil.copytree(FIXTURE_DIRECTORY / "format-5" / name, tmp_path / "model")
        model = Classifier.open(tmp_path / "model")
    checksum, (first, second, *_) = model.checksum, model.classes
    for edit in (
        lambda: model.forget_samples(IDS[0]),
        lambda: model.relabel(first, IDS[0]),
        lambda: model.merge(first, into=second),
    ):
        with pytest.raises(InputError, match="cannot delete, relabel or merge"):
            edit()
    assert model.checksum == checksum


def test_merged_rows_lose_no_other_sample(create_model, tmp_path):
    model, deleted_count = create_model(**{"memory.size": 28}), 0
    for sample_id in IDS[LABELS == "a"]:
        try:
            deleted_count += model.forget_samples(sample_id).sample_count
        except InputError as error:
            assert "cannot be separated" in str(error)
    sample_counts = load_model_arrays(tmp_path / "model")["kept"]["weights"]
    assert 0 < deleted_count < 12
    assert sample_counts.sum() == len(model.list_samples()) == 24 - deleted_count


def test_merged_rows_move_with_their_whole_class(create_model, tmp_path):
    model = create_model(**{"memory.size": 4})
    model.merge("a", into="c")
    model.relabel("d", IDS[LABELS == "b"])
    kept = load_model_arrays(tmp_path / "model")["kept"]
    assert np.bincount(np.repeat([0, 1], kept["counts"]), kept["weights"]).tolist() == [14, 10]


def test_last_exemplar_of_class_is_not_deleted(create_model):
    model, messages = create_model(**{"memory.size": 4, "memory.rule": "herding"}), []
    for sample_id in IDS[LABELS == "b"]:
        try:
            model.relabel("a", sample_id)
        except InputError as error:
            messages.append(str(error))
    assert len(messages) == 1
    assert model.classes == list("abcd")


def test_samples_learned_without_deduplication_can_be_edited(tmp_path):
    actual, expected = (Classifier.create(tmp_path / n, {"backbone.name": "none"}) for n in "xy")
    actual.learn(EMBEDDINGS, CLASS_INDICES, deduplicate=False)
    actual.forget_samples([row["id"] for row in actual.list_samples(2, 3)])
    expected.learn(EMBEDDINGS[LABELS < "c"], CLASS_INDICES[LABELS < "c"], deduplicate=False)
    assert actual.checksum == expected.checksum


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_model_of_earlier_format_supports_edits(tmp_path, version):
    shutil.copytree(FIXTURE_DIRECTORY / f"format-{version}/frozen", tmp_path / "model")
    model = Classifier.open(tmp_path / "model")
    (first, second, *others), samples = model.classes, model.list_samples()
    model.merge(first, into=second)
    model.relabel("new", [row["id"] for row in model.list_samples(second)])
    model.forget_samples([row["id"] for row in model.list_samples("new")])
    assert model.list_samples() == [row for row in samples if row["label"] in others]
    assert model.predict(make_images("cat", 1))[0] in others


def test_learn_updates_ids_of_repeated_samples(create_model, tmp_path):
    model = create_model()
    kept = load_model_arrays(tmp_path / "model")["kept"]
    assert not model.learn(EMBEDDINGS, LABELS)
    assert model.learn(EMBEDDINGS, LABELS, ids=range(24)).updated_ids == 24
    assert model.list_samples("d") == [{"id": str(LABELS.tolist().index("d")), "label": "d"}]
    np.testing.assert_equal(load_model_arrays(tmp_path / "model")["kept"], kept)


def test_ids_count_toward_memory_cap(create_model):
    model = create_model(**{"memory.bytes": 2200})
    assert model.memory_bytes <= 2200
    with pytest.raises(InputError, match=r"memory\.bytes is 2200"):
        model.learn(EMBEDDINGS, LABELS, ids=[50 * "x" + sample_id for sample_id in IDS])


def test_commands_edit_samples(svcil, learn, list_rows, photo_directory, tmp_path):
    learn(photo_directory)
    path, ids = tmp_path / "model", [row["id"] for row in list_rows("dog")]
    assert all(len(bytes.fromhex(sample_id)) == 8 for sample_id in ids)
    assert (
        "Forgot 1 sample."
        in svcil("forget", path, "--sample-file", photo_directory / "cat/0.png")[1]
    )
    shutil.rmtree(photo_directory)
    assert "Forgot 2 samples." in svcil("forget", path, "--sample", ids[0], "--sample", ids[1])[1]
    assert "Added the class fox." in svcil("relabel", path, "fox", "--sample", *ids[2:4])[1]
    assert "Removed the class dog" in svcil("merge", path, "dog", "--into", "cat")[1]
    assert [row["label"] for row in list_rows()] == ["cat"] * 7 + ["fox"] * 2
    assert "Forgot fox." in svcil("forget", path, "--yes", "fox")[1]


@pytest.mark.parametrize("arguments", [[], ["cat", "--sample", "x"]])
def test_forget_requires_one_kind_of_target(svcil, tmp_path, arguments):
    assert "exactly one" in svcil("forget", tmp_path, *arguments)[2]


def test_ids_come_from_manifest_or_path(svcil, learn, list_rows, photo_directory, tmp_path):
    manifest = tmp_path / "list.csv"
    manifest.write_text("Path;Label;ID\nphotos/cat/0.png;cat;=1+1\nphotos\\dog\\0.png;dog;007\n")
    learn(manifest)
    assert list_rows() == [{"id": "=1+1", "label": "cat"}, {"id": "007", "label": "dog"}]
    table = csv.reader(io.StringIO(svcil("samples", tmp_path / "model", "--format", "csv")[1]))
    assert list(table) == [["id", "label"], ["'=1+1", "cat"], ["007", "dog"]]
    assert json.loads(svcil("evaluate", tmp_path / "model", manifest, "--json")[1])["images"] == 2
    assert "photos/dog/0.png" in svcil("predict", tmp_path / "model", manifest)[1]
    learn(manifest, "--id-from", "path")
    assert list_rows("dog")[0]["id"] == str(photo_directory / "dog/0.png")
    learn(manifest, "--id-from", "content")
    assert "ids" not in load_model_arrays(tmp_path / "model")["learned"]


def test_dry_run_predicts_changes_and_writes_nothing(learn, photo_directory, tmp_path):
    assert "Would add the class cat, with 6 images." in learn(photo_directory, "--dry-run")[1]
    assert list(tmp_path.iterdir()) == [photo_directory]
    learn(photo_directory)
    (photo_directory / "dog").rename(photo_directory / "hound")
    write_class_images(photo_directory, ["cat"], count=7)
    before, model = read_all_files(tmp_path), Classifier.open(tmp_path / "model")
    assert "Would remove the class dog" in learn(photo_directory, "--dry-run")[1]
    expected = model.learn(photo_directory, dry_run=True)
    assert read_all_files(tmp_path) == before
    assert model.learn(photo_directory, yes=True) == expected


def test_history_records_operation_and_date(svcil, tmp_path):
    start = datetime.now(UTC).replace(microsecond=0)
    model = Classifier.open(shutil.copytree(FIXTURE_DIRECTORY / "format-5/frozen", tmp_path / "m"))
    earlier_count, sample_id = len(model.history), model.list_samples()[0]["id"]
    model.relabel("new", sample_id)
    model.rename("new", "newer")
    model.merge("newer", into=model.classes[0])
    model.forget_samples(sample_id)
    model.forget(model.classes[0])
    history = json.loads(svcil("info", tmp_path / "m", "--json")[1])["history"]
    operations = ["relabel", "rename", "merge", "forget_samples", "forget"]
    assert [entry["operation"] for entry in history] == [None] * earlier_count + operations
    assert history[0]["date"] is None
    assert start <= datetime.fromisoformat(history[-1]["date"]) <= datetime.now(UTC)
    assert history[-1]["date"] in svcil("info", tmp_path / "m")[1]
