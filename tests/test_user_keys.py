"""Tests of the types of a user's keys, own.NAME."""

import json
from typing import ClassVar

import pytest

from svcil_jax import Classifier
from svcil_jax.config.user_keys import parse_user_values
from svcil_jax.errors import InputError
from svcil_jax.experiment.config_files import parse_value, read_config
from svcil_jax.experiment.planning import plan_runs
from svcil_jax.methods import Replay

DEFAULTS = {"name": "a", "flag": False, "count": 1, "rate": 0.5, "sizes": [1], "limit": None}
VALUES = {"name": "007", "flag": True, "count": 3, "rate": 2.0, "sizes": [4, 8], "limit": None}
SETTINGS = {"method": f"{__name__}:Typed", "backbone.name": "resnet10"}


class Typed(Replay):
    defaults: ClassVar = {f"own.{name}": value for name, value in DEFAULTS.items()}


def assert_same_json(actual, expected):
    """Compare the JSON texts, in which 1, 1.0 and true differ."""
    assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    ("default", "text", "expected"),
    [
        (1, "3", 3),
        (1, "0.3", 0.3),
        (1, "1e3", 1000),
        (1, str(2**60 + 1), 2**60 + 1),
        (0.5, "3", 3.0),
        (0.5, "null", None),
        (True, "false", False),
        ("a", "true", "true"),
        (["a"], "[1, b]", ["1", "b"]),
        ([], "[1, 2.0, b, true, null, [3]]", [1, 2.0, "b", True, None, [3]]),
        (None, "1e-3", 0.001),
        (None, "nan", "nan"),
        (None, "[{a: 1}]", [{"a": 1}]),
    ],
)
def test_option_text_gets_type_of_default(default, text, expected):
    actual = parse_user_values({"own.x": parse_value("own.x", text)}, {"own.x": default})
    assert_same_json(actual["own.x"], expected)


@pytest.mark.parametrize(
    ("default", "value", "message"),
    [
        (1, "inf", "finite number"),
        (True, "maybe", "valid boolean"),
        ("a", 3, "valid string"),
        ([1], "3", "valid list"),
        ([1], ["a"], "valid number"),
        (None, object(), "valid number"),
        (None, json.loads("[" * 40 + "]" * 40), "nested deeper"),
    ],
)
def test_value_of_other_type_is_rejected(default, value, message):
    with pytest.raises(InputError, match=rf"own\.x is.* {message}"):
        parse_user_values({"own.x": value}, {"own.x": default})


def test_config_file_and_sweep_keep_types(tmp_path):
    path = tmp_path / "typed.yaml"
    path.write_text("own: {name: 007, flag: true, count: 3, rate: 2}")
    sweep = {"sweep.own.sizes": parse_value("sweep.own.sizes", "[[4, 8], [], null]")}
    runs = plan_runs([SETTINGS | read_config(str(path))], sweep)
    expected = [VALUES | {"sizes": sizes} for sizes in ([4, 8], [], None)]
    assert_same_json([config.own for config in runs.values()], expected)


def test_stored_model_keeps_types(tmp_path):
    Classifier.create(tmp_path / "model", SETTINGS | {"own": VALUES})
    assert_same_json(Classifier.open(tmp_path / "model").config.own, VALUES)
