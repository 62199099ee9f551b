"""At a limit things work. Past it they are refused by name, before the costly part."""

import json
import re
import socket
import tracemalloc
import zipfile
import zlib
from io import BytesIO
from urllib.parse import urlsplit

import httpx2
import pytest

from modules.conversation.chat_formats import Layout
from modules.conversation.context.lore import recall
from modules.conversation.context.macros import Macros
from modules.conversation.prompt import build_prompt
from modules.core import limits
from modules.core.files import File
from modules.core.messages import Chat
from modules.core.openai_messages import from_openai
from modules.core.settings import Settings
from modules.errors import ContextError, InputError
from modules.storage.library.card_files import read_card
from modules.storage.library.lorebooks import parse_lorebook
from modules.storage.library.templates import sample_prompt
from modules.text_generation import generate_reply
from tests.clients import call_textgen
from tests.scripted import scripted
from tests.servers import ROOT, serving

HELLO = [{"role": "user", "content": "Hello"}]


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted("ok") as model, serving(model, tmp_path_factory.mktemp("data")) as server:
        yield server


def test_the_table_has_every_limit_with_its_value():
    rows = re.findall(r"\| ([\d,]+)( MB)?[^|]*\| `(\w+)` \|", (ROOT / "docs" / "limits.md").read_text(encoding="utf-8"))
    told = {name: int(number.replace(",", "")) * (limits.MB if unit else 1) for number, unit, name in rows}
    assert told == {name: value for name, value in vars(limits).items() if name.isupper() and name != "MB"}


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("stop", lambda count: list(map(str, range(count))), limits.MOST_STOPS),
        ("custom_stopping_strings", lambda count: '"a", ' * count, limits.MOST_STOPS),
        ("stopping_strings", lambda length: "a" * length, limits.LONGEST_STOP),
        ("banned_strings", lambda count: ["a"] * count, limits.MOST_PHRASES),
        ("choices", lambda count: ["a"] * count, limits.MOST_PHRASES),
        ("regex", lambda length: "a" * length, limits.LONGEST_SETTING),
        ("json_schema", nested, limits.DEEPEST_NESTING),
        ("json_schema", lambda depth: json.dumps(nested(depth)), limits.DEEPEST_NESTING),
        ("n", int, limits.MOST_CHOICES),
        ("num_beams", int, limits.MOST_BEAMS),
        ("logprobs", int, limits.MOST_LOGPROBS),
    ],
)
def test_a_setting_at_and_past_its_limit(name, make, limit):
    assert getattr(Settings.parse({name: make(limit)}), name)
    with pytest.raises(InputError, match=rf"^{name}\b.* {limit:,}\b") as refusal:
        Settings.parse({name: make(limit + 1)})
    assert len(str(refusal.value)) < 200


def test_the_deepest_schema_is_enforced():
    with scripted("]") as model:
        schema = {"type": "array"} | nested(limits.DEEPEST_NESTING)
        assert generate_reply(model, "a", json_schema=schema).result().text == "[]"


@pytest.mark.parametrize(
    "path", ["/v1/completions", "/gradio_api/component_server/", "/gradio_api/queue/join", "/page/import?name=a"]
)
def test_a_body_that_is_announced_too_large_is_refused_unsent(server, path):
    size = (limits.LARGEST_FILE if path.startswith("/page") else limits.LARGEST_REQUEST) + 1
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=20) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("filler", "cause"), [(b" ", "64 MB"), (b"[", "2,000,000 values")])
def test_a_body_of_unknown_length_is_cut_off(server, filler, cause):
    response = httpx2.post(f"{server.url}/gradio_api/call/textgen", content=iter([filler * limits.MB] * 65))
    assert response.status_code == 413
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", {"prompt": "a" * (limits.LONGEST_PROMPT + 1)}, "8,000,000 characters"),
        ("completions", {"prompt": ["a"] * 17, "n": 128}, "2,048 replies"),
        ("completions", {"prompt": "a", "unknown": nested(101)}, "100 levels"),
        ("completions", {"prompt": "a", "temperature": "9" * 100_000 + "!"}, "temperature"),
        ("internal/encode", {"text": "a" * (limits.LONGEST_PROMPT + 1)}, "8,000,000 characters"),
        ("chat/completions", {"messages": HELLO * (limits.MOST_MESSAGES + 1)}, "50000 items"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a" * 4_000_001}] * 2}, "8,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit(server, route, body, cause):
    response = httpx2.post(f"{server.url}/v1/{route}", json=body, timeout=60)
    assert (response.status_code, len(response.text) < 400) == (400, True)
    assert cause in response.text


def test_textgen_needs_no_params_and_bears_no_endless_nesting(server, capfd):
    assert call_textgen(server.url, "a") == ["ok"]
    assert "takes a prompt" in call_textgen(server.url)["error"]
    assert "100 levels" in call_textgen(server.url, "a", nested(200))["error"]
    assert "Traceback" not in capfd.readouterr().err


def test_a_prompt_far_beyond_the_context_is_refused_from_its_start(monkeypatch):
    with scripted("ok", context_size=4096) as model:
        read, encode, text = [], model.tokenizer.encode, "word " * 1_000_000
        monkeypatch.setattr(model.tokenizer, "encode", lambda part: read.append(len(part)) or encode(part))
        with pytest.raises(ContextError, match="context of 4,096"):
            generate_reply(model, text)
        for drop in (False, True):
            with pytest.raises(ContextError, match="context of 4,096"):
                build_prompt(model, Chat(from_openai([{"role": "user", "content": text}])), Settings(), Layout(), drop)
        assert sum(read) < len(text) / 10
        assert generate_reply(model, text[:300_000], truncation_length=4096).result().text == "ok"


def chain(rule, length):
    return "\n".join(rule.format(number, number + 1) for number in range(length))


def references(length):
    links = {str(number): {"items": {"$ref": f"#/$defs/{number + 1}"}} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    "make",
    [
        lambda length: {"grammar_string": chain('r{} ::= "[" r{}', length) + f'\nr{length} ::= "]"\nroot ::= r0'},
        lambda length: {"grammar_string": chain('r{}: "[" r{}', length) + f'\nr{length}: "]"\nstart: r0'},
        lambda length: {"json_schema": references(length)},
    ],
    ids=["GBNF", "Lark", "schema"],
)
def test_a_chain_of_rules_cannot_overflow_the_stack(make, monkeypatch):
    monkeypatch.setattr("modules.filters.trial.CONSTRAINT_SECONDS", 60)
    with scripted(*"[[[") as model:
        assert generate_reply(model, "a", max_new_tokens=3, **make(100)).result().text == "[[["
        with pytest.raises(InputError, match="too long a chain"):
            generate_reply(model, "a", **make(5000))


def test_a_schema_that_compiles_for_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("modules.filters.trial.CONSTRAINT_SECONDS", 0.001)
    with scripted() as model, pytest.raises(InputError, match="seconds to compile"):
        generate_reply(model, "a", json_schema={"properties": {str(number): {} for number in range(50_000)}})


def test_a_template_reaches_no_private_attribute(smol):
    source = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(InputError, match="unsafe"):
        sample_prompt(source, "mine")
    with pytest.raises(InputError, match="unsafe"):
        build_prompt(smol, Chat(from_openai(HELLO)), Settings(), Layout(template=source))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.yaml", b"a: " + b"b" * limits.LARGEST_YAML, "1 MB"),
        ("a.yaml", b"a: " + b"[" * 500_000, "100 levels"),
        ("a.yaml", b"a: &a [*a]", "100 levels"),
        ("a.json", json.dumps(nested(101)).encode(), "100 levels"),
        ("a.json", b"[" + b"[]," * (limits.MOST_FILE_VALUES // 2), "10,000,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_past_a_limit(name, data, cause):
    with pytest.raises(InputError, match=rf"^{name}.* {cause}"):
        File(name, data).mapping()


def test_an_archive_that_lies_about_its_size_is_not_unpacked():
    with zipfile.ZipFile(packed := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("card.json", bytes(40 * limits.MB))
        [member] = archive.infolist()
        member.file_size, member.CRC = 10, zlib.crc32(bytes(10))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="damaged archive"):
            read_card(File("a.charx", packed.getvalue()))
        assert tracemalloc.get_traced_memory()[1] < 10 * limits.MB
    finally:
        tracemalloc.stop()


def test_placeholders_cannot_multiply_a_cards_text():
    with pytest.raises(InputError, match="8,000,000 characters"):
        Macros("a" * 10_000, "You").fill("{{char}}" * 10_000)
    with pytest.raises(InputError, match="8,000,000 characters"):
        Macros("Odo", "You").fill("{{original}}" * 10_000, "a" * 10_000)


def test_a_lorebook_cannot_call_itself_for_ever(monkeypatch):
    monkeypatch.setattr("modules.conversation.context.lore.LORE_SECONDS", 0.05)
    chain = [{"keys": [f"<{number}>"], "content": f"<{number + 1}>"} for number in range(2000)]
    with pytest.raises(InputError, match="call each other"):
        recall(
            [parse_lorebook({"entries": chain, "recursive_scanning": True}, "a")], ["<0>"], Macros("a", "b"), len, 99
        )
