"""An OpenAI-style server that does as a test says: for faults, and for the servers that need a GPU."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG, DROP = object(), object()


def text(piece, reason=None, **choice):
    return {"choices": [{"text": piece, "finish_reason": reason, **choice}]}


def delta(reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": reason}]}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.headers = self.headers
        if self.server.refusals:
            self._answer(*self.server.refusals.pop(0))
        elif self.path in self.server.pages:
            self._answer(200, self.server.pages[self.path])
        else:
            self._answer(404, {"detail": "Not Found"})

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.path = self.path
        if self.server.refusals:
            self._answer(*self.server.refusals.pop(0))
        else:
            self._stream()

    def _stream(self):
        self.close_connection = True
        for number, step in enumerate(self.server.script):
            if step is HANG:
                with suppress(OSError):
                    self.rfile.read(1)
                self.server.client_left.set()
            if step is HANG or step is DROP:
                return
            if not number:
                self.send_response(200)
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
            data = step if isinstance(step, bytes) else f"data: {json.dumps(step, ensure_ascii=False)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _answer(self, status, value):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def mock_server(owner="someone", **card):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.pages = {"/v1/models": {"data": [{"id": name, "owned_by": owner, **card} for name in ("one", "two")]}}
        if owner == "library":
            server.pages["/api/tags"] = {"models": []}
        server.script, server.refusals, server.requests = [text("Hi", "stop")], [], []
        server.client_left = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
