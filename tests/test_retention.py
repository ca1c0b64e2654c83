"""Tests of exemplar selection and of the quota that a memory cap allows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svcil_jax.classifier.config import ClassifierConfig, MemoryConfig
from svcil_jax.classifier.memory import selection
from svcil_jax.classifier.memory.exemplars import HerdingMemory
from svcil_jax.errors import InputError

# Unit vectors. Rows 0 and 1 are near duplicates, and rows 5 and 6 are not support vectors.
ANGLES = np.radians([0, 5, 60, 180, 120, 240, 300])
POINTS = np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1)
RANKING = selection.Ranking(
    np.array([0.1, 0.2, 0.3, 0.3, 0.3, np.inf, np.inf]), np.array([1, 1, 2, 1, 2, 0, 0])
)


def select_rows(quota, seed=0, **settings):
    config, rng = MemoryConfig(**settings), np.random.default_rng(seed)
    return list(selection.select_exemplars(config, POINTS, np.zeros(7), RANKING, quota, rng))


def test_boundary_rule_orders_by_distance_then_coefficient_then_index():
    assert select_rows(5, cosine=False, farthest=False) == [0, 1, 2, 4, 3]


def test_cosine_filter_drops_near_duplicate():
    assert select_rows(3, farthest=False) == [0, 2, 4]
    assert select_rows(3, farthest=False, similarity=0.999) == [0, 1, 2]


def test_farthest_point_sampling_is_limited_to_pool():
    assert select_rows(2) == [0, 3]
    assert select_rows(2, pool=1) == [0, 2]


def test_boundary_rule_fills_quota_with_dropped_support_vectors_first():
    selected = select_rows(6)
    assert set(selected[:4]) == {0, 2, 3, 4}
    assert selected[4] == 1
    assert selected[5] in (5, 6)


def test_boundary_rule_without_ranking_selects_any_support_vector():
    disabled_steps = {"nearest": False, "cosine": False, "farthest": False}
    assert {select_rows(1, seed, **disabled_steps)[0] for seed in range(50)} == {0, 1, 2, 3, 4}


def test_herding_matches_greedy_definition():
    x = np.random.default_rng(0).normal(size=(30, 4))
    selected = []
    for _ in range(10):
        remaining = [i for i in range(30) if i not in selected]
        selected.append(
            min(remaining, key=lambda i: np.linalg.norm(x[[*selected, i]].mean(0) - x.mean(0)))
        )
    assert list(selection.select_by_herding(x, 10, np.ones(30, bool))) == selected


def test_support_herding_selects_support_vectors_first():
    assert set(select_rows(6, rule="support_herding")[:5]) == {0, 1, 2, 3, 4}


@given(
    rule=st.sampled_from(["boundary", "random", "herding", "support_herding"]),
    steps=st.fixed_dictionaries(dict.fromkeys(["nearest", "cosine", "farthest"], st.booleans())),
    sizes=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    quota=st.integers(1, 8),
    support_fraction=st.sampled_from([0, 0.3, 1]),
)
def test_select_exemplars_fills_each_quota_without_duplicates(
    rule, steps, sizes, quota, support_fraction
):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.integers(2, size=(len(labels), 2))  # with duplicates and zero vectors
    distance = np.where(rng.random(len(x)) < support_fraction, 1.0, np.inf)
    config = MemoryConfig(rule=rule, **steps)
    ranking = selection.Ranking(distance, np.ones(len(x))) if selection.needs_svm(config) else None
    rows = selection.select_exemplars(config, x, labels, ranking, quota, rng)
    assert len(set(rows)) == len(rows)
    assert list(np.bincount(labels[rows])) == [min(size, quota) for size in sizes]


@pytest.mark.parametrize("name", ["size", "bytes"])
def test_compute_quota_error_names_minimum_cap(name):
    def compute_quota(cap):
        memory = HerdingMemory(ClassifierConfig(memory=MemoryConfig(**{name: cap})))
        return memory.compute_quota(class_count=10, shape=(8, 8, 1), overhead_bytes=32)

    with pytest.raises(InputError, match="smallest cap") as error:
        compute_quota(3)
    min_cap = int(str(error.value).split()[-1].rstrip("."))
    assert compute_quota(min_cap) == 1
    with pytest.raises(InputError):
        compute_quota(min_cap - 1)
