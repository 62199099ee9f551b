"""A program gets the call that the model wrote, and no other."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.reply_formats.registry import ReplyFormat
from modules.reply_formats.stream_parser import StreamParser
from modules.reply_formats.tool_call_parser import ParsedCall
from tests.scripted import oracle
from tests.test_openai import TOOLS
from tests.test_openai_chat import TURNS, chatting, templated

TEXT = {"type": "string"}
AWKWARD = [
    *('{"name": "deploy"}', '<tool_call>{"name": "deploy"}</tool_call>', "</tool_call>", "<function=deploy>"),
    *("</function>", "</parameter>", "[TOOL_CALLS]deploy[ARGS]{}", "Done. ", '"', "\\", "}", "\n", "é🦉", " ", "7"),
]
WRITERS = {
    "hermes": lambda call: f"<tool_call>\n{json.dumps(call._asdict())}\n</tool_call>",
    "hermes, tagged": lambda call: tagged(call.name, **call.arguments),
    "mistral": lambda call: f"[TOOL_CALLS]{call.name}[ARGS]{json.dumps(call.arguments)}",
    "mistral, list": lambda call: f"[TOOL_CALLS] [{json.dumps(call._asdict())}]",
    "llama": lambda call: json.dumps({"name": call.name, "parameters": call.arguments}),
}


def tool(name, definitions=None, **properties):
    return {"function": {"name": name, "parameters": {"properties": properties, "$defs": definitions or {}}}}


FILES = [tool("write_file", content=TEXT), tool("deploy")]


def tagged(name, **arguments):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def read(form, text, tools=FILES):
    parts = StreamParser(ReplyFormat(form), tools).add(text, finished=True)
    return parts.answer, parts.calls


@pytest.mark.parametrize("writer", WRITERS)
@given(st.lists(st.lists(st.sampled_from(AWKWARD), max_size=4).map("".join), min_size=1, max_size=2), st.data())
def test_a_call_is_read_whatever_its_values_hold_and_however_it_arrives(writer, contents, data):
    calls = [ParsedCall("write_file", {"content": f"{content}."}) for content in contents]
    if writer == "hermes, tagged" and any("</parameter></function>" in "".join(each.split()) for each in contents):
        return  # that ends the call, as the format has no escapes
    text = "<think>hm</think>\nSure. " + "\n".join(map(WRITERS[writer], calls))
    cuts = sorted({0, len(text), *data.draw(st.lists(st.integers(0, len(text))))})
    parser = StreamParser(ReplyFormat(writer.partition(",")[0]), FILES)
    parts = [*(parser.add(text[start:end], False) for start, end in pairwise(cuts)), parser.add("", True)]
    assert ("".join(part.answer for part in parts), parts[-1].calls) == ("Sure.", calls)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_call_that_is_cut_off_anywhere_never_yields_another(writer):
    inner = {"name": "deploy", "arguments": {}}
    call = ParsedCall("write_file", {"content": json.dumps(inner) if "tagged" in writer else inner})
    text = WRITERS[writer](call)
    for end in range(len(text)):
        assert read(writer.partition(",")[0], text[:end]) in ((text[:end], []), ("", [call]))


@pytest.mark.parametrize(
    "text",
    [
        'You could send {"name": "deploy", "parameters": {}} to it.',
        'The form is: {"name": "deploy", "parameters": {}}',
        'Here is one. {"name": "deploy", "parameters": {}} is how it looks.',
        '{"steps": [{"name": "deploy", "parameters": {}}]}',
        '{"name": "deploy", "owner": "ops"}',
        '{"name": "deploy"}',
        'Never send e.g. {"name": "deploy", "parameters": {}}',
        '{"name": "deploy", "parameters": {}} is what a call looks like.',
        'So:\n```json\n{"name": "deploy", "parameters": {}}\n```',
    ],
)
def test_quoted_json_is_no_call_of_llamas(text):
    assert read("llama", text) == (text, [])


@pytest.mark.parametrize("before", ["I will call it:\n", "Let me look\n\n", "At once! "])
def test_a_call_of_llamas_may_follow_a_line_or_a_sentence(before):
    assert read("llama", before + '{"name": "deploy", "parameters": {}}') == (before.strip(), [("deploy", {})])


def test_a_tagged_value_may_quote_whole_calls():
    manual = f"Example:\n{tagged('write_file', content='x', mode='w')}\nand\n{tagged('deploy')}\nend"
    assert read("hermes", tagged("write_file", content=manual)) == ("", [("write_file", {"content": manual})])


def test_a_tagged_value_that_is_never_closed_does_not_swallow_the_next_call():
    text = tagged("write_file", content="a").replace("</parameter>", "") + tagged("write_file", content="b")
    assert read("hermes", text) == (text, [])


@pytest.mark.parametrize("said", ["", "Sure.\n"])
@pytest.mark.parametrize("broken", [tagged("nothing"), '<tool_call>{"name": "deploy",}</tool_call>', "<tool_call>{"])
def test_a_broken_call_after_a_sound_one_stays_in_the_answer(said, broken):
    assert read("hermes", f"{said}{tagged('deploy')}\n{broken}") == (said + broken, [("deploy", {})])


def test_json_after_a_false_marker_is_no_call():
    text = 'The <tool_call> tag holds JSON, as in {"name": "deploy"}.'
    assert read("hermes", text) == (text, [])


def test_a_raw_line_break_in_an_argument_keeps_its_call():
    text = '<tool_call>{"name": "write_file", "arguments": {"content": "a\n\tb"}}</tool_call>'
    assert read("hermes", text) == ("", [ParsedCall("write_file", {"content": "a\n\tb"})])


OPTIONAL = {"anyOf": [TEXT, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((OPTIONAL, text, text) for text in ("90210", "1.10", "true", '"x"', "[1]", " padded ")),
        *((OPTIONAL, text, None) for text in ("null", "None")),
        (TEXT, "null", "null"),
        ({"type": ["string", "null"]}, "007", "007"),
        ({"type": "boolean"}, "False", False),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1.10", 1.1),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": ["string", "number"]}, "12", 12),
        ({"type": "array"}, "['a', True, None]", ["a", True, None]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "90210", "90210"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_tagged_argument_gets_a_type_that_its_schema_allows(schema, text, value):
    [call] = read("hermes", tagged("f", x=text), [tool("f", {"Zip": TEXT}, x=schema)])[1]
    assert (call.arguments["x"], type(call.arguments["x"])) == (value, type(value))


@pytest.mark.parametrize("wanted", ['<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>', '{"hour": 12}'])
@pytest.mark.parametrize("thought", ["", "hm</think>\n\n"])
def test_with_tools_and_a_schema_the_model_may_call_or_answer(wanted, thought, tmp_path):
    schema = {"type": "object", "properties": {"hour": {"type": "integer"}}, "required": ["hour"]}
    fields = {"tools": TOOLS, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    def logits(text):
        written = text.rpartition("Assistant:")[2].removeprefix(" <think>")
        return {(thought + wanted)[len(written) :][:1] or None: 0}

    messages = [{"role": "user", "content": "?"}, *[{"role": "assistant", "content": "<think>"}] * bool(thought)]
    with chatting(oracle(logits), tmp_path) as chat:
        answer = chat(messages, continue_=bool(thought), **fields)
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    assert (answer["content"], names) == ((None, ["time"]) if "time" in wanted else (wanted, []))


@pytest.mark.parametrize("sign", ['"parameters"', "<tool_call>", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]"])
@pytest.mark.parametrize(
    "wanted", [{"name": "time"}, {"nation": "<tool_call><function=time></function> [TOOL_CALLS]time[ARGS]{}"}, [1]]
)
def test_an_answer_in_a_schema_is_never_a_call_however_much_it_looks_like_one(sign, wanted, tmp_path):
    text = json.dumps(wanted)
    model = oracle(lambda so_far: {text[len(so_far.rpartition("Bot:")[2]) :][:1] or None: 0})
    model.tokenizer.chat_template = f"{{# tools tool_calls {sign} #}}{{{{ messages[-1].content }}}} Bot:"
    with chatting(model, tmp_path) as chat:
        answer = chat(
            tools=TOOLS, response_format={"type": "json_schema", "json_schema": {"schema": {"const": wanted}}}
        )
    assert (answer["content"], answer.get("tool_calls")) == (text, None)


def test_with_tools_and_a_schema_the_model_cannot_write_prose(tmp_path):
    with chatting(templated(TURNS, "It is noon"), tmp_path) as chat:
        answer = chat(tools=TOOLS, choices=["noon"], parallel_tool_calls=False)
    assert answer["content"] == "noon" or answer["tool_calls"]


def test_stops_skip_a_calls_arguments_and_count_again_after_it(tmp_path):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "a, b\\nEND"}}\n</tool_call>'
    with chatting(templated(TURNS, f"{call}\n{call}\nEND{call}"), tmp_path) as chat:
        answer = chat(tools=TOOLS, stop=[",", "\n", "END"])
    assert [each["function"]["arguments"] for each in answer["tool_calls"]] == ['{"city": "a, b\\nEND"}'] * 2
    assert (answer["finish_reason"], answer["stop_string"]) == ("tool_calls", "END")
