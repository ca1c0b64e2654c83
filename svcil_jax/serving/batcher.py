"""Grouping of concurrent requests into batches that one thread processes in order."""

from collections import deque
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor


class Batcher[Request: Sized, Result]:
    """Batches the requests that arrive while the previous batch runs. It never waits for more.

    Args:
        process_batch: Maps requests to one result each. Calls never overlap.
        max_batch_size: The maximum total length of a batch's requests. A longer request is a
            batch of its own.
    """

    def __init__(
        self, process_batch: Callable[[list[Request]], Sequence[Result]], max_batch_size: int
    ) -> None:
        self._process_batch, self._max_batch_size = process_batch, max_batch_size
        self._pending: deque[tuple[Request, Future[Result]]] = deque()
        self._executor = ThreadPoolExecutor(1, "batcher")

    def submit(self, request: Request) -> Future[Result]:
        """Queue `request`, and return the future of its result."""
        future: Future[Result] = Future()
        self._pending.append((request, future))
        self._executor.submit(self._process_pending)  # An earlier call may take the request.
        return future

    def _process_pending(self) -> None:
        batch: list[tuple[Request, Future[Result]]] = []
        capacity = self._max_batch_size
        while self._pending and (not batch or len(self._pending[0][0]) <= capacity):
            request, future = self._pending.popleft()
            if future.set_running_or_notify_cancel():
                batch.append((request, future))
                capacity -= len(request)
        if batch:
            self._resolve_futures(batch)

    def _resolve_futures(self, batch: list[tuple[Request, Future[Result]]]) -> None:
        try:
            results = self._process_batch([request for request, _ in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
            else:  # One request must not fail the others.
                for entry in batch:
                    self._resolve_futures([entry])
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
