"""llama.cpp as the peer: its programs, and the same weights in its format."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from benchmarks.common import MODELS
from benchmarks.random_models import FAMILY_SHAPES, family_gguf
from modules.weights.download.hub import fetch_model


class Peer:
    def __init__(self, source: Path, folder: Path) -> None:
        """`source` is llama.cpp's source folder, built in `build/`. The GGUF files are kept in `folder`."""
        self._source, self._programs, self._folder = source, source / "build" / "bin", folder
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, program: str, *arguments: object) -> str:
        command = [str(self._programs / program), *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout

    def gguf(self, size: str, kind: str) -> Path:
        path = self._folder / f"{size}-{kind}.gguf"
        if not path.exists() and kind == "F16" and size in FAMILY_SHAPES:
            family_gguf(size, path)
        elif not path.exists() and kind == "F16":
            converter = self._source / "convert_hf_to_gguf.py"
            weights = fetch_model(MODELS[size], lambda _: None) if size in MODELS else self._folder / size
            command = [sys.executable, converter, weights, "--outtype", "f16", "--outfile", path]
            subprocess.run(list(map(str, command)), capture_output=True, check=True)
        elif not path.exists():
            mixture, _, forced = kind.partition("+")  # after a plus, the block type of every matrix
            flags = ["--tensor-type", f"weight={forced}", "--token-embedding-type", forced] if forced else []
            self.run("llama-quantize", *flags, self.gguf(size, "F16"), path, mixture)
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
