"""Where stops count: in the answer, past the minimum length, and across a Continue."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.conversation.chat_formats import Layout, chat_format
from modules.core.messages import Message
from modules.reply_formats.reply_parser import read_parts
from modules.text_generation import generate_reply
from tests.mock_server import delta, text
from tests.scripted import Special, oracle, scripted
from tests.servers import workspace_for
from tests.test_chat import say
from tests.test_openai_chat import SWITCHABLE, THINKER, chatting, templated
from tests.test_remote import CHAT, VLLM, remote
from tests.test_stopping import cut_whole, run

SAME = [(), [SimpleNamespace(output_modifier=lambda text: text)]]
SAME.append([SimpleNamespace(output_modifier=lambda text, state: text)])
QUIZ = "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }}: {{ m.content }}\n{% endfor %}"


def reply_of(*script, **settings):
    with scripted(*script) as model:
        return generate_reply(model, "prompt", **settings).result()


@pytest.mark.parametrize(("template", "start"), [(THINKER, ""), (SWITCHABLE, "\n<think>\n")])
def test_a_chat_stops_in_its_answer_and_not_in_its_reasoning(template, start, tmp_path):
    with chatting(templated(template, f"{start}Problem: one\nplus\n</think>\n\nTwo\nProblem: more"), tmp_path) as chat:
        for stop, answer in (("Problem:", "Two\n"), ("\n", "Two"), ("</think>", "")):
            reply = chat(stop=stop)
            assert (reply["reasoning_content"], reply["content"]) == ("Problem: one\nplus", answer)
            assert reply["stop_string"] == stop


@pytest.mark.parametrize("extensions", SAME)
def test_so_does_a_chat_on_the_page(extensions, tmp_path):
    script = "<think>", "Problem:", " one", "</think>", "Two ", "Problem:"
    with scripted(*script) as model, workspace_for(model, tmp_path, extensions) as workspace:
        reply = say(workspace, workspace.chats.create("Assistant"), "Hi", stop="Problem:")
    assert reply.message.raw_text == reply.displayed.raw_text == "<think>Problem: one</think>Two"


def test_so_does_a_chat_on_a_remote_model():
    with remote(script=[delta(reasoning_content="a, b"), delta(content="c, d"), delta("stop")]) as (_, model):
        assert generate_reply(model, CHAT, stop=",", reply_format="chat").result().text == "<think>a, b</think>c"


def test_a_plain_completion_stops_anywhere():
    assert run("<think>", "a,", "</think>", stop=",").text == "<think>a"


def test_a_special_token_ends_the_reasoning_too():
    for hidden in (True, False):
        reply = run(
            "<think>", "a", Special("<turn>"), "b", stop="<turn>", reply_format="chat", skip_special_tokens=hidden
        )
        assert reply.text == "<think>a"


@given(
    st.text("ab<>\n", max_size=6), st.text("ab<>\n", max_size=8), st.lists(st.text("ab<>\n", min_size=1, max_size=2))
)
def test_the_reasoning_is_never_cut_and_the_answer_holds_no_stop(thought, answer, stops):
    stops = [stop for stop in stops if stop[0] not in ">\n" or len(stop) == 1]  # those may begin in the markup
    reply = run(*f"<think>{thought}</think>x{answer}", stop=stops, reply_format="chat")
    message = Message("assistant", read_parts(reply.text))
    assert (message.reasoning, message.text) == (thought.strip(), cut_whole(f"x{answer}", stops)[0])


@pytest.mark.parametrize("extensions", SAME)
def test_no_stop_ends_a_reply_before_its_minimum_length(extensions):
    reply = reply_of(*"a,b,c,d,e,f", stop=",", min_length=8, extensions=extensions)
    assert (reply.text, reply.stop_string, reply.completion_tokens) == ("a,b,c,d,e", ",", 10)


def test_nor_on_a_remote_model():
    with remote(VLLM, script=[*map(text, "a,b,c,d"), text("", "stop")]) as (_, model):
        assert generate_reply(model, "x", stop=",", min_length=3).result().text == "a,b"


@given(st.text("ab\n", max_size=6), st.text("ab\n", max_size=6), st.lists(st.text("ab\n", min_size=1, max_size=4)))
def test_a_stop_may_begin_in_the_reply_so_far_but_not_end_there(so_far, new, stops):
    reply, whole = run(*new, stop=stops, reply_so_far=so_far), so_far + new
    ends = [end for end in range(len(so_far) + 1, len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    assert so_far + reply.text + reply.withheld == whole[: min(ends, default=None)]
    assert bool(reply.stop_string) == bool(ends)


def test_a_stop_across_a_continue_works_on_a_remote_model():
    with remote(script=[text("D more", "stop")]) as (_, model):
        reply = generate_reply(model, "x EN", stop="END", reply_so_far=" EN").result()
    assert (reply.text, reply.stop_string, reply.withheld) == ("", "END", "D more")


@pytest.mark.parametrize("beams", [1, 2])
def test_a_banned_phrase_may_begin_in_the_reply_so_far(beams):
    def logits(seen):
        return {" down": 0, " up": -1} if seen.endswith("shivers") else {None: 0}

    with oracle(logits, [" down", " up"]) as model:
        for so_far, expected in (("", " down"), ("It shivers", " up")):
            settings = {"banned_strings": ["Shivers down"], "reply_so_far": so_far, "num_beams": beams}
            assert generate_reply(model, "It shivers", temperature=0, **settings).result().text == expected


def test_a_label_that_a_template_implies_stops_only_at_the_start_of_a_line(tmp_path):
    with chatting(model := templated(QUIZ, "See the FAQ: it helps.\nQ: more"), tmp_path) as chat:
        assert chat_format(model, Layout()).stops() == ["\nQ:"]
        assert chat()["content"] == "See the FAQ: it helps."


@pytest.mark.parametrize(
    ("character", "style", "is_cut"),
    [("Assistant", "instruct", False), ("Assistant", "chat-instruct", True), ("Tutor", "instruct", True)],
)
def test_the_plain_assistant_may_write_a_dialogue(character, style, is_cut, tmp_path):
    dialogue = "A play.\nYou: Hi\nAssistant: Hello"
    with templated(SWITCHABLE, dialogue) as model, workspace_for(model, tmp_path) as workspace:
        workspace.chats.set_options(chat := workspace.chats.create(character), {"style": style})
        assert say(workspace, chat, "Write a play").text == ("A play." if is_cut else dialogue)
