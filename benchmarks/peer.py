"""llama.cpp as the peer: its programs, and the same weights in its format."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from benchmarks.common import MODELS
from modules.weights.download.hub import fetch_model


class Peer:
    def __init__(self, programs: Path, folder: Path) -> None:
        self._programs, self._folder = programs, folder
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, program: str, *arguments: object) -> str:
        command = [str(self._programs / program), *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout

    def gguf(self, size: str, kind: str) -> Path:
        path = self._folder / f"{size}-{kind}.gguf"
        if not path.exists() and kind == "F16":
            from tests.gguf_files import convert

            convert(fetch_model(MODELS[size], lambda _: None), path)  # type: ignore[no-untyped-call]
        elif not path.exists():
            self.run("llama-quantize", self.gguf(size, "F16"), path, kind)
        return path

    @contextmanager
    def server(self, size: str, kind: str, *more: object) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = ["-m", self.gguf(size, kind), "--port", port, "-t", os.cpu_count(), "-c", 8192, "--cache-ram", 0, *more]
        command, url = [str(self._programs / "llama-server"), *map(str, flags)], f"http://127.0.0.1:{port}"
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            try:
                while run.poll() is None:
                    with suppress(httpx2.HTTPError):
                        httpx2.get(f"{url}/health", trust_env=False).raise_for_status()
                        break
                    time.sleep(0.2)
                yield url
            finally:
                run.terminate()
