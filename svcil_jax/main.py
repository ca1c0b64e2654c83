"""The entry point of the `svcil` command: dispatch, signal handling and exit statuses."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO

from svcil_jax.cli.arguments import parse_arguments
from svcil_jax.cli.environment import configure_environment
from svcil_jax.errors import DivergedError, InputError
from svcil_jax.runtime import cluster

_RESUME_HINT = "To resume, repeat the command without --fresh."
_SHUTDOWN_TIMEOUT_SECONDS = 5


class _TerminatedError(BaseException):
    """The process received SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `svcil` command.

    Args:
        argv: The arguments after the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for divergence or a failed cluster, 2 for invalid input,
        and 128 plus the signal number for SIGINT, SIGPIPE or SIGTERM.

    Raises:
        SystemExit: If argparse prints the help or a usage error.
    """
    configure_environment()
    # Garbage collection over JAX's modules, during import and at exit, would cost 0.5 s.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    previous_handler = signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        status, message = _run_command(sys.argv[1:] if argv is None else argv)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if message:
        is_distributed = cluster.get_process_count() > 1
        prefix = f"svcil (process {cluster.get_process_index()})" if is_distributed else "svcil"
        print(f"{prefix}: {message}", file=sys.stderr, flush=True)
        if is_distributed:
            _schedule_forced_exit(status)
    return status


def _run_command(argv: Sequence[str]) -> tuple[int, str]:
    """Return the exit status and the error message, which is empty on success."""
    try:
        arguments = parse_arguments(argv)
        if arguments.cluster:
            cluster.join(arguments.cluster, arguments.processes, arguments.process)
        if arguments.method:
            from svcil_jax.classifier.methods.registry import import_user_method

            import_user_method(arguments.method)
        with redirect_stdout(StringIO() if cluster.get_process_index() else sys.stdout):
            # Imported on demand, because most command modules import JAX.
            import_module(f"svcil_jax.cli.{arguments.command.replace('-', '_')}").run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141, ""
    except (InputError, OSError, DivergedError) as error:
        return 1 if isinstance(error, DivergedError) else 2, str(error)
    except MemoryError as error:
        return 2, f"Out of memory. {error}".strip()
    except KeyboardInterrupt:
        return 130, f"Stopped. {_RESUME_HINT}"
    except _TerminatedError:
        return 143, f"Stopped by SIGTERM. {_RESUME_HINT}"
    except Exception as error:
        if cluster.get_process_count() == 1:
            raise
        cause = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
        message = f"This process failed, or lost its connection to another ({cause})."
        return 1, f"{message} {_RESUME_HINT}"
    return 0, ""


def _handle_sigterm(*_: object) -> None:
    _schedule_forced_exit(143)
    raise _TerminatedError


def _schedule_forced_exit(status: int) -> None:
    """Bound the shutdown, which otherwise blocks on busy threads and unresponsive processes."""
    timer = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


if __name__ == "__main__":
    sys.exit(main())
