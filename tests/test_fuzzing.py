"""Our parsers, on seeded mutations of good input. Each gives a result or an InputError, and nothing else.

FUZZ_ROUNDS in the environment makes a longer run.
"""

import json
import os
import re
from contextlib import closing, suppress
from html.parser import HTMLParser
from pathlib import Path
from random import Random

import pytest

from modules.api.bodies import load_json, parse_body
from modules.api.openai.requests import ChatRequest
from modules.conversation.context.macros import Macros
from modules.core.files import File, json_bytes
from modules.core.settings import Settings
from modules.core.stop_field import parse_stop_field
from modules.errors import InputError
from modules.filters.grammars import compile_grammar
from modules.importing.importer import Importer
from modules.importing.transcript import export_json, export_markdown
from modules.models.remote.address import Address, public_name
from modules.presets import load_preset
from modules.reply_formats.registry import ReplyFormat
from modules.reply_formats.stream_parser import StreamParser
from modules.storage.content import Content
from modules.storage.database import Store
from modules.storage.library.forms import read_form
from modules.ui.shared.markdown import Renderer, as_typed
from tests.cards import load_character
from tests.saved_files import SAMPLES, containers

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 80))
MARKS = [
    *"\"'\\{}[]()<>,:|*+?$`#&!%@-=. \n\r\t\0",
    "\ufeff",
    "🦉",
    "\\u",
    "\\x",
    "\\U00110000",
    "\\ud800",
    "9" * 30,
    "²",
]
ODD_VALUES = [None, True, -1, 10**30, 1e999, "", "x", "\ud800", "\0", "²", "9" * 5000, [], [[]], [None], {}, {"a": {}}]
TOOLS = [{"function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}, "b": True}}}}]


def mutated(chance, good):
    """Of text or bytes."""
    for _ in range(chance.randint(1, 3)):
        start, mark = chance.randrange(len(good) + 1), chance.choice(MARKS)
        end = start + chance.choice([0, 1, 1, 4, 20])
        mark = mark if isinstance(good, str) else chance.choice([mark.encode(), chance.randbytes(1)])
        good = good[:start] + chance.choice([mark, mark, good[:0], good[start:end] * 3]) + good[end:]
    return good


def retyped(chance, value):
    """Valid JSON still, with one value of the wrong kind."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.15:
        return chance.choice(ODD_VALUES)
    key, value = chance.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    value[key] = retyped(chance, value[key])
    return value


def survive(read, make, rounds=ROUNDS):
    chance, results = Random(1), 0
    for _ in range(rounds):
        given = make(chance)
        try:
            with suppress(InputError):
                read(given)
                results += 1
        except Exception as error:
            error.add_note(f"on {given!r:.3000}")
            raise
    assert results


class Markup(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert re.fullmatch(
            r"m\w+|none|p|br|hr|h\d|em|strong|s|a|[uo]l|li|pre|code|span|button|fig\w+|t\w+|blockquote", tag
        )
        for name, value in attributes:
            assert not re.match("on|src", name)
            assert name != "href" or not value.lower().startswith(("javascript:", "data:text"))


def render(text):
    Markup().feed(Renderer().growing(text) + as_typed(text))


def split_in_pieces(text):
    whole, parser = (
        StreamParser(ReplyFormat("hermes"), TOOLS).add(text, True),
        StreamParser(ReplyFormat("hermes"), TOOLS),
    )
    parts = [parser.add(text[at : at + 3], at + 3 >= len(text)) for at in range(0, len(text), 3)]
    assert ["".join(part.reasoning for part in parts), "".join(part.answer for part in parts)] == list(whole[:2])
    assert parts[-1].calls == whole.calls


PARSERS = {
    "stop field": (parse_stop_field, r"""["\n", 'a, b', “c”, "\u00e9\N{OWL}\x41\101",]"""),
    "gbnf": (
        lambda text: compile_grammar("grammar_string", text),
        'root ::= w{1,3} "a\\n\\u00e9" | "(" root ")" # note\nw ::= [^a-z\\x20\\]]+ .?\n',
    ),
    "macros": (Macros("Odo", "Pip").fill, "{{char}} <USER> {{roll:2d6+1}} {{pick::a::{{user}}}} {{random:a\\,b,c}}"),
    "tool call": (split_in_pieces, '<think>a</think> b <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'),
    "tagged call": (split_in_pieces, "<tool_call><function=add><parameter=b>\n1\n</parameter></function></tool_call>"),
    "markdown": (
        render,
        '[a](javascript:b) <img onload=y> $\\href{a}{b^2}$\n\n$$\n\\text{<b>}\n$$\n\n```py "\n<a>\n```\n*c* ![d](e)',
    ),
    "address": (lambda url: (public_name(url), Address(url)), "http://me:p%40ss@[::1]:8000/v1"),
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_of_text(name):
    read, good = PARSERS[name]
    read(good)
    survive(read, lambda chance: mutated(chance, good), 2 * ROUNDS)


def test_settings_and_requests(tmp_path):
    settings = Settings().model_dump(mode="json") | {"logit_bias": {"1": 2}, "stop": ["a"], "json_schema": {"a": 1}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    request = {"messages": messages, "response_format": {"type": "json_object"}, "preset": "Plain", "max_tokens": 3}

    def read(value):
        parse_body(load_json(json.dumps(value), "It"), ChatRequest).settings(Content(tmp_path), 16)

    survive(read, lambda chance: retyped(chance, request) if chance.random() < 0.5 else request | {"": 1})
    survive(read, lambda chance: request | {chance.choice(list(settings)): chance.choice(ODD_VALUES)}, 2 * ROUNDS)


@pytest.mark.parametrize("file", [*SAMPLES, *containers()], ids=lambda file: file.name)
def test_a_file_that_is_taken_in_can_be_used(file, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    content = Content(tmp_path)

    def make(chance):
        if file.suffix in (".json", ".jsonl") and chance.random() < 0.7:
            lines = file.data.splitlines() if file.suffix == ".jsonl" else [file.data]
            lines[at] = json_bytes(retyped(chance, json.loads(lines[at := chance.randrange(len(lines))])), None)
            return File(file.name, b"\n".join(lines))
        return File(file.name, mutated(chance, file.data))

    def read(given):
        taken = Importer(store, content).anything(given)
        if taken.chat:
            assert export_markdown(store, taken.chat)
            assert json.loads(export_json(store, taken.chat))["messages"]
            return
        load_preset(taken.name, content) if taken.kind == "preset" else read_form(content, taken.kind, taken.name)
        if taken.kind == "character":
            load_character(taken.name, content)
        if content.is_own(taken.kind, path := content.find(taken.kind, taken.name)):
            path.unlink()

    with closing(Store(Path(":memory:"))) as store:
        survive(read, make)
