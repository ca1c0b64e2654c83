"""Deferral of SIGTERM until a checkpoint is saved."""

import signal
import threading
from typing import Self


class DeferredTermination:
    """A context manager that defers SIGTERM until its exit, or until `deliver_signal`.

    Attributes:
        is_pending: Whether a signal has been received and not yet delivered.
    """

    def __init__(self) -> None:
        self.is_pending = False
        # Only the main thread may set a handler, and only a Python handler can be restored.
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._previous_handler = signal.getsignal(signal.SIGTERM) if is_main_thread else None

    def __enter__(self) -> Self:
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_pending", True))
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)
        if self.is_pending:
            self.is_pending = False
            signal.raise_signal(signal.SIGTERM)

    def deliver_signal(self) -> None:
        """Raise SIGTERM now. If the previous handler returns, resume deferring."""
        self.is_pending = True
        self.__exit__()
        self.__enter__()
