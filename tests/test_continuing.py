"""Continue passes the user's own stop, Undo gives the text before the last action, and typed text stays."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modules.core.files import File, json_bytes
from modules.core.settings import Settings
from modules.errors import ContextError
from modules.notebook.documents import import_document
from modules.notebook.options import StoryOptions
from modules.notebook.outline import outline
from modules.notebook.prompt import build_prompt
from modules.storage.library.lorebooks import parse_lorebook
from modules.ui.shared.endings import describe_ending
from tests.scripted import oracle, scripted
from tests.servers import workspace_for
from tests.test_chat import say
from tests.test_documents import Desk, desk_for, edit_of

LIST = "1. Fig\n2. Yam\n3. Nut\n4. Pea"


def reciting(text, after):
    """A model that goes on with this text from wherever it is, after the last `after`."""
    return oracle(lambda seen: {text[len(seen.rpartition(after)[2].lstrip(" ")) :][:1] or None: 0})


def continued(workspace, chat, **chosen):
    workspace.chats.continue_reply(chat, Settings.parse(chosen)).join()
    return workspace.store.branch(chat)[-1].text


def test_continue_passes_the_users_stop_in_a_chat(tmp_path):
    with reciting(LIST, "Assistant:") as model, workspace_for(model, tmp_path) as workspace:
        chat, stops = workspace.chats.create("Assistant"), {"stop": ["3.", "\n4"]}
        assert say(workspace, chat, "List", **stops).text == "1. Fig\n2. Yam"
        assert continued(workspace, chat, **stops) == "1. Fig\n2. Yam\n3. Nut"
        assert continued(workspace, chat, **stops) == LIST


def test_continue_does_not_pass_a_stop_that_the_template_implies(tmp_path):
    with reciting("Yes.\nYou: No", "Assistant:") as model, workspace_for(model, tmp_path) as workspace:
        say(workspace, chat := workspace.chats.create("Assistant"), "Well?")
        assert continued(workspace, chat) == "Yes."


def test_a_stop_matches_across_a_continue_and_is_then_passed(tmp_path):
    with reciting("a END b", "Assistant:") as model, workspace_for(model, tmp_path) as workspace:
        assert (
            say(workspace, chat := workspace.chats.create("Assistant"), "Go", stop="END", max_new_tokens=4).text
            == "a EN"
        )
        assert [continued(workspace, chat, stop="END") for _ in range(2)] == ["a EN", "a END b"]


@pytest.mark.parametrize(
    ("kind", "again"), [("notebook", "generate"), ("notebook", "continue_reply"), ("default", "continue_reply")]
)
def test_a_document_goes_past_the_users_stop(kind, again):
    with reciting(LIST, ":") as model, desk_for(model, "List:", kind) as desk:
        stops = {"stop": ["3.", "4."]}
        desk.ask("generate", None, **stops)
        desk.ask(again, *[None] * (again == "generate"), **stops)
        assert desk.text == "List:1. Fig\n2. Yam\n3. Nut\n"
        desk.ask("regenerate", **stops)
        assert desk.text == "List:1. Fig\n2. Yam\n3. Nut\n"
        desk.ask("continue_reply", **stops)
        assert desk.text == f"List:{LIST}"


def test_a_stop_matches_across_several_continues_of_a_document():
    with reciting("END b", ":") as model, desk_for(model, "Go:") as desk:
        stops = [desk.ask("continue_reply", stop=["END"], max_new_tokens=1).reply.stop_string for _ in range(3)]
        assert (stops, desk.text) == ([None, None, "END"], "Go:EN")
        desk.ask("continue_reply", stop=["END"])
        assert desk.text == "Go:END b"


@pytest.mark.parametrize(("kind", "again"), [("notebook", "generate"), ("default", "continue_reply")])
def test_a_document_goes_past_a_stop_that_left_its_reply_empty(kind, again):
    with reciting("3. Nut", ":") as model, desk_for(model, "List:", kind) as desk:
        assert desk.ask("generate", None, stop="3.").reply.text == ""
        desk.ask(again, *[None] * (again == "generate"), stop="3.")
        assert desk.text == "List:3. Nut"


def test_a_chat_that_does_not_say_what_a_stop_withheld_keeps_the_line_break_before_it(tmp_path):
    with reciting(LIST, "Assistant:") as model, workspace_for(model, tmp_path) as workspace:
        say(workspace, chat := workspace.chats.create("Assistant"), "List", stop="3.")
        workspace.store.query("UPDATE messages SET details = json_remove(details, '$.withheld')")
        assert continued(workspace, chat, stop="3.") == LIST


@pytest.mark.parametrize("action", ["branch", "regenerate"])
def test_what_was_typed_after_and_inside_a_reply_stays(action):
    with scripted(*"abcd") as model, desk_for(model, "Go ") as desk:
        reply = desk.ask("generate", None).message
        desk.type(7, 7, "\nMINE")
        desk.type(6, 6, "IN")
        model.backend.steps[:] = list(b"xy")
        desk.ask(action, *((reply, 1, None) if action == "branch" else ()))
        assert desk.text == ("Go axyIN\nMINE" if action == "branch" else "Go xyIN\nMINE")
        desk.documents.undo(desk.id)
        assert desk.text == "Go abcINd\nMINE"


ACTIONS = ("type", "erase", "generate", "continue_reply", "weave", "regenerate", "branch", "go_to", "version")


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99)), max_size=8))
def test_undo_gives_the_text_before_each_action_and_redo_the_text_after(steps):
    with scripted() as model, desk_for(model, "Go") as desk:
        texts, store = [desk.text], desk.workspace.store
        for number, (action, pick) in enumerate(steps):
            model.backend.steps[:], head, at = [ord("a") + number] * 3, desk.state.head.id, pick % (len(desk.text) + 1)
            replies = [span for span in desk.state.passage.spans if span.reply]
            changes, typed = desk.documents.revisions.all(desk.id), desk.text.count("T")
            if action in ("type", "erase"):
                desk.type(at, min(at + (action == "erase"), len(desk.text)), "T" if action == "type" else "")
            elif action in ("go_to", "version"):
                move = desk.documents.go_to if action == "go_to" else desk.documents.show_version
                move(desk.id, changes[pick % len(changes)].id)
            elif action in ("generate", "weave"):
                desk.ask(action, edit_of(desk.text, at, at))
            elif action == "continue_reply" or replies:
                span = replies[pick % len(replies)] if action == "branch" else None
                desk.ask(action, *((span.reply, span.offset, None) if span else ()))
                assert desk.text.count("T") == typed
            texts += [desk.text] * (store.conversation(desk.id).head != head)
        for move, expected in ((desk.documents.undo, texts[-2::-1]), (desk.documents.redo, texts[1:])):
            assert [move(desk.id) or desk.text for _ in expected] == expected


def test_redo_after_a_restart_gives_the_continuation_that_was_undone(tmp_path):
    with scripted("x") as model:
        with workspace_for(model, tmp_path) as workspace:
            desk = Desk(workspace, "notebook", "Go")
            first = desk.ask("weave", None).messages[0]
            desk.documents.undo(desk.id)
        with workspace_for(model, tmp_path) as workspace:
            workspace.documents.redo(desk.id)
            assert workspace.store.conversation(desk.id).head == first


def test_a_name_follows_the_first_line_through_a_reply_until_the_user_gives_one():
    with scripted(" sat") as model, desk_for(model) as desk:
        store = desk.workspace.store
        desk.id = desk.documents.create("notebook")
        desk.type(0, 0, "The cat")
        desk.ask("generate", None)
        desk.type(4, 7, "dog")
        assert store.conversation(desk.id).title == "The dog sat"
        store.set_title(desk.id, "The")
        desk.type(0, 0, "And ")
        assert store.conversation(desk.id).title == "The"
        assert import_document(store, "notebook", File("Mine.txt", b"Other")) != desk.id


def test_a_row_of_the_tree_has_what_a_run_of_typing_left():
    with scripted("!") as model, desk_for(model) as desk:
        for edit in ((0, 0, "The cat sat"), (4, 11, ""), (4, 4, "dog ran")):
            desk.type(*edit)
        desk.ask("generate", None)
        for edit in ((12, 12, " Far"), (0, 3, "A")):
            desk.type(*edit)
        rows = outline(desk.documents.revisions.all(desk.id), desk.state.head.id)
        assert [row.text for row in rows] == ["The dog ran", "!", " Far … A"]


def test_the_replys_reserve_gives_way_to_the_story_and_then_what_is_too_long_is_named(smol):
    story, chosen = "The mill stood by the river. " * 80, Settings(truncation_length=300, max_new_tokens=200)
    books = [parse_lorebook({"entries": [{"keys": ["mill"], "content": "old stone " * 20}]}, "World")]
    told = build_prompt(smol, story, StoryOptions(memory="long ago " * 50, note="[Be dark.]"), books, chosen)
    assert len(story) - told.cut > 200
    assert 16 <= told.settings.max_new_tokens == 300 - told.tokens < 150
    with pytest.raises(ContextError, match=r"the memory has 18\d, and the lore has 4\d\. Shorten"):
        build_prompt(smol, story, StoryOptions(memory="long ago " * 90), books, chosen)


def test_lore_that_does_not_fit_is_reported_in_a_document_and_in_a_chat():
    entries = [
        {"keys": ["mill"], "content": "old stone " * 20, "comment": "Mill"},
        {"keys": ["mill"], "content": "Wet."},
    ]
    with scripted("ok", context_size=300) as model, desk_for(model, "The mill") as desk:
        workspace = desk.workspace
        workspace.content.add("lorebook", "World", ".json", json_bytes({"entries": entries}))
        desk.documents.set_options(desk.id, {"lorebooks": ["World"]})
        assert workspace.continuations.story(model, desk.id, None, Settings()).dropped_lore == ["Mill"]
        desk.ask("generate", None)
        workspace.chats.set_options(chat := workspace.chats.create("Assistant"), {"lorebooks": ["World"]})
        for reply in (workspace.last_reply(desk.id), say(workspace, chat, "The mill")):
            assert "1 lore entry left out" in describe_ending(reply.details)
