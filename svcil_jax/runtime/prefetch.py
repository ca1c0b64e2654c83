"""An ordered map that runs ahead of its consumer, on threads."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def prefetch_ordered[T, R](
    function: Callable[[T], R], items: Iterable[T], *, worker_count: int, buffer_size: int
) -> Generator[R]:
    """Apply `function` to `items` on a thread pool, and yield the results in order.

    Closing the generator cancels the pending calls and waits for the running ones.

    Args:
        function: Called once for each item, from any thread.
        items: Consumed lazily, in the consumer's thread.
        worker_count: The number of threads.
        buffer_size: The maximum number of calls submitted ahead of the current result.

    Yields:
        `function(item)` for each item. An exception is raised at its item's position.
    """
    executor = ThreadPoolExecutor(worker_count)
    try:
        yield from executor.map(function, items, buffersize=buffer_size)
    finally:
        executor.shutdown(cancel_futures=True)
