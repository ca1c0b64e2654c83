"""Duplicate keys, URLs, letter case and size limits in configs and arguments."""

from pathlib import Path

import pytest

from svcil_jax import Classifier
from svcil_jax.cli.arguments import parse_arguments
from svcil_jax.config.fields import flatten_tree
from svcil_jax.errors import InputError, find_closest_match, resolve_local_path
from svcil_jax.experiment import config_files
from svcil_jax.experiment.planning import plan_runs

URL = "gs://bucket/run"
ALIAS_BOMB = ", ".join(f"&a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(9))
MERGE_BOMB = ", ".join(f"&a{i + 1} {{<<: [*a{i}, *a{i}, *a{i}]}}" for i in range(14))
ALIAS_CHAIN = ", ".join(f"&a{i + 1} [*a{i}]" for i in range(2000))


@pytest.fixture
def plan_yaml(tmp_path):
    def plan_config(text):
        (tmp_path / "config.yaml").write_text(text)
        return plan_runs([config_files.read_config(str(tmp_path / "config.yaml"))], {})

    return plan_config


@pytest.mark.parametrize(
    "text",
    [
        "train.epochs: 3\ntrain: {epochs: 5}",
        "sweep: {train.epochs: [3], train: {epochs: [5]}}",
        "sweep: [{train.epochs: [3], train: {epochs: [5]}}]",
        "sweep.train.epochs: [3]\nsweep: {train.epochs: [5]}",
        "sweep.train.epochs: [3]\nsweep: [{train.epochs: [5]}]",
        "train.epochs: 3\nsweep: {train.epochs: [5]}",
        "train.epochs: 3\nsweep: [{train.epochs: [5]}]",
    ],
)
def test_plan_refuses_duplicate_key(plan_yaml, text):
    with pytest.raises(InputError, match=r"Duplicate key (sweep\.)?train\.epochs"):
        plan_yaml(text)


def test_plan_uses_fixed_value_for_blocks_without_key(plan_yaml):
    runs = plan_yaml("seed: 7\nsweep: [{seed: [1]}, {train.epochs: [5]}]")
    assert [config.seed for config in runs.values()] == [1, 7]


def test_plan_accepts_aliases_and_merge_keys(plan_yaml):
    runs = plan_yaml("sweep: [&base {seed: [1], train.epochs: [2]}, {<<: *base, seed: [3]}]")
    assert list(runs) == ["seed=1,train.epochs=2", "seed=3,train.epochs=2"]


def test_create_refuses_duplicate_key(tmp_path):
    with pytest.raises(InputError, match=r"Duplicate key svm\.C"):
        Classifier.create(tmp_path / "model", {"svm.C": 3, "svm": {"C": 5}})


@pytest.mark.parametrize(
    "command",
    [
        "--config digits --seed 1 --seed=2",
        "--config digits --own.rate 1 --own.rate 2",
        "--config digits --output a --output b",
        "learn model images --config a --config b",
        "forget model cat --images a --images b",
        "sample model --count 1 --out a.png --count 2",
    ],
)
def test_parse_refuses_option_with_two_values(command):
    with pytest.raises(InputError, match="Duplicate option"):
        parse_arguments(command.split())


def test_parse_accepts_option_repeated_with_same_value():
    assert parse_arguments(["--config", "digits", "--seed", "1", "--seed", "1"]).overrides == {
        "seed": "1"
    }


@pytest.mark.parametrize("path", [URL, Path(URL), "s3://b", "file:///a", "simplecache::s3://b"])
def test_resolve_local_path_refuses_url(path):
    with pytest.raises(InputError, match="local file system"):
        resolve_local_path(path)


@pytest.mark.parametrize("path", ["C:/runs", "runs/a:/b", "12:30/run", "a:b", "~no-such-user.png"])
def test_resolve_local_path_keeps_local_path(path):
    assert resolve_local_path(path) == Path(path)


def test_resolve_local_path_expands_home():
    assert resolve_local_path("~/run") == Path.home() / "run"


@pytest.mark.parametrize(
    "command",
    [
        "--config digits --output {}",
        "learn {} images",
        "learn model {}",
        "forget model cat --images {}",
        "predict model a.png {}",
        "export model {}",
        "sample model --out {}.png",
        "report {}",
        "report run --out {}.html",
    ],
)
def test_parse_refuses_url(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(command.format(URL).split())
    assert f"got the URL {URL}" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["data.root", "data.name"])
def test_plan_refuses_url(plan_yaml, key):
    with pytest.raises(InputError, match=f"{key} must be on the local file system"):
        plan_yaml(f"{key}: {URL}")


def test_read_config_refuses_url():
    with pytest.raises(InputError, match="--config must be on the local file system"):
        config_files.read_config(URL)


def test_plan_suggests_lowercase_method(plan_yaml):
    with pytest.raises(InputError, match=r"no method 'SVCIL'. Did you mean svcil\?"):
        plan_yaml("method: SVCIL")


@pytest.mark.parametrize(("word", "expected"), [("dog", "DOG"), ("cats", "cat"), ("CATS", "CAT")])
def test_find_closest_match_uses_case_only_for_ties(word, expected):
    assert find_closest_match(word, ["DOG", "dig", "CAT", "cat"]) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param("[" * 5000 + "]" * 5000, "limit of 32 levels", id="nested"),
        pytest.param(f"[&a0 x, {ALIAS_CHAIN}]", "limit of 32 levels", id="alias-chain"),
        pytest.param("[&a [*a]]", "inside its own anchor", id="recursive-list"),
        pytest.param("[&a {b: *a}]", "inside its own anchor", id="recursive-mapping"),
        pytest.param(f"[&a0 x, {ALIAS_BOMB}]", "200,000 characters", id="alias-bomb"),
        pytest.param(f"[&a0 {{x: y}}, {MERGE_BOMB}]", "200,000 characters", id="merge-bomb"),
    ],
)
def test_parse_yaml_refuses_document_beyond_limit(plan_yaml, value, message):
    with pytest.raises(InputError, match=message):
        plan_yaml(f"seed: {value}")
    with pytest.raises(InputError, match=message):
        config_files.parse_value("seed", value)


def test_flatten_tree_refuses_recursive_mapping():
    settings = {}
    settings["train"] = settings
    with pytest.raises(InputError, match="limit of 32 levels"):
        flatten_tree(settings)


def test_plan_refuses_million_runs(plan_yaml):
    values = list(range(1, 1001))
    with pytest.raises(InputError, match="1,000,000 combinations, but the limit is 10,000"):
        plan_yaml(f"sweep: {{seed: {values}, train.epochs: {values}}}")
