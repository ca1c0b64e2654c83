"""The costs in results.json: parameter bytes, and time without compilation."""

import json
import time

import jax
import numpy as np
import pytest

from svcil_jax.runtime import compile_time


def test_interval_union_matches_covered_grid_cells():
    rng = np.random.default_rng(0)
    ends = np.sort(rng.integers(10, 300, 40))
    union, covered_mask = compile_time.IntervalUnion(), np.zeros(300, bool)
    for start, end in zip(ends - rng.integers(0, 10, 40), ends, strict=True):
        union.add_interval(start, end)
        covered_mask[start:end] = True
        assert union.total_seconds == covered_mask.sum()


def test_compile_seconds_count_first_call_only():
    function = jax.jit(lambda x: jax.jit(jax.numpy.sin)(x) + 1)
    start_seconds, start_time = compile_time.get_compile_seconds(), time.time()
    function(1.0)
    seconds = compile_time.get_compile_seconds()
    assert 0 < seconds - start_seconds <= time.time() - start_time
    function(2.0)
    assert compile_time.get_compile_seconds() == seconds


def test_frozen_run_reports_costs_and_top5(svcil, backbone_directory, tmp_path):
    options = "--backbone.name", backbone_directory, "--protocol.base", 4, "--protocol.increment", 6
    config = tmp_path / "config.yaml"
    config.write_text("method: simplecil\ndata: {per_class: 6}\n")
    assert svcil("--config", config, *options, "--output", tmp_path / "run")[0] == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    first, last = results["tasks"]
    assert results["parameter_bytes"] == (backbone_directory / "model.safetensors").stat().st_size
    assert 0 < results["training_seconds"] <= results["seconds"]
    assert first["top5_accuracy"] == pytest.approx(100)  # It has four classes.
    assert last["accuracy"] <= results["last_top5_accuracy"] < 100
