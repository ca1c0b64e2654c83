"""The `svcil serve` command."""

import gc
import sys
from argparse import Namespace
from importlib.util import find_spec

from svcil_jax.errors import InputError

_EXTRA_MODULES = ("fastapi", "python_multipart", "uvicorn")
_DEFAULT_GC_THRESHOLD = 2000


def run(arguments: Namespace) -> None:
    """Print the server's URL when it is ready, and serve `arguments.model` until a signal."""
    if missing := [name for name in _EXTRA_MODULES if not find_spec(name)]:
        raise InputError(
            f"svcil serve requires the serve extra, and {missing[0]} is missing. "
            "Install it: pip install '.[serve]'."
        )
    from svcil_jax.serving import server

    with server.open_listener(arguments.host, arguments.port) as listener:
        from svcil_jax.serving.app import create_app  # It imports JAX, so a bad port fails first.

        app = create_app(arguments.model, arguments.max_upload_bytes)
        # `main` defers garbage collection, which would keep failed requests' uploads in memory.
        gc.collect()
        gc.freeze()
        gc.set_threshold(_DEFAULT_GC_THRESHOLD)
        if not server.is_loopback(listener):
            print("Other machines can connect, without authentication or TLS.", file=sys.stderr)
        print(f"Serving on {server.format_url(listener)}", flush=True)
        server.run_server(app, listener, arguments.host)
