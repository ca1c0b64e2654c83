"""A fake Hugging Face hub on 127.0.0.1, so that no test makes an external request."""

import hashlib
import os
import shutil
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Hub:
    """An HTTP server for published files. Creating it redirects the hub client to it."""

    def __init__(self):
        self.reset()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                hub.requests.append(self.path)
                name, _, remainder = self.path[1:].partition("/resolve/")
                revision, _, file_name = remainder.partition("/")
                commit = hub.latest_commits.get(name) if revision == "main" else revision
                body = hub.files.get((name, commit, file_name))
                status, error_code = 200, None
                if hub.failure:
                    status, error_code = hub.failure
                elif name not in hub.latest_commits:
                    status, error_code = 401, "RepoNotFound"
                elif not any(key[:2] == (name, commit) for key in hub.files):
                    status, error_code = 404, "RevisionNotFound"
                elif body is None:
                    status, error_code = 404, "EntryNotFound"
                self.send_response(status)
                if error_code:
                    self.send_header("X-Error-Code", error_code)
                self.send_header("X-Repo-Commit", str(commit))
                self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
                self.send_header("Content-Length", str(len(body or b"")))
                self.end_headers()
                return body

            def do_GET(self):
                self.wfile.write(self.do_HEAD() or b"")

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self._cache = tempfile.TemporaryDirectory()
        os.environ.update(
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=self._cache.name,
            HF_HUB_CACHE=self._cache.name,
            HF_HUB_OFFLINE="0",
            HF_HUB_ETAG_TIMEOUT="10",
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            no_proxy="127.0.0.1",
        )

    def reset(self):
        """Remove all published models, recorded requests and injected failures."""
        self.files, self.latest_commits, self.requests = {}, {}, []
        self.failure = None  # (HTTP status, error code) for every request

    def clear_cache(self):
        """Delete the client's downloads and the revisions that this process has resolved."""
        from svcil_jax.pretrained.hub import resolve_snapshot

        resolve_snapshot.cache_clear()
        for directory in Path(self._cache.name).glob("models--*"):
            shutil.rmtree(directory)

    def publish(self, name, directory):
        """Publish `directory` as the latest revision of `name`, and return the commit."""
        files = {path.name: path.read_bytes() for path in sorted(directory.iterdir())}
        commit = self.latest_commits[name] = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.files |= {(name, commit, file_name): body for file_name, body in files.items()}
        return commit
