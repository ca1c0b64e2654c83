"""Multi-process (SPMD) execution on JAX's distributed runtime.

Every process makes the same calls in the same order. Only process 0, the primary, accesses model
and run directories, so the hosts need no shared file system. Before `join` there is one process.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from svcil_jax.errors import InputError

_HEARTBEAT_TIMEOUT_SECONDS = 60
_INITIAL_WORD_COUNT = 1024  # Most messages fit in this many 32-bit words.

_process_index, _process_count = 0, 1


def join(where: str, processes: int | None = None, process: int | None = None) -> None:
    """Connect this process to a cluster. Call it before anything uses JAX.

    Args:
        where: "slurm", "auto" for JAX's cluster detection, or the HOST:PORT of process 0.
        processes: The number of processes. Required with HOST:PORT.
        process: The index of this process. Required with HOST:PORT.

    Raises:
        InputError: If the arguments are invalid, or no cluster is detected.
    """
    import jax

    global _process_index, _process_count
    options: dict[str, Any] = {"num_processes": processes, "process_id": process}
    if where == "slurm":
        options["cluster_detection_method"] = where
    elif where != "auto":  # Only "auto" may query a cloud metadata server.
        if ":" not in where or process is None or not 0 <= process < (processes or 0):
            raise InputError(
                "--cluster must be slurm, auto, or HOST:PORT with --processes N and a --process "
                f"from 0 to N - 1, got {where!r} with {processes=}, {process=}."
            )
        options |= {"coordinator_address": where, "cluster_detection_method": "deactivate"}
        if where.startswith(("127.", "localhost:")):  # JAX would listen on every interface.
            options["coordinator_bind_address"] = where
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS, **options)
    except ValueError as error:
        raise InputError(f"--cluster {where} detected no cluster: {error}") from None
    _process_index, _process_count = jax.process_index(), jax.process_count()


def get_process_index() -> int:
    """Return the index of this process, without importing JAX."""
    return _process_index


def get_process_count() -> int:
    """Return the number of processes, which is 1 inside `run_on_primary_process`."""
    return _process_count


def run_on_primary_process[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that only process 0 runs it, as a single-process program.

    Args:
        function: A function with a picklable result.

    Returns:
        A function that every process must call. Each receives the result of `function`, or raises
        its InputError or OSError.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        global _process_count
        if _process_count == 1:
            return function(*args, **kwargs)
        outcome: tuple[T] | Exception | None = None
        if _process_index == 0:
            saved_count, _process_count = _process_count, 1
            try:
                outcome = (function(*args, **kwargs),)
            except (InputError, OSError) as error:
                outcome = error
            finally:
                _process_count = saved_count
        (received,) = _exchange_values(outcome, from_all=False)
        if isinstance(received, Exception):
            raise received
        return received[0]

    return wrapper


def all_gather[T](value: T) -> list[T]:
    """Return the picklable `value` of every process, ordered by process index."""
    return [value] if _process_count == 1 else _exchange_values(value, from_all=True)


def _exchange_values(value: object, *, from_all: bool) -> list[Any]:
    """Return the `value` of every process if `from_all`, and otherwise that of process 0."""
    import numpy as np
    from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather

    # Pickle is used only between the processes of one job, never for stored data.
    message = pickle.dumps(value)
    words = np.frombuffer(bytes(4) + message + bytes(-len(message) % 4), np.uint32).copy()
    words[0] = len(words)

    def send_words(word_count: int) -> np.ndarray:
        padded = np.pad(words[:word_count], (0, max(word_count - len(words), 0)))
        return process_allgather(padded) if from_all else broadcast_one_to_all(padded)[None]

    received = send_words(_INITIAL_WORD_COUNT)
    if (max_length := int(received[:, 0].max())) > _INITIAL_WORD_COUNT:
        # Round up to a power of two, because each size compiles a program.
        received = send_words(1 << (max_length - 1).bit_length())
    return [pickle.loads(row[1 : row[0]].tobytes()) for row in np.asarray(received)]
