import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modules.core.settings import Settings
from modules.storage.database import StorageError, Store, open_store, splicing
from modules.storage.database.schema import STEPS
from modules.storage.database.search import search
from modules.ui.chat.frames import ChatFrames
from modules.workspace.maintenance.erasing import purge
from tests.scripted import scripted
from tests.servers import ROOT, stored_text, workspace_for


def test_a_damaged_or_newer_database_is_left_untouched(tmp_path):
    damaged, newer = tmp_path / "damaged", tmp_path / "newer"
    damaged.write_bytes(b"not a database" * 100)
    with closing(sqlite3.connect(newer)) as database:
        database.execute("PRAGMA user_version = 999")
    for path, cause in [(damaged, "not a database"), (newer, "newer Tokenloom")]:
        before = path.read_bytes()
        with pytest.raises(StorageError, match=cause):
            Store(path)
        assert path.read_bytes() == before


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path)) as store:
        yield store


def chat_of(store, *texts, title=""):
    chat, parent = store.create("chat", "Owl"), None
    for text in texts:
        parent = store.add(chat, parent, "user", "Pip", text)
    store.set_title(chat, title)
    return chat


@pytest.mark.parametrize("version", range(1, len(STEPS) + 1))
def test_a_database_of_every_earlier_release_opens(tmp_path, version):
    """Each new step of the schema needs a sample of its own. The existing ones never change."""
    shutil.copy(Path(__file__).with_name("samples") / f"schema-{version}.sqlite3", tmp_path / "tokenloom.sqlite3")
    with scripted("ok") as model, workspace_for(model, tmp_path) as workspace:
        store, [chat] = workspace.store, workspace.store.conversations("chat")
        assert (chat.title, stored_text(workspace)) == ("Bread", "A first line.")
        [hit] = search(store, "creme")
        assert len(store.children(chat.id, store.message(chat.id, hit.message).parent)) == 2
        workspace.chats.send(chat.id, "More", "", Settings()).join()
        said = [(message.speaker, message.text) for message in store.branch(chat.id)]
        assert said[2:] == [("Tutor", "Yeast makes gas."), ("Pip", "More"), ("Tutor", "ok")]
        assert store.query("PRAGMA user_version") == [(len(STEPS),)]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(["reword", "insert", "delete", "undone", "show"]), st.integers(0, 9)), max_size=8
    )
)
def test_editing_a_tree_changes_what_was_asked_and_loses_nothing_else(steps):
    with closing(Store(Path(":memory:"))) as store:
        chat = chat_of(store, *"abc")
        for number, (action, pick) in enumerate(steps):
            branch, tree = store.branch(chat), store.below(chat, None)
            if not branch:
                break
            message, texts, new = branch[at := pick % len(branch)], [each.text for each in branch], str(number)
            if action == "reword":
                splicing.reword(store, chat, message, new)
                texts[at] = new
            elif action == "insert":
                splicing.insert_after(store, chat, message.id, "user", "", new)
                texts.insert(at + 1, new)
            elif action == "show":
                wanted = tree[pick % len(tree)].id
                texts = [each.text for each in store.path_to(wanted)]
                store.show_version(chat, wanted)
            else:
                versions = store.children(chat, message.parent)
                splicing.delete(store, chat, message)
                if action == "undone":
                    splicing.restore(store, chat, message.id)
                    assert store.below(chat, None) == tree
                elif len(versions) > 1:
                    texts[at] = store.branch(chat)[at].text
                    assert store.branch(chat)[at].id in versions
                else:
                    del texts[at]
            assert [each.text for each in store.branch(chat)][: len(texts)] == texts
            kept = {(each.id, each.text) for each in store.below(chat, None)}
            assert {(each.id, each.text) for each in tree} - kept == ({message[:5:4]} if action == "delete" else set())


def test_search_finds_words_phrases_titles_and_other_branches(store):
    hens = chat_of(store, "Feed the hens at the Café", "我喜欢水獭 🦉 in C++", title="Farm")
    fox = chat_of(store, "The fox likes hens", "word " * 30 + "a needle here")
    store.add(fox, None, "user", "Pip", "Another start")
    store.add(store.create("notebook"), None, "user", "", "hens in a notebook")

    def found(query):
        return [hit.chat.id for hit in search(store, query)]

    assert found("HEN") == found("owl") == [fox, hens]
    for query in ("cafe feed", '"the hens"', "farm", "水獭", "🦉", "C++"):
        assert found(query) == [hens], query
    assert search(store, "needle")[0].excerpt.startswith("…word word")
    assert found("fox cafe") == found(" ") == []
    splicing.delete(store, hens, store.branch(hens)[0])
    store.set_deleted(fox, True)
    assert found("hens") == []


@settings(max_examples=100)
@given(st.text('a"*^:()-+{ \0“”中ANDOR', max_size=8))
def test_no_query_is_taken_for_syntax(query):
    with closing(Store(Path(":memory:"))) as store:
        chat = chat_of(store, "b")
        assert [hit.chat.id for hit in search(store, query)] in ([], [chat])


def test_what_was_deleted_goes_for_good_only_after_its_time(store, monkeypatch, tmp_path):
    gone, kept = chat_of(store, "secret", "two"), chat_of(store, "secret", "stays")
    store.set_deleted(gone, True)
    splicing.delete(store, kept, store.branch(kept)[0])
    for days, left in ((29, 4), (31, 1)):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda later=time.time() + days * 86400: later)  # noqa: B008
            purge(store, tmp_path / "states")
        assert store.query("SELECT count(*) FROM messages") == [(left,)]
    assert not store.query("SELECT 1 FROM words WHERE words MATCH 'secret'")


def test_a_full_disk_costs_no_saved_message(tmp_path):
    with scripted(*["word " * 50] * 99) as model, workspace_for(model, tmp_path) as workspace:
        store, chat = workspace.store, workspace.chats.create("Tutor")
        store.query("PRAGMA max_page_count = 1")  # it stays at the present size
        for text, stored in (("long " * 9999, 1), ("Short", 3)):
            (writing := workspace.chats.send(chat, text, "", Settings())).join()
            assert "disk is full" in writing.error
            assert len(store.branch(chat)) == stored
        assert ChatFrames(workspace).frame({"chat": chat, "count": 9})["messages"][-1]["text"].startswith("word word")
        store.query("PRAGMA max_page_count = 99999")
        workspace.chats.regenerate(chat, "", Settings()).join()
        assert [message.text[:5] for message in store.branch(chat)] == ["What ", "Short", "word "]


KILLED_SERVER = """
import sys, time, itertools, pathlib
from modules.core.settings import Settings
from tests.scripted import scripted
from tests.servers import ROOT, workspace_for

with workspace_for(scripted(*"x" * 150, delay=0.01), pathlib.Path(sys.argv[1])) as workspace:
    chat = workspace.chats.create("Assistant")
    for turn in itertools.count():
        writing = workspace.chats.send(chat, str(turn), "", Settings())
        while not writing.done:
            if writing.accepted:  # what a page would have been told by now
                print(turn, len(writing.displayed().text), time.time(), flush=True)
            time.sleep(0.01)
"""


def test_a_killed_server_keeps_every_sent_message_and_all_but_a_second_of_the_reply(tmp_path):
    for moment in Random(1).sample(range(20, 300), 5):
        command = [sys.executable, "-c", KILLED_SERVER, tmp_path]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
            told = [tuple(map(float, server.stdout.readline().split())) for _ in range(moment)]
            server.kill()
        with closing(open_store(tmp_path)) as store:
            assert store.query("PRAGMA integrity_check") == [("ok",)]
            texts = [message.text for message in store.branch(store.conversations("chat")[0].id)]
        for turn, length, when in told:
            assert texts[2 * int(turn)] == str(int(turn))
            assert len(texts[2 * int(turn) + 1]) >= length or when > told[-1][2] - 1
