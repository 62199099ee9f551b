"""A Hugging Face Hub on loopback. Each folder under its root is a repository of the owner `us`."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.weights_from = []
        """The first byte of each transfer of weights."""
        self.flow = threading.Event()
        """While it is clear, weights stall halfway."""
        self.flow.set()
        self.faults = []
        """For the next transfers of weights: "drop" ends one halfway, "garble" changes it, "no range" restarts it."""
        self.gated, self.claimed_size = set(), None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        match = re.fullmatch(r"(?:/api/models)?/us/([^/]+)(?:/resolve/\w+/(.+))?", path)
        if not match or not (folder := hub.root / match[1]).is_dir():
            return self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if not match[2]:
            files = [{"rfilename": f.name, "size": hub.claimed_size or f.stat().st_size} for f in folder.iterdir()]
            return self._answer(200, json.dumps({"id": f"us/{match[1]}", "siblings": files}).encode())
        if match[1] in hub.gated:
            return self._answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if not (file := folder / match[2]).is_file():
            return self._answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        data = file.read_bytes()
        headers = {"ETag": sha256(data).hexdigest(), "X-Repo-Commit": "a" * 40}
        is_weights = self.command == "GET" and file.suffix in (".safetensors", ".pth", ".gguf")
        return self._send_weights(data, headers) if is_weights else self._answer(200, data, headers)

    do_HEAD = do_GET

    def _send_weights(self, data, headers):
        hub = self.server
        fault = hub.faults.pop(0) if hub.faults else None
        start = 0 if fault == "no range" else int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        hub.weights_from.append(start)
        body = data[start:][::-1] if fault == "garble" else data[start:]
        self._answer(206 if start else 200, body[: len(body) // 2], headers | {"Content-Length": len(body)})
        if fault != "drop" and hub.flow.wait(60):
            with suppress(OSError):
                self.wfile.write(body[len(body) // 2 :])

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def hub_serving(root):
    root.mkdir(exist_ok=True)
    with Hub(root) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.flow.set()
            hub.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """In place of the real one, with an empty cache."""
    from huggingface_hub import constants

    with hub_serving(tmp_path / "hub") as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        yield hub
