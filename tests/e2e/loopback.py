"""What the tests of Cleave's client side share: a server to play against, and a way to run a command."""

import contextlib
import json
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from server import BINARY, PATIENCE, environment


class Exchange(BaseHTTPRequestHandler):
    """One request. The connection closes after it, which ends a body of no stated length."""

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.suppress(ConnectionError):
            self.server.respond(self)

    do_GET = do_HEAD = do_POST = handle_any

    def start(self, status, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, body=b"", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.start(status, {"Content-Length": len(data)} | (headers or {}))
        if self.command != "HEAD":
            self.wfile.write(data)

    def stall(self):
        """Say nothing until the client hangs up."""
        self.rfile.read()

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def listen(respond, host="127.0.0.1"):
    """Yields the URL at which `respond` gets each Exchange."""
    with Listener((host, 0), Exchange) as listener:
        listener.respond = respond
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://{host}:{listener.server_port}"
        finally:
            listener.shutdown()


@contextlib.contextmanager
def closed_port():
    """Yields a URL that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def command_environment(extra=None):
    return environment({"CLEAVE_THREADS": 1, "no_proxy": "127.0.0.1,127.0.0.2"} | (extra or {}))


def cleave(*arguments, stdin="", env=None, cwd=None):
    """Run a command to its end. Bytes that are not UTF-8 go in and out as surrogates."""
    result = subprocess.run(
        [str(part) for part in (BINARY, *arguments)],
        input=stdin.encode(errors="surrogateescape"),
        capture_output=True,
        env=command_environment(env),
        cwd=cwd,
        timeout=PATIENCE,
    )
    result.stdout = result.stdout.decode(errors="surrogateescape")
    result.stderr = result.stderr.decode(errors="surrogateescape")
    assert result.returncode >= 0, result.stderr
    return result
