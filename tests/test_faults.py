"""Damage, servers that die, and all sorts of trouble at once."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from random import Random

import httpx2
import pytest

from modules.core.settings import Settings
from modules.loader import load_model
from modules.replies.writer import KEPT_WRITINGS
from modules.storage.database import StorageError, Store, open_store
from tests.clients import call_textgen
from tests.mock_server import mock_server
from tests.scripted import eventually, scripted
from tests.servers import serving, workspace_for
from tests.soak import soak

PAGE = 4096


def files_of(folder):
    """The -shm file is only an index of the -wal file."""
    return {path.name: data for path in folder.iterdir() if (data := path.read_bytes()) and "-shm" not in path.name}


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """A database as a crash leaves it: the latest messages are still in its -wal file."""
    live, copy = tmp_path_factory.mktemp("live"), tmp_path_factory.mktemp("crashed")
    with closing(open_store(live)) as store:
        chat = store.create("chat", "Owl")
        for number in range(60):
            store.add(chat, store.conversation(chat).head, "user", "Pip", f"{number} words " * 200)
            if number == 57:
                store.query("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copytree(live, copy, dirs_exist_ok=True)
    return copy


DAMAGES = {
    "header": lambda data: b"\0" * 16 + data[16:],
    "cut short": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "zeroed pages": lambda data: data[: 30 * PAGE] + bytes(9 * PAGE) + data[39 * PAGE :],
    "noise": lambda data: data[: 30 * PAGE] + Random(1).randbytes(9 * PAGE) + data[39 * PAGE :],
}


@pytest.mark.parametrize(
    ("damage", "with_journal"),
    [("header", False), ("emptied", True), *product(["cut short", "zeroed pages", "noise"], [True, False])],
)
def test_a_damaged_database_stays_as_it_was_found(crashed, tmp_path, damage, with_journal):
    shutil.copytree(crashed, tmp_path, dirs_exist_ok=True)
    if not with_journal:
        open_store(tmp_path).close()
    path = tmp_path / "tokenloom.sqlite3"
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    before = files_of(tmp_path)
    with pytest.raises(StorageError, match=r"tokenloom.sqlite3 is damaged .* Restore a backup"):
        open_store(tmp_path)
    assert files_of(tmp_path) == before


def test_a_crash_is_no_damage(crashed, tmp_path):
    with closing(open_store(shutil.copytree(crashed, tmp_path / "a ?#% folder"))) as store:
        assert len(store.branch(store.conversations("chat")[0].id)) == 60


def test_another_programs_database_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE recipes (name)")
    before = files_of(tmp_path)
    with pytest.raises(StorageError, match="not Tokenloom's"):
        Store(tmp_path / "other")
    assert files_of(tmp_path) == before


def test_damage_that_is_met_while_running_ends_all_writing(crashed, tmp_path):
    with closing(open_store(shutil.copytree(crashed, tmp_path / "data"))) as store:
        store.query("PRAGMA wal_checkpoint(TRUNCATE)")
        store.query("PRAGMA shrink_memory")
        path = tmp_path / "data" / "tokenloom.sqlite3"
        path.write_bytes(damaged := DAMAGES["zeroed pages"](path.read_bytes()))
        with pytest.raises(StorageError, match="is damaged"):
            store.branch(store.conversations("chat")[0].id)
        with pytest.raises(StorageError, match="is damaged"):
            store.create("chat")
    assert path.read_bytes() == damaged


def test_health_tells_when_a_remote_server_has_died_and_when_it_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr("modules.models.remote.model._PROBE_SECONDS", 0)
    with mock_server() as remote, load_model(remote.url) as model, serving(model, tmp_path, tab=None) as server:

        def health():
            return httpx2.get(f"{server.url}/health").json()["model"]

        eventually(lambda: health() == "ready")
        remote.refusals.append((503, {}))
        assert [health(), health()] == ["unreachable", "ready"]
        remote.shutdown()
        remote.server_close()
        assert health() == "unreachable"


def test_finished_replies_are_not_kept_in_memory(tmp_path):
    with scripted("ok") as model, workspace_for(model, tmp_path) as workspace:
        chats = [workspace.chats.create("Assistant") for _ in range(KEPT_WRITINGS + 2)]
        for chat in chats:
            workspace.chats.send(chat, "Hello", "", Settings()).join()
        assert [bool(workspace.writer.latest(chat)) for chat in (chats[0], chats[-1])] == [False, True]
        assert workspace.store.branch(chats[0])[-1].text == "ok"


def test_calls_of_textgen_are_not_kept_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("modules.ui.gradio_adapter.mounting._SESSIONS_KEPT", 2)
    with scripted("ok") as model, serving(model, tmp_path) as server:
        assert [call_textgen(server.url, "a") for _ in range(4)] == [["ok"]] * 4
        assert len(server.app.routes[-1].app.state_holder.session_data) == 2


def test_a_call_of_textgen_that_an_unload_cuts_off_is_an_error(tmp_path):
    with scripted(*"x" * 5000, delay=0.01) as model, serving(model, tmp_path) as server, ThreadPoolExecutor() as pool:
        call = pool.submit(call_textgen, server.url, "a", {"max_new_tokens": 5000})
        eventually(lambda: model.backend.passes > 3)
        server.host.switch(None)
        assert "unloaded" in call.result()["error"]


def test_a_request_whose_model_goes_while_its_prompt_is_read_may_try_again(tmp_path, monkeypatch):
    with scripted("ok") as model, serving(model, tmp_path, tab=None) as server:
        monkeypatch.setattr(model.tokenizer, "encode", lambda text: server.host.switch(None) or [97])
        assert httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a"}).status_code == 503


def test_a_short_soak(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "modules.ui.gradio_adapter.mounting._SESSIONS_KEPT", 5
    )  # so that they fill up within the first round
    done = soak(tmp_path, seconds=6, seed=1)
    assert len(done.keys() - {"interrupted"}) == 10
