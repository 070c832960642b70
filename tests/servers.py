"""OpenAI-compatible servers on loopback: a mock that does as it is told, and a real one."""

import json
import threading
import time
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

from tests.processes import free_port, start


def completion(text, finish="stop"):
    return 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish}]})


def prose(request):
    """Words that differ with each request."""
    digest = sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
    return completion(" ".join(f"w{digest[n : n + 3]}" for n in range(0, 18, 3)))


@contextmanager
def mock_server(respond):
    """`respond(request)` gives a status and a body, whole or in pieces. Yields the URL and the list of requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request | {"key": self.headers["Authorization"]})
            status, body = respond(request)
            self.send_response(status)
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            for piece in [body] if isinstance(body, str) else body:
                self.wfile.write(piece.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that has timed out is gone
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


@contextmanager
def real_server(model):
    port = free_port()
    process = start("-m", "transformers.cli.transformers", "serve", model, "--host=127.0.0.1", f"--port={port}")
    try:
        for _ in range(600):
            assert process.poll() is None, process.stdout.read()
            try:
                urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.communicate()
