"""Nothing in a chat seems lost: versions, deleted chats, search, and messages that are refused."""

from contextlib import closing

import pytest

from modules.core.messages import Attachment, Text
from modules.core.settings import Settings
from modules.storage.database import open_store, splicing
from modules.storage.database.search import search, search_texts
from tests.scripted import scripted
from tests.servers import workspace_for
from tests.test_chat import say


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path)) as store:
        yield store


def grow(store, chat, parent, *texts):
    """A text in capitals is the user's."""
    ids = [parent]
    for text in texts:
        ids.append(store.add(chat, ids[-1], "user" if text.isupper() else "assistant", "", text))
    return ids[1:]


def shown(store, chat):
    return [message.text for message in store.branch(chat)]


def test_a_version_comes_back_with_the_branch_that_was_open_below_it(store):
    asked, first, more, _, _ = grow(store, chat := store.create("chat"), None, "A", "b", "C", "long", "E")
    long = store.children(chat, more)[0]
    grow(store, chat, more, "short")
    store.show_version(chat, long)
    [second] = grow(store, chat, asked, "other")
    for _ in range(2):
        store.show_version(chat, first)
        assert shown(store, chat) == ["A", "b", "C", "long", "E"]
        store.show_version(chat, second)


def test_what_follows_a_deleted_version_is_no_version_of_the_others(store):
    asked, first = grow(store, chat := store.create("chat"), None, "A", "one")
    second, _, _ = grow(store, chat, asked, "two", "B", "more")
    splicing.delete(store, chat, store.message(chat, second))
    assert (shown(store, chat), store.children(chat, asked)) == (["A", "one", "B", "more"], [first])
    splicing.restore(store, chat, second)
    assert (shown(store, chat), store.children(chat, first)) == (["A", "two", "B", "more"], [])


def test_what_was_said_before_an_undo_is_no_version_of_the_restored_message(store):
    asked, reply = grow(store, chat := store.create("chat"), None, "A", "one")
    splicing.delete(store, chat, store.message(chat, reply))
    grow(store, chat, asked, "B")
    splicing.restore(store, chat, reply)
    assert shown(store, chat) == ["A", "one", "B"]


def test_search_finds_accented_titles_attachments_and_any_number_of_chats(store):
    store.set_title(titled := store.create("chat"), "Résumé")
    files = [Attachment("plan.txt", "The café of the 水獭")]
    message = store.add(attached := store.create("chat"), None, "user", "", [*files, Text("Read this")])
    for query, found in (("resume", titled), ("RÉSU", titled), ("read cafe", attached), ("水獭", attached)):
        assert [hit.chat.id for hit in search(store, query)] == [found]
    assert "The café" in search(store, "cafe")[0].excerpt
    assert search_texts([(store.conversation(titled), "a naïve Straße")], "naive strasse resume")
    store.query("DELETE FROM messages WHERE id = ?", message)
    assert not store.query("SELECT 1 FROM words WHERE words MATCH 'cafe'")
    for _ in range(60):
        grow(store, store.create("chat"), None, "hens")
    assert (len(search(store, "hens")), len(search(store, "hens", 7))) == (60, 7)


def test_opening_a_hit_on_another_branch_leaves_a_chat_in_its_place(store):
    asked, first = grow(store, chat := store.create("chat"), None, "A", "one")
    store.set_head(chat, *grow(store, chat, asked, "two"), when=1000)
    splicing.reveal(store, chat, first)
    assert (shown(store, chat), store.conversation(chat).updated) == (["A", "one"], 1000)


def test_a_deleted_chat_without_a_title_is_listed_and_a_discarded_one_is_not(tmp_path):
    with scripted() as model, workspace_for(model, tmp_path) as workspace:
        deleted, discarded = workspace.chats.create("Tutor"), workspace.chats.create("Tutor")
        workspace.store.set_deleted(deleted, True)
        workspace.chats.discard_if_untouched(discarded)
        assert [chat.id for chat in workspace.store.conversations("chat", deleted=True)] == [deleted]


def test_save_and_send_stores_nothing_that_it_refuses_and_an_attachment_that_does_not_fit_is_named(tmp_path):
    with scripted("ok", context_size=300) as model, workspace_for(model, tmp_path) as workspace:
        say(workspace, chat := workspace.chats.create("Assistant"), "Hi")
        before = workspace.store.below(chat, None)

        def refusal(writing):
            writing.join()
            assert workspace.store.below(chat, None) == before
            return writing.error

        assert "context of 300" in refusal(workspace.chats.resend(chat, before[0].id, "long " * 99, "", Settings()))
        files = [Attachment("big.txt", "long " * 99)]
        assert refusal(workspace.chats.send(chat, "Hi", "", Settings(), attachments=files)).startswith("big.txt cannot")
        assert "big.txt" not in refusal(workspace.chats.send(chat, "long " * 99, "", Settings(), attachments=files))
