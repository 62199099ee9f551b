"""Schemas as pydantic and zod write them."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel, SecretStr

from modules.errors import InputError, ModelError
from modules.filters import trial
from modules.filters.grammars import compile_grammar
from modules.filters.schemas import enforceable
from modules.text_generation import generate_reply
from tests.scripted import oracle
from tests.test_openai_chat import chatting

EMAIL = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


class Order(BaseModel):
    price: Decimal
    file: Path
    key: SecretStr
    tags: set[int]


def wanting(text):
    """A model that writes this text after a colon, where it may."""
    return oracle(lambda seen: {text[len(seen.partition(":")[2]) :][:1] or None: 0})


def write(schema, text, **settings):
    with wanting(text) as model:
        return generate_reply(model, ":", json_schema=schema, temperature=0, **settings).result().text


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Order, {"price": "1.10", "file": "/a b", "key": "x", "tags": [1, 2]}),
        (DECIMAL, "1.10"),
        (EMAIL, "a.b@sea.org"),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
            {"a": None},
        ),
        ({"type": "object", "patternProperties": {"^(?!b)": {"type": "integer"}}}, {"a": 1}),
        ({"type": "string", "pattern": r"^\b(a)\1$"}, "aa"),
        ({"type": "number", "multipleOf": 0.01, "not": {"const": 0}}, 0.07),
        ({"properties": {"not": {"const": {"pattern": "(?=a)"}}}}, {"not": {"pattern": "(?=a)"}}),
    ],
)
def test_a_value_that_fits_is_written(schema, value):
    assert json.loads(write(schema, json.dumps(value))) == value


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"properties": {"price": DECIMAL}}, {"price": "+"}, r"at \$\.price"),
        (EMAIL | {"format": "password"}, "a..b@sea.org", "keyword pattern"),
        (UNIQUE, [1, 1], "keyword uniqueItems"),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, {"b": 1}, "'b' is not one of"),
    ],
)
def test_what_cannot_be_enforced_is_checked_at_the_end(schema, value, cause):
    with pytest.raises(ModelError, match=cause):
        write(schema, json.dumps(value))


def test_the_rest_of_a_pattern_is_still_enforced():
    assert enforceable({"pattern": r"^(?!(a|[)(]))[(?=\b]\d(?<!\))$"}) == {"pattern": r"^[(?=\b]\d$"}


def test_the_check_finds_the_value_after_a_prefix_and_skips_a_reply_that_is_cut_short():
    assert write(UNIQUE, "So [1, 2]", forced_prefix="So ") == "So [1, 2]"
    assert write(UNIQUE, "[1, 1]", max_new_tokens=5) == "[1, 1"
    with pytest.raises(ModelError, match="uniqueItems"):
        write(UNIQUE, "So [1, 1]", forced_prefix="So ")


@pytest.mark.parametrize("strict", [False, True])
def test_a_forced_call_takes_such_a_schema_and_a_strict_one_is_checked(strict, tmp_path):
    parameters = {"properties": {"to": EMAIL, "ids": UNIQUE | {"const": [1, 1]}}, "required": ["ids"]}
    parameters["properties"]["to"] = {"allOf": [EMAIL, {"const": "a@sea.org"}]}
    mail = {"type": "function", "function": {"name": "mail", "parameters": parameters, "strict": strict}}
    with chatting(wanting(""), tmp_path) as chat:
        answer = chat(tools=[mail], tool_choice=mail)
    assert "does not fit its schema at $.ids" in answer["message"] if strict else answer["tool_calls"]


@pytest.mark.parametrize(
    ("schema", "place"),
    [({"properties": {"name": "string"}}, "#/properties/name"), ({"anyOf": [{}, {"items": 3}]}, "#/anyOf/1/items")],
)
def test_a_value_that_is_no_schema_is_named_by_its_place(schema, place):
    with pytest.raises(InputError, match=rf"\(at {place}\)"):
        compile_grammar("json_schema", schema)


@pytest.mark.parametrize(("clients", "schemas"), [(64, 1), (24, 24)])
def test_many_clients_do_not_make_a_good_schema_look_slow(clients, schemas, monkeypatch):
    tried, try_out = [], trial._try_out
    monkeypatch.setattr(trial, "_try_out", lambda grammar: tried.append(grammar) or try_out(grammar))
    monkeypatch.setattr(trial, "CONSTRAINT_SECONDS", 0.7)

    def compiled(client):
        fields = {f"field_{clients}_{client % schemas}_{at}": {"description": "x" * 80} for at in range(50)}
        return compile_grammar("json_schema", {"properties": fields})

    with ThreadPoolExecutor(clients) as pool:
        assert len(set(pool.map(compiled, range(clients)))) == len(tried) == schemas
