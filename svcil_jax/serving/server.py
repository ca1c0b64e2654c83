"""The listening socket, and the uvicorn server on it."""

import ipaddress
import signal
import socket

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp

from svcil_jax.errors import InputError

_MAX_CONNECTION_COUNT = 256  # With the upload limit, it bounds the memory of queued requests.
_SHUTDOWN_TIMEOUT_SECONDS = 30


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 selects a free port.

    Raises:
        InputError: If the address is invalid or in use.
    """
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, got {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # Resolved first, because `bind` would take an empty host as every interface.
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Could not listen on {host!r}, port {port}: {error}. Choose another --host or --port."
        ) from None
    # asyncio omits this for a socket that it did not create, which delays responses by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    """Return whether only this machine can connect to `listener`."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def format_url(listener: socket.socket) -> str:
    """Return the base URL of `listener`."""
    return f"http://{_format_host(listener)}:{listener.getsockname()[1]}"


def run_server(app: ASGIApp, listener: socket.socket, host: str) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in progress and return.

    Args:
        app: The application.
        listener: The result of `open_listener`.
        host: The name or address that it was opened with.
    """
    if is_loopback(listener):  # A web page could otherwise reach it by DNS rebinding.
        app = TrustedHostMiddleware(app, ["localhost", host, _format_host(listener)])
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        server_header=False,
        limit_concurrency=_MAX_CONNECTION_COUNT,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after its shutdown, which is not a failure of the command.
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, server.handle_exit)
    server.run([listener])


def _format_host(listener: socket.socket) -> str:
    address = listener.getsockname()[0]
    return f"[{address}]" if listener.family == socket.AF_INET6 else address
