import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from plait.data.remote import retries
from tests.data.saving import as_bytes


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = unquote(urlsplit(self.path).path)[1:]
        self.server.asked[name] += 1
        answer = self.server.files.get(name)
        with suppress(ConnectionError):
            if callable(answer):
                answer(self)
            else:
                self.reply(404 if answer is None else 200, answer or b"")

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=()):
        body = as_bytes(body)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    """On loopback. Its `files` are bytes, or functions that answer the request."""
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.done = {}, Counter(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()
