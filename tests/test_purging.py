"""Deleting for good leaves no copy of the text."""

import json
import sqlite3
import time
import zlib
from contextlib import closing
from random import Random
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from modules.core.messages import Attachment
from modules.core.settings import Settings
from modules.errors import InputError
from modules.loader import load_model
from modules.replies.receipts import load_receipt, load_tokens
from modules.replies.replay import Replay
from modules.replies.snippets import snippets
from modules.storage.database import StorageError, open_store, splicing
from modules.storage.database.search import search
from modules.workspace.maintenance.erasing import purge
from tests.browsing import browser, button, last_reply, page, pick, send, visit  # noqa: F401
from tests.mock_server import mock_server
from tests.scripted import eventually, scripted
from tests.servers import serving, workspace_for
from tests.test_backups import backup, restore
from tests.test_database_file import DATABASE, daily_backups, started

SECRET = 'My "xylocopa" code\n\nis   zugzwang'


def age(store, days=31):
    """Move everything that has happened into the past."""
    store.query("UPDATE messages SET created = created - ?1, deleted = deleted - ?1", days * 86400)
    store.query("UPDATE conversations SET deleted = deleted - ?", days * 86400)


def purge_later(workspace):
    age(workspace.store)
    purge(workspace.store, workspace.content.data_dir / "states")


def traces(folder, word="ugzwang"):
    """The files that hold the word, and the receipts. The search index may store it without its first letter."""
    found = [path.name for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        rows = database.execute("SELECT message, receipt, tokens FROM receipts").fetchall()
    return found + [row[0] for row in rows if any(word.encode() in zlib.decompress(packed) for packed in row[1:])]


def ask(workspace, chat, text, **more):
    """The question and its reply."""
    (writing := workspace.chats.send(chat, text, "", Settings(), **more)).join()
    assert writing.error is None
    return [message.id for message in workspace.store.branch(chat)[-2:]]


def purged(store, *replies):
    return [load_receipt(store, reply).is_purged for reply in replies]


@pytest.fixture(params=["local", "remote"])
def workspace(request, tmp_path):
    with (
        mock_server() as remote,
        scripted("ok") if request.param == "local" else load_model(remote.url) as model,
        workspace_for(model, tmp_path) as workspace,
    ):
        yield workspace


@pytest.mark.parametrize("is_attached", [False, True])
def test_only_the_receipts_that_held_a_purged_message_lose_their_prompts(workspace, tmp_path, is_attached):
    store, chat = workspace.store, workspace.chats.create("Assistant")
    _, before = ask(workspace, chat, "Hello")
    attachments = [Attachment("a.txt", SECRET)] if is_attached else []
    secret, first = ask(workspace, chat, "" if is_attached else SECRET, attachments=attachments)
    _, second = ask(workspace, chat, "And then?")
    workspace.editor.edit(chat, secret, "Nothing")  # the copied replies keep their receipts
    copy = store.branch(chat)[-1].id
    if is_attached:  # and the new version keeps the file
        workspace.editor.delete(chat, store.branch(chat)[-4].id)
    workspace.editor.delete(chat, secret)
    _, after = ask(workspace, chat, "Go on")
    tokens = load_tokens(store, first)
    assert {first, second, copy} < set(traces(tmp_path))
    purge_later(workspace)
    assert traces(tmp_path) == []
    assert purged(store, before, first, second, copy, after) == [False, True, True, True, False]
    assert load_tokens(store, first) == tokens and store.conversation(chat).title == "Hello"
    receipt = load_receipt(store, first)
    for use in (lambda: Replay(workspace.host, receipt, []), lambda: snippets(receipt, None, "")):
        with pytest.raises(InputError, match="deleted for good"):
            use()


def test_a_prompt_that_an_extension_reworded_is_erased_also_past_other_deleted_messages(tmp_path):
    def history_modifier(history):
        return json.loads(json.dumps(history).replace("code", "word").replace("ok", "fine"))

    extension = SimpleNamespace(history_modifier=history_modifier)
    with scripted("ok") as model, workspace_for(model, tmp_path, [extension]) as workspace:
        chat = workspace.chats.create("Assistant")
        secret, first = ask(workspace, chat, SECRET)
        question, second = ask(workspace, chat, "And then?")
        assert "word" in load_receipt(workspace.store, second).prompt_text
        for message in (secret, first):
            workspace.editor.delete(chat, message)
        purge_later(workspace)
        assert traces(tmp_path) == [] and workspace.store.message(chat, question).text == "And then?"


def test_purging_one_version_of_a_reply_leaves_the_receipts_of_the_others(tmp_path):
    with scripted("zugzwang") as model, workspace_for(model, tmp_path) as workspace:
        chat = workspace.chats.create("Assistant")
        _, unwanted = ask(workspace, chat, "Hello")
        model.backend.steps[:] = list(b"ok")
        (other := workspace.chats.regenerate(chat, "", Settings())).join()
        _, later = ask(workspace, chat, "More")
        workspace.editor.delete(chat, unwanted)
        purge_later(workspace)
        assert (traces(tmp_path), purged(workspace.store, other.message, later)) == ([], [False, False])


@pytest.mark.parametrize(("named", "title"), [(None, "And then?"), ("My", "My")])
def test_a_title_made_from_a_purged_message_is_made_again(workspace, tmp_path, named, title):
    chat = workspace.chats.create("Assistant")
    secret, _ = ask(workspace, chat, SECRET)
    ask(workspace, chat, "And then?")
    if named:
        workspace.store.set_title(chat, named)
    workspace.editor.delete(chat, secret)
    purge_later(workspace)
    assert (traces(tmp_path), workspace.store.conversation(chat).title) == ([], title)


def test_a_purged_chat_or_document_is_in_no_free_page_index_or_copy_of_its_card(tmp_path):
    with closing(open_store(tmp_path)) as store:
        store.query("PRAGMA secure_delete = OFF")  # as most builds of SQLite wrote our earlier files
        random, kept = Random(1), store.create("chat", "Owl")
        gone = [store.create("chat", "Heron"), store.create("chat", "Owl"), store.create("notebook")]
        store.prefer("card.Heron", {"first_mes": SECRET})
        store.prefer("card.Owl", {"first_mes": "Hoo"})
        for _ in range(80):
            store.add(kept, None, "user", "Pip", "stays " * random.randrange(1, 300))
            message = store.add(random.choice(gone), None, "assistant", "Owl", SECRET)
            store.write(message, text := SECRET * random.randrange(300), text, {})
        for each in gone:
            store.set_title(each, SECRET)
            store.set_deleted(each, True)
        age(store)
    with started(tmp_path) as workspace:
        eventually(lambda: daily_backups(tmp_path))
        assert traces(tmp_path) == []
        assert search(workspace.store, "stays") and workspace.store.preference("card.Owl")


def test_a_purge_that_could_not_rewrite_the_file_is_finished_by_the_next(tmp_path, monkeypatch):
    def full_disk():
        raise StorageError("The disk is full.")

    with closing(open_store(tmp_path)) as store:
        chat = store.create("chat")
        splicing.delete(store, chat, store.message(chat, store.add(chat, None, "user", "Pip", SECRET)))
        age(store)
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            patch.setattr(store, "compact", full_disk)
            purge(store, tmp_path / "states")
        assert traces(tmp_path)
        purge(store, tmp_path / "states")
        assert not traces(tmp_path)
        monkeypatch.setattr(store, "compact", full_disk)
        purge(store, tmp_path / "states")  # with nothing due, the file is not rewritten


@pytest.mark.parametrize("whole_chat", [False, True])
def test_rwkv_states_go_with_a_purged_message_but_not_with_an_untouched_chat(rwkv_file, tmp_path, whole_chat):
    model = load_model(rwkv_file, cpu=True, state_dir=(states := tmp_path / "states"))
    with model, workspace_for(model, tmp_path) as workspace:
        chat = workspace.chats.create("Assistant")
        workspace.chats.send(chat, "A long question. " * 90, "", Settings(max_new_tokens=2)).join()
        eventually(lambda: list(states.glob("*.state")))
        workspace.chats.discard_if_untouched(workspace.chats.create("Tutor"))
        purge_later(workspace)
        assert list(states.glob("*.state"))
        if whole_chat:
            workspace.store.set_deleted(chat, True)
        else:
            workspace.editor.delete(chat, workspace.store.branch(chat)[-2].id)
        age(workspace.store)
    with started(tmp_path):
        pass
    assert not list(states.iterdir())


def test_a_chat_that_a_restore_brought_back_is_not_purged_again_at_once(tmp_path, monkeypatch):
    with closing(open_store(data := tmp_path / "data")) as store:
        store.set_deleted(chat := store.create("chat"), True)
        age(store)
    restore(data, backup(data, tmp_path / "b.zip"))
    with closing(open_store(data)) as store:
        purge(store, data / "states")
        assert store.has(chat)
        monkeypatch.setattr(time, "time", lambda later=time.time() + 31 * 86400: later)  # noqa: B008
        purge(store, data / "states")
        assert not store.has(chat)


def test_the_page_says_that_a_receipt_lost_its_prompt(page, tmp_path):  # noqa: F811
    with scripted("ok") as model, serving(model, tmp_path) as server:
        chat = server.chats.create("Assistant")
        server.store.prefer("chat", chat)
        ask(server, chat, "Hello")
        secret, _ = ask(server, chat, SECRET)
        server.editor.delete(chat, secret)
        purge_later(server)
        visit(page, server.url)
        dialog = page.get_by_role("dialog")
        pick(page, last_reply(page).get_by_label("More"), "Receipt")
        expect(dialog).to_contain_text("prompt was erased, because it held a message that has been deleted for good")
        expect(dialog.get_by_label("Its prompt")).to_be_hidden()
        for name in ("Replay", "Copy as curl", "Copy as Python"):
            expect(button(page, name)).to_be_disabled()
        page.keyboard.press("Escape")
        ask(server, chat, "Again")
        visit(page, server.url)
        pick(page, last_reply(page).get_by_label("More"), "Receipt")
        expect(dialog.get_by_label("Its prompt")).to_contain_text("Again")
        expect(button(page, "Replay")).to_be_enabled()
