"""Real servers: the whole program as a process, or the same application in a thread around a given model."""

import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

from modules.app.flags import parser
from modules.extensions import Extension
from modules.model_manager.host import ModelHost
from modules.storage.content import Content
from modules.storage.database import open_store
from modules.workspace.workspace import Workspace, open_workspace
from tests.scripted import eventually

ROOT = Path(__file__).parents[1]


class ServerProcess:
    def __init__(self, data_dir, *flags, env=None, program=ROOT / "server.py"):
        data_dir.mkdir(parents=True, exist_ok=True)
        self._log = data_dir.with_suffix(".log")
        command = [sys.executable, program, "--cpu", "--listen-port", "0", "--user-data-dir", data_dir]
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*command, *flags], stdout=log, stderr=log, env=env)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.log or self.process.poll() is not None, 300)
        assert text in self.log

    def wait_until_up(self):
        self.wait_for("Tokenloom is at")
        self.url = re.search(r"Tokenloom is at (\S+)", self.log)[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(20)
        finally:
            self.process.kill()


@contextmanager
def busy_program():
    """Keeps one core busy."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as program:
        try:
            yield
        finally:
            program.kill()


@contextmanager
def workspace_for(model, data_dir, extensions=()):
    """`model` may also be a function that loads one."""
    host = ModelHost("test-model", lambda name, report: model(report) if callable(model) else model)
    extensions = [item if isinstance(item, Extension) else Extension(item) for item in extensions]
    workspace = Workspace(Content(data_dir), open_store(data_dir), host, extensions)
    host.start()
    try:
        yield workspace
    finally:
        workspace.writer.close()
        workspace.store.close()


def stored_text(workspace, kind="notebook"):
    return workspace.documents.text(workspace.documents.open(kind))


@contextmanager
def serving(model, data_dir, extensions=(), tab="chat", port=0, **access):
    with workspace_for(model, data_dir, extensions) as workspace, _running(workspace, tab, port, access):
        yield workspace


@contextmanager
def serving_flags(data_dir, *flags):
    """It loads its own models, as the program does."""
    options = parser().parse_args(["--cpu", "--user-data-dir", str(data_dir), *flags])
    with closing(open_workspace(options)) as workspace:
        workspace.host.start()
        with _running(workspace, None if options.nowebui else options.tab, 0, {}):
            yield workspace


@contextmanager
def _running(workspace, tab, port, access):
    from gradio.context import Context

    from modules.app.server import Access, Server, build_app

    Context.id = 0  # number the components as a new process would

    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as the program does
        ready = threading.Event()
        workspace.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        workspace.app = build_app(workspace, tab, Access(**access))
        server = Server(workspace.app, ready.set)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert ready.wait(60)
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(20)
