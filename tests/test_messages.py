"""The typed message: from and to OpenAI's form, through the store and its migration, and as a prompt in Python."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenloom
from modules import errors, filters, loader, presets, text_generation
from modules.core.events import CallArguments, CallStart, Done, ReasoningDelta, TextDelta
from modules.core.messages import Attachment, Image, Message, OtherPart, Reasoning, Text, ToolCall, ToolResult
from modules.core.openai_messages import from_openai, to_openai
from modules.reply_formats.reply_parser import read_parts
from modules.storage.database import Store
from modules.storage.database.schema import STEPS
from modules.storage.database.search import search
from tests.scripted import last_prompt, scripted
from tokenloom import InputError, generate_reply

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
CALL = {"id": "a1", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
RAW_TEXTS = st.lists(st.sampled_from(["<think>", "</think>", "</th", "\n", " ", "a", "水", "\0", "'"]), max_size=8).map(
    "".join
)


@pytest.mark.parametrize(
    "given",
    [
        {"role": "user", "content": "Hi", "name": "pip"},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, PICTURE, {"type": "input_audio", "a": 1}]},
        {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "noon", "tool_call_id": "a1"},
    ],
)
def test_openais_form_comes_back_as_it_was(given):
    assert to_openai(*from_openai([given])) == given


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"role": "owl", "content": "a"}, r"messages\[1\].role should be one of"),
        ({"role": "user"}, r"messages\[1\].content"),
        ({"content": "a"}, r"messages\[1\] should be a message"),
        ({"role": "user", "content": 7}, r"messages\[1\] should be a message"),
        ("Hi", r"messages\[1\] should be a message"),
    ],
)
def test_a_malformed_message_is_named(given, cause):
    with scripted() as model, pytest.raises(InputError, match=cause):
        generate_reply(model, [*HELLO, given])


@given(RAW_TEXTS)
def test_a_replys_parts_give_back_its_raw_text(text):
    assert Message("assistant", read_parts(text)).raw_text == text


def test_every_kind_of_part_is_stored():
    parts = (
        *(Reasoning("Hm"), Attachment("a.txt", "x"), Image("data:,"), ToolResult("a0", "noon"), OtherPart({"b": 1})),
        *(Text("So"), ToolCall("a1", "clock", "{}")),
    )
    with closing(Store(Path(":memory:"))) as store:
        message = store.add(chat := store.create("chat"), None, "assistant", "Owl", parts)
        assert store.message(chat, message).message.parts == parts


def migrated(path, rows, kind="chat"):
    """Each row has a role, a text, a shown text and attachments, as the third schema stored them."""
    with closing(sqlite3.connect(path)) as old, old:
        old.executescript(f"{' '.join(STEPS[:3])} PRAGMA user_version = 3;")
        old.execute(
            "INSERT INTO conversations (kind, character, head, updated) VALUES (?, '', ?, 0)", (kind, len(rows))
        )
        for parent, (role, text, shown, files) in enumerate(rows):
            insert = """INSERT INTO messages (conversation, parent, role, speaker, text, shown, attachments, details,
                        created) VALUES (1, ?, ?, '', ?, ?, ?, '{}', 0)"""
            old.execute(insert, (parent or None, role, text, shown, json.dumps(files)))
    return closing(Store(path))


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant"]), RAW_TEXTS, RAW_TEXTS), min_size=1, max_size=6))
def test_a_migrated_chat_has_every_character(tmp_path_factory, rows):
    with migrated(tmp_path_factory.mktemp("old") / "a.sqlite3", [(*row, []) for row in rows]) as store:
        assert [(each.role, each.message.raw_text, each.displayed.raw_text) for each in store.branch(1)] == rows


def test_a_migration_makes_parts_of_reasoning_and_attachments_and_they_are_found(tmp_path):
    typed, thought = "<think>mine</think>Read", "<think>\nOtters swim.\n</think>\n\nYes."
    rows = [("user", typed, typed, [["plan.txt", "The café"]]), ("assistant", thought, thought.replace("es", "ES"), [])]
    with migrated(tmp_path / "chat.sqlite3", rows) as store:
        asked, answered = store.branch(1)
        assert asked.message.parts == (Attachment("plan.txt", "The café"), Text(typed))
        assert answered.message.parts == (Reasoning("Otters swim."), Text("Yes."))
        assert answered.displayed.parts == (Reasoning("Otters swim."), Text("YES."))
        assert [[hit.message for hit in search(store, word)] for word in ("cafe", "otters")] == [[1], [2]]
    with migrated(tmp_path / "notebook.sqlite3", rows[1:], "notebook") as store:
        assert store.branch(1)[0].text == thought


def test_a_chat_in_python_yields_typed_events_and_a_message_to_go_on_with():
    call = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    with scripted("<think>", "Hm", "</think>", "One", " moment.", call) as model:
        replies = list(generate_reply(model, HELLO, tools=TOOLS))
        last, [made] = replies[-1], replies[-1].tool_calls
        assert [event for reply in replies for event in reply.events] == [
            *(ReasoningDelta("Hm"), TextDelta("One"), TextDelta(" moment.")),
            *(CallStart(0, made.id, "clock"), CallArguments(0, "{}"), Done("stop", has_calls=True)),
        ]
        assert (last.reasoning, last.text, "".join(each.delta for each in replies)) == ("Hm", *["One moment."] * 2)
        result = {"role": "tool", "tool_call_id": made.id, "content": "It is noon"}
        generate_reply(model, [*HELLO, last.message, result], tools=TOOLS).result()
        assert last_prompt(model).index('"clock", "arguments": {}') < last_prompt(model).index("It is noon")


def test_what_only_a_chat_takes_is_refused_with_a_text():
    with scripted() as model, pytest.raises(InputError, match="need a list of chat messages"):
        generate_reply(model, "Hello", tools=TOOLS)


def test_the_package_gives_the_names_of_the_modules():
    homes = {"load_model": loader, "generate_reply": text_generation, "load_preset": presets, "Filter": filters}
    assert {*homes, "TokenloomError", "InputError"} <= set(tokenloom.__all__)
    assert all(getattr(tokenloom, name) is getattr(homes.get(name, errors), name) for name in tokenloom.__all__)
