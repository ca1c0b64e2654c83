"""The ordered prefetcher."""

import itertools
import threading
from contextlib import closing

import pytest

from svcil_jax.runtime.prefetch import prefetch_ordered


def test_prefetch_preserves_order_when_calls_finish_out_of_order():
    second_finished = threading.Event()

    def wait_for_second(index):
        if index == 0:
            assert second_finished.wait(timeout=30)
        second_finished.set()
        return index

    results = prefetch_ordered(wait_for_second, range(9), worker_count=2, buffer_size=2)
    assert list(results) == list(range(9))


def test_prefetch_consumes_only_buffer_size_items_ahead():
    items = itertools.count()
    with closing(prefetch_ordered(str, items, worker_count=2, buffer_size=3)) as results:
        next(results)
        assert next(items) == 1 + 3


def test_prefetch_raises_at_position_of_failed_item():
    results = prefetch_ordered(int, ["1", "invalid", "3"], worker_count=3, buffer_size=3)
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid"):
        next(results)


def test_prefetch_close_joins_workers():
    results = prefetch_ordered(
        lambda _: threading.current_thread(), itertools.count(), worker_count=2, buffer_size=4
    )
    worker = next(results)
    results.close()
    assert not worker.is_alive()
