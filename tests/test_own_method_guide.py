"""Tests of the projection-head example in docs/own-method.md, and of svcil_jax.methods."""

import ast
import sys
from inspect import ismodule
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

import jax
import numpy as np
from helpers import TINY_CLASSIFIER_SETTINGS, load_model_arrays, select_classes

from svcil_jax import Classifier, methods

ROOT = Path(__file__).parents[1]


def test_projection_head_is_trained_stored_and_exported(digits, tmp_path, monkeypatch):
    page, module = (ROOT / "docs/own-method.md").read_text("utf-8"), ModuleType("projected")
    monkeypatch.setitem(sys.modules, "projected", module)
    exec(page.split("```python")[2].split("```")[0], vars(module))
    settings = {"method": "projected:Contrastive", "own.sizes": [12, 6], "memory.size": 60}
    settings |= {"augment.shift": 0, "train.epochs": 12, "train.learning_rate": 0.01}
    model = Classifier.create(tmp_path / "model", TINY_CLASSIFIER_SETTINGS | settings)
    for classes in [0, 1], [2]:
        model.learn(*select_classes(digits.train, classes))

    weights = load_model_arrays(tmp_path / "model")["weights"]
    assert weights["params"]["head"].shape == (3, 6)
    assert weights["params"]["log_scale"] != 2
    assert weights["batch_stats"]["BatchNorm_0"]["mean"].all()
    reopened, (images, labels) = (
        Classifier.open(tmp_path / "model"),
        select_classes(digits.test, range(3)),
    )
    assert (reopened.predict(images) == labels).mean() > 0.85
    reopened.export(tmp_path / "model.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    actual = exported.call(images[:4])["probabilities"]
    np.testing.assert_allclose(actual, reopened.predict_proba(images[:4]), atol=1e-4)


def test_imports_of_builtin_methods_are_exported():
    exported = [getattr(methods, name) for name in methods.__all__]
    exported += [value for module in filter(ismodule, exported) for value in vars(module).values()]
    imports = {
        f"{node.module}:{alias.name}"
        for path in (ROOT / "svcil_jax/classifier/methods").glob("*.py")
        if path.stem not in ("base", "registry", "settled", "trained")  # These are the framework.
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("svcil_jax")
        if "method_config" not in node.module
        for alias in node.names
    }
    assert len(imports) > 30
    assert {name for name in imports if id(resolve_name(name)) not in map(id, exported)} == set()
