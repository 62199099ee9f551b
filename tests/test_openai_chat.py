"""What a chat's prompt is made of, and how a reply is taken apart."""

import json
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.reply_formats.registry import ReplyFormat
from modules.reply_formats.stream_parser import StreamParser
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from tests.cards import lay_out
from tests.scripted import last_prompt, oracle, scripted
from tests.servers import serving
from tests.small_models import sentencepiece_tokenizer
from tests.test_chat import FORGETS_SYSTEM, STRICT
from tests.test_openai import TOOLS

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}\n{% endfor %}"
THINKER = TURNS + "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
SWITCHABLE = (
    TURNS + "{% if add_generation_prompt %}[assistant]"
    "{{ '<think></think>' if enable_thinking is false }}{{ mood }}{% endif %}"
)
HI = [{"role": "user", "content": "hi"}]


def templated(template, text="", **options):
    tokenizer = TransformersTokenizer(sentencepiece_tokenizer(chat_template=template))
    return scripted(*(3 + byte for byte in text.encode()), 2, tokenizer=tokenizer, **options)


@contextmanager
def chatting(model, folder):
    """Yields a function from a request to its first choice, which checks that streaming says the same."""
    with model, serving(model, folder, tab=None) as server:

        def chat(messages=HI, **fields):
            request = {"messages": messages, "temperature": 0} | fields
            whole = httpx2.post(f"{server.url}/v1/chat/completions", json=request).json()
            if "error" in whole:
                return whole["error"]
            events = httpx2.post(f"{server.url}/v1/chat/completions", json=request | {"stream": True}).text.split(
                "\n\n"
            )
            deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events[:-2]]
            message = whole["choices"][0]["message"]
            for key in ("content", "reasoning_content"):
                assert "".join(delta.get(key, "") for delta in deltas) == (message.get(key) or "")
            return whole | whole["choices"][0] | message

        yield chat


@pytest.mark.parametrize("template", [STRICT, FORGETS_SYSTEM, TURNS, None])
def test_every_system_message_and_text_part_reaches_the_model(template, tmp_path):
    parts = [{"type": "text", "text": "TWO"}, {"type": "text", "text": "THREE"}]
    said = [
        ("system", "ZERO"),
        ("assistant", "ONE"),
        ("user", parts),
        ("user", "FOUR"),
        ("developer", "FIVE"),
        ("user", "SIX"),
    ]
    with chatting(model := templated(template), tmp_path) as chat:
        chat([{"role": role, "content": content} for role, content in said])
    places = [last_prompt(model).index(word) for word in ("ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX")]
    assert places == sorted(places)
    assert last_prompt(model).count("<s>") == 1
    assert not last_prompt(model).endswith("</s>")


@pytest.mark.parametrize("start", ["", "Well, ", "one\n\n", "<think>\n", "<think>\nhm</think>"])
@pytest.mark.parametrize("template", [TURNS + "[assistant]", THINKER, None])
def test_continue_resumes_at_the_very_end_of_the_last_message(template, start, tmp_path):
    with chatting(model := templated(template, " on"), tmp_path) as chat:
        answer = chat([*HI, {"role": "assistant", "content": start}], continue_=True)
    assert last_prompt(model).endswith(start)
    assert last_prompt(model).count("<think>") <= 1
    is_thinking = start == "<think>\n" or (template == THINKER and not start)
    assert (answer.get("reasoning_content"), answer["content"]) == ((" on", "") if is_thinking else (None, " on"))


@pytest.mark.parametrize(
    ("template", "text", "length", "parts"),
    [
        (THINKER, "hmm</think>Six", 99, ("hmm", "Six")),
        (THINKER, "hmm</think>Six", 6, ("hmm</t", "")),
        (SWITCHABLE, "\n<think>\nhmm\n</think>\n\nSix", 99, ("hmm", "Six")),
        (SWITCHABLE, "<think>hmm", 99, ("hmm", "")),
        (SWITCHABLE, "<thin> a <think>", 99, (None, "<thin> a <think>")),
    ],
)
def test_reasoning_is_split_from_the_answer(template, text, length, parts, tmp_path):
    with chatting(templated(template, text), tmp_path) as chat:
        answer = chat(max_tokens=length)
    assert (answer.get("reasoning_content"), answer["content"]) == parts


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "<", "a", " ", "\n", '{"name": "time"}'])),
    st.data(),
)
def test_the_parts_do_not_depend_on_how_the_text_arrives(pieces, data):
    text, is_thinking = "".join(pieces), data.draw(st.booleans())
    cuts = sorted({0, len(text), *data.draw(st.lists(st.integers(0, len(text))))})
    parser = StreamParser(ReplyFormat("hermes"), TOOLS, "<think>" if is_thinking else "")
    parts = [*(parser.add(text[start:end], False) for start, end in pairwise(cuts)), parser.add("", True)]
    joined = ("".join(part.reasoning for part in parts), "".join(part.answer for part in parts), parts[-1].calls)
    assert joined == StreamParser(ReplyFormat("hermes"), TOOLS, "<think>" if is_thinking else "").add(text, True)


@pytest.mark.parametrize(
    ("template", "fields", "ending"),
    [
        (SWITCHABLE, {"enable_thinking": False}, "[assistant]<think></think>"),
        (SWITCHABLE, {"reasoning_effort": "none"}, "[assistant]<think></think>"),
        (SWITCHABLE, {"chat_template_kwargs": {"enable_thinking": False, "mood": "!"}}, "</think>!"),
        (SWITCHABLE, {"enable_thinking": True}, "[assistant]<think>\n"),
        (THINKER, {"enable_thinking": False}, "<think>\n</think>\n\n"),
        (TURNS + "{{ reasoning_effort }}", {"reasoning_effort": "low"}, "low"),
    ],
)
def test_thinking_can_be_switched(template, fields, ending, tmp_path):
    with chatting(model := templated(template), tmp_path) as chat:
        chat(**fields)
    assert last_prompt(model).endswith(ending)


def test_a_budget_closes_the_thinking_and_a_constraint_waits_for_that(tmp_path):
    with chatting(templated(THINKER, "x" * 400), tmp_path) as chat:
        answer = chat(thinking_budget=5, choices=["yes"])
        assert (answer["reasoning_content"], answer["content"]) == ("xxxxx", "yes")
        assert len(chat(reasoning_effort="minimal", max_tokens=200)["reasoning_content"]) == 128
    with chatting(oracle(lambda text: {"x" if "<think>" in text else "<think>": 1}, ["<think>"]), tmp_path) as chat:
        answer = chat(thinking_budget=0, max_tokens=12)
    assert (answer.get("reasoning_content"), answer["content"]) == (None, "xx")


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        (None, 'Sure.\n<tool_call>\n{"name": "weather", "arguments": {"city": "7"}}\n</tool_call>'),
        ("<tool_call>", 'Sure. <tool_call>{"arguments": "{\\"city\\": \\"7\\"}", "name": "weather"}</tool_call>'),
        (
            "<tool_call>",
            "Sure.<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n</function>\n</tool_call>",
        ),
        ("[TOOL_CALLS]", 'Sure.[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "7"}}]'),
        ("[TOOL_CALLS] [ARGS]", 'Sure.[TOOL_CALLS]weather[ARGS]{"city": "7"}'),
        ('"parameters"', 'Sure. {"name": "weather", "parameters": {"city": "7"}}'),
    ],
)
def test_each_models_own_calls_are_read_and_can_be_forced(sign, text, tmp_path):
    native = (
        "{# " + str(sign) + " #}{{ tools | tojson }}"
        "{% for m in messages %}{{ m.tool_calls | default('') | tojson }}{{ m.content }}{% endfor %}"
    )
    with chatting(model := templated(native if sign else TURNS, text), tmp_path) as chat:
        answer = chat(tools=TOOLS)
        [call] = answer["tool_calls"]
        assert (answer["content"], answer["finish_reason"]) == ("Sure.", "tool_calls")
        assert call["function"] == {"name": "weather", "arguments": '{"city": "7"}'}
        assert "The weather in a city" in last_prompt(model)

        history = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "RAIN"}]
        assert chat(history, tools=TOOLS, tool_choice=TOOLS[1])["tool_calls"][0]["function"] == {
            "name": "time",
            "arguments": "{}",
        }
        chat(history, tools=TOOLS)
        assert '{"city": "7"}' in last_prompt(model).partition("RAIN")[0]
        assert chat(tools=TOOLS, tool_choice="none")["content"] == text


@pytest.mark.parametrize("text", ['<tool_call>{"name": "other"}</tool_call>', 'a <tool_call>{"name": "ti'])
def test_what_only_looks_like_a_call_stays_in_the_answer(text, tmp_path):
    with chatting(templated(TURNS, text), tmp_path) as chat:
        answer = chat(tools=TOOLS)
    assert (answer["content"], answer["finish_reason"]) == (text, "stop")


def test_text_around_a_false_marker_is_kept_and_a_history_that_the_template_refuses_goes_in_plain(tmp_path):
    picky = "{# <tool_call> tools #}{% for m in messages %}"
    picky += "{{ m.tool_calls and raise_exception('no') }}{{ m.content }}{% endfor %}"
    text = 'Use the <tool_call> tag {here}. <tool_call>{"name": "time"}</tool_call>'
    with chatting(model := templated(picky, text), tmp_path) as chat:
        answer = chat(tools=TOOLS)
        assert answer["content"] == "Use the <tool_call> tag {here}."
        chat(
            [*HI, {"role": "assistant", "tool_calls": answer["tool_calls"]}, {"role": "tool", "content": "NOON"}],
            tools=TOOLS,
        )
    assert '<tool_call>\n{"name": "time", "arguments": {}}' in last_prompt(model).partition("NOON")[0]


def test_a_chat_is_never_cut_unless_asked_and_then_it_says_so(tmp_path):
    turns = [{"role": role, "content": f"{turn:02}"} for turn in range(20) for role in ("user", "assistant")]
    system = {"role": "system", "content": "KEEP"}
    with chatting(model := templated(TURNS, "x" * 200, context_size=128), tmp_path) as chat:
        assert chat([system, *turns, *HI])["code"] == "context_length_exceeded"
        answer = chat([system, *turns, *HI], truncation_length=128, max_tokens=16)
        assert answer["dropped_messages"] == 40 - 2 * last_prompt(model).count("[assistant]") > 0
        assert "KEEP\n[user]" in last_prompt(model)
        assert last_prompt(model).endswith("[user]hi\n")
        assert (
            chat([{"role": "user", "content": "x" * 500}], truncation_length=128)["code"] == "context_length_exceeded"
        )
        usage = chat([system, *HI], max_tokens=128)["usage"]
        assert usage["prompt_tokens"] + usage["completion_tokens"] == 128


def test_a_character_brings_the_lore_that_the_messages_call_up(tmp_path):
    entries = [
        {"keys": ["weir"], "content": "The weir is broken.", "position": "before_char"},
        {"keys": ["weir"], "content": "Mind the eels.", "extensions": {"position": 4, "depth": 1}},
        {"keys": ["mill"], "content": "The mill is shut."},
    ]
    card = {"name": "Odo", "description": "A keeper.", "first_mes": "Yes?", "character_book": {"entries": entries}}
    (tmp_path / "characters").mkdir()
    (tmp_path / "characters" / "Odo.json").write_text(json.dumps({"data": card}))
    with chatting(model := scripted("Aye."), tmp_path) as chat:
        chat([{"role": "user", "content": "And the weir?"}], character="Odo", name1="Pip")
    assert last_prompt(model) == "The weir is broken.\n\nA keeper.\nOdo: Yes?\nMind the eels.\nPip: And the weir?\nOdo:"


def test_a_character_brings_its_text_greeting_and_stops(tmp_path):
    with chatting(model := scripted("Hop in.", "\nPip:", " no"), tmp_path) as chat:
        assert chat(character="Ferrywoman", name1="Pip")["content"] == "Hop in."
        assert "no character named" in chat(character="../x")["message"]
    assert last_prompt(model).startswith("This is a story. You are the Ferrywoman")
    assert last_prompt(model).endswith("Where are you bound?\nPip: hi\nFerrywoman:")


def test_continue_resumes_a_constraint(tmp_path):
    with chatting(scripted("x"), tmp_path) as chat:
        begun = [*HI, {"role": "assistant", "content": "ab"}]
        assert chat(begun, continue_=True, regex="abcd")["content"] == "cd"


def test_a_character_brings_its_notes_and_its_linked_lorebook(tmp_path):
    extensions = {"world": "Weir", "depth_prompt": {"prompt": "{{char}} is wet.", "depth": 1}}
    card = {"name": "Odo", "description": "", "post_history_instructions": "Be brief.", "extensions": extensions}
    world = {"entries": [{"keys": ["weir"], "content": "It is broken."}]}
    lay_out(tmp_path, {"characters/Odo.json": {"data": card}, "lorebooks/Weir.json": world})
    with chatting(model := scripted("Aye."), tmp_path) as chat:
        asked = [{"role": "user", "content": "The weir?"}]
        chat(asked, character="Odo", name1="Pip")
        assert last_prompt(model) == "It is broken.\n\nOdo is wet.\nPip: The weir?\nBe brief.\nOdo:"
        chat([*asked, {"role": "assistant", "content": "It"}], character="Odo", name1="Pip", continue_=True)
        assert last_prompt(model).endswith("Pip: The weir?\nBe brief.\nOdo: It")


def test_an_input_modifier_sees_a_message_of_parts(tmp_path):
    shout = SimpleNamespace(input_modifier=lambda text: f"<{text.upper()}>")
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    with scripted() as model, serving(model, tmp_path, [shout], tab=None) as server:
        httpx2.post(f"{server.url}/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}]})
    assert "<ONE\nTWO>" in last_prompt(model)
