"""A Hugging Face Hub on loopback. Each folder under its root is a repository of the owner `us`."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from email.utils import formatdate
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
        """For the next transfers of weights: "drop" ends one halfway, "garble" changes it, "no range" restarts it,
        "no if-range" resumes it whatever has changed, and "sign in" sends a web page."""
        self.refusals = {}
        """By "listing", "HEAD" or "weights": the status and headers with which the next such requests are answered."""
        self.validator = "ETag"
        """The header by which weights can be told from their earlier versions, if any."""
        self.gated, self.claimed_size, self.commit = set(), None, "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        match = re.fullmatch(r"(?:/api/models)?/us/([^/]+)(?:/resolve/\w+/(.+))?", path)
        if not match or not (folder := hub.root / match[1]).is_dir():
            return self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        is_weights = path.endswith((".safetensors", ".pth", ".gguf"))
        kind = "listing" if not match[2] else "weights" if is_weights and self.command == "GET" else self.command
        if refusals := hub.refusals.get(kind):
            status, headers = refusals.pop(0)
            return self._answer(status, b"{}", headers)
        if not match[2]:
            files = (file for file in folder.rglob("*") if file.is_file())
            listed = [{"rfilename": file.relative_to(folder).as_posix(), "size": file.stat().st_size} for file in files]
            return self._answer(200, json.dumps({"id": f"us/{match[1]}", "siblings": listed}).encode())
        if match[1] in hub.gated:
            return self._answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if not (file := folder / match[2]).is_file():
            return self._answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        data = file.read_bytes()
        if kind == "weights":
            return self._send_weights(data, file.stat().st_mtime)
        headers = {"ETag": f'"{sha256(data).hexdigest()}"', "X-Repo-Commit": hub.commit}
        claim = {"X-Linked-Size": hub.claimed_size} if is_weights and hub.claimed_size else {}
        return self._answer(200, data, headers | claim)

    do_HEAD = do_GET

    def _send_weights(self, data, changed_at):
        hub = self.server
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "sign in":
            self._answer(200, b"<!DOCTYPE html><title>Sign in</title>" * 99, {"Content-Type": "text/html"})
            return
        validators = {"ETag": f'"{sha256(data).hexdigest()}"', "Last-Modified": formatdate(changed_at, usegmt=True)}
        headers = {hub.validator: validators[hub.validator]} if hub.validator else {}
        is_current = self.headers["If-Range"] in (None, *headers.values()) or fault == "no if-range"
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0"))) if is_current and fault != "no range" else 0
        if start >= len(data):
            self._answer(416, b"", {"Content-Range": f"bytes */{len(data)}"})
            return
        hub.weights_from.append(start)
        body = data[start:][::-1] if fault == "garble" else data[start:]
        headers |= {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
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
