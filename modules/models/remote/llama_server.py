"""llama.cpp's server as our child, on a loopback port that only we have the key to."""

import logging
import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO, Final

import httpx2

from modules.backends.gguf_runner import choose_runner
from modules.core.command_words import split_words
from modules.core.load_options import LoadOptions
from modules.errors import InputError, ModelError
from modules.models.remote.address import Address

logger = logging.getLogger(__name__)

START_SECONDS: Final = 1800  # hundreds of GB from a slow disk
_POLL_SECONDS: Final = 0.05
_HOST: Final = "127.0.0.1"
_ERROR: Final = re.compile(r"(?<!\S)(error|failed|invalid|couldn't|out of memory)[ :]", re.IGNORECASE)
_LOG_PREFIX: Final = re.compile(r"^[\d.]+ [A-Z] ")


class LlamaServer:
    """A llama-server process for one GGUF file."""

    def __init__(self, program: str, path: Path, options: LoadOptions, chat_template: str | None = None) -> None:
        choose_runner(path, options).announce(path, options)
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        self._key = secrets.token_hex(24)
        self.address = Address(f"http://{_HOST}:{self._port}/v1", self._key)
        # The last of a repeated flag wins, so extra flags cannot move it off loopback.
        self._command = [program, "--model", str(path), *_flags(options), "--host", _HOST, "--port", str(self._port)]
        # Not on the command line: any user can read that, and Windows keeps it short.
        self._variables = {"LLAMA_API_KEY": self._key}
        if chat_template:
            self._variables["LLAMA_ARG_CHAT_TEMPLATE"] = chat_template
        self._process: subprocess.Popen[bytes] | None = None
        self._log: deque[str] = deque(maxlen=200)
        self._lock, self._closed, self._has_answered = threading.Lock(), threading.Event(), False

    @property
    def is_ready(self) -> bool:
        """Whether it is running. This probes its port, because the watchdog outlives a crash by a moment."""
        with socket.socket() as probe:
            return self._has_answered and probe.connect_ex((_HOST, self._port)) == 0

    def start(self) -> None:
        """Start it, or restart it after a crash, and return once the model is loaded."""
        with self._lock:
            if self.is_ready or self._closed.is_set():
                return
            if self._has_answered:
                logger.warning("llama-server has ended (%s), and is being started again.", self._cause())
            self._stop()
            try:
                self._launch()
            except BaseException:
                self._stop()
                raise

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._stop()

    def _launch(self) -> None:
        self._log.clear()
        self._process = process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(Path(__file__).with_name("watchdog.py")), *self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=os.environ | self._variables,
            start_new_session=True,  # a Ctrl-C that only cancels a reply must not reach it
        )
        reader = threading.Thread(target=self._keep_log, args=(process.stdout,), name="llama-log", daemon=True)
        reader.start()
        deadline = time.monotonic() + START_SECONDS
        with httpx2.Client(base_url=self.address.root, timeout=1, trust_env=False) as client:
            while time.monotonic() < deadline:
                if self._closed.wait(_POLL_SECONDS) or _is_healthy(client):
                    self._has_answered = True
                    return
                if process.poll() is not None:
                    reader.join(5)
                    raise ModelError(f"llama-server did not start: {self._cause()}.")
        raise ModelError(f"llama-server was not ready after {START_SECONDS} seconds.")

    def _stop(self) -> None:
        process, self._process, self._has_answered = self._process, None, False
        if process and process.stdin:
            with suppress(OSError), process.stdin:
                if process.poll() is None:
                    process.stdin.write(b"\n")  # closing is not enough while a fork of ours holds the pipe
            process.wait()

    def _keep_log(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                if line := _LOG_PREFIX.sub("", raw.decode(errors="replace").strip()):
                    self._log.append(self.address.conceal(line))
                    logger.debug("llama-server: %s", self._log[-1])

    def _cause(self) -> str:
        """Return the first error in its log, which caused any later ones."""
        lines = list(self._log)
        errors = [line for line in lines if _ERROR.search(line)] or lines[-1:] or ["it gave no reason"]
        return errors[0].rstrip(".")


def _is_healthy(client: httpx2.Client) -> bool:
    with suppress(httpx2.HTTPError):
        return client.get("/health").is_success
    return False


def _flags(options: LoadOptions) -> list[str]:
    layers = 0 if options.cpu and options.gpu_layers is None else options.gpu_layers
    values = {"--ctx-size": options.ctx_size or None, "--threads": options.threads or None, "--gpu-layers": layers}
    flags = [part for flag, value in values.items() if value is not None for part in (flag, str(value))]
    try:
        extra = (split_words if os.name == "nt" else shlex.split)(options.extra_flags or "")
    except ValueError as error:
        raise InputError(f"--extra-flags cannot be split into words ({error}).") from None
    return ["--jinja", "--no-webui", *flags, *(["--device", "none"] if options.cpu else []), *extra]
