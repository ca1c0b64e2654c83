"""Callbacks for the messages, progress and metrics of long operations."""

from collections.abc import Mapping


class Monitor:
    """Receives events from a running operation. The base class ignores them all."""

    def notice(self, text: str) -> None:
        """Receive `text`, a one-line message for the user."""

    def progress(self, label: str, done: int, total: int) -> None:
        """Receive the progress of a stage.

        Args:
            label: The name of the stage, such as "task 2" or "images".
            done: The number of completed steps or items. The stage ends when it reaches `total`.
            total: The number of steps or items in the stage.
        """

    def scalars(self, label: str, step: int, values: Mapping[str, float]) -> None:
        """Receive the metrics of a stage.

        Args:
            label: The name of the stage.
            step: The step at which the metrics were measured.
            values: The metrics by name, such as "loss".
        """


NULL_MONITOR = Monitor()
