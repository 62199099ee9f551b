import threading
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.text_generation import generate_reply
from tests.scripted import EOS, Special, scripted


def run(*script, **settings):
    """The final reply, after checking that streaming agrees with it."""
    with scripted(*script) as model:
        replies = list(generate_reply(model, "prompt", **settings))
        [whole] = generate_reply(model, "prompt", **settings, stream=False)
    final = replies[-1]
    assert "".join(reply.delta for reply in replies) == final.text == whole.text == whole.delta
    assert all(final.text.startswith(reply.text) for reply in replies)
    assert [reply.finish_reason for reply in replies[:-1]] == [None] * (len(replies) - 1)
    assert (whole.finish_reason, whole.stop_string) == (final.finish_reason, final.stop_string)
    return final


def cut_whole(text, stops):
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            stop = max(complete, key=len)
            return text[: end - len(stop)], stop
    return text, None


def test_a_stop_matches_across_tokens_and_no_further_pass_starts():
    with scripted("fin <", "e", ">xy", "more") as model:
        reply = generate_reply(model, "prompt", stop="<e>").result()
    assert (reply.text, reply.finish_reason, reply.stop_string) == ("fin ", "stop", "<e>")
    assert model.backend.passes == 3


def test_the_start_of_a_stop_is_never_streamed():
    assert run("Yes.", "\nMi", "ra", ":", stop="\nMira:").text == "Yes."


def test_only_what_could_become_a_stop_is_held_back():
    with scripted("a#", "b", "##", "c") as model:
        assert [reply.delta for reply in generate_reply(model, "", stop="###")] == ["a", "#b", "", "##c", ""]


@pytest.mark.parametrize(("limit", "reason"), [(2, "length"), (9, "stop")])
def test_held_text_is_released_at_the_end(limit, reason):
    reply = run("key of C", "#", stop="###", max_new_tokens=limit)
    assert (reply.text, reply.finish_reason, reply.stop_string) == ("key of C#", reason, None)


def test_held_text_is_released_on_cancel():
    with scripted("key of C", gate := threading.Event(), "#", "never", "never") as model:
        generation = generate_reply(model, "prompt", stop=["###", "C#!"])
        assert next(generation).text == "key of "
        generation.cancel()
        gate.set()
        reply = generation.result()
    assert reply.finish_reason == "cancelled"
    assert reply.text in ("key of C", "key of C#")


def test_text_before_a_stop_in_the_same_token_is_kept():
    assert run("ok", "!\n", stop="\n").text == "ok!"


def test_a_stop_on_the_last_allowed_token_counts():
    assert run("a", "b", stop="b", max_new_tokens=2).finish_reason == "stop"


@pytest.mark.parametrize("script", [["abcd"], list("abcd")])
@pytest.mark.parametrize("order", [1, -1])
def test_the_first_to_complete_wins_and_the_longest_on_a_tie(script, order):
    assert run(*script, stop=["abcd", "bc", "c"][::order]).stop_string == "bc"


def test_the_prompt_is_never_matched():
    assert run("pt", " ok", stop=["prompt", "mptpt"]).text == "pt ok"


def test_a_special_token_matches_although_it_is_hidden():
    assert run("Done.", Special("<turn>"), "more", stop="<turn>").text == "Done."
    assert run("Done.", Special("<turn>"), "user", stop="<turn>user").text == "Done."
    assert run("Done.", Special("<turn>"), "more", stop="<turn>user").text == "Done.more"
    assert run("a", Special("<turn>"), "b", skip_special_tokens=False).text == "a<turn>b"


def test_a_stop_that_appears_once_special_tokens_are_hidden_ends_the_reply():
    assert run("go EN", Special("<turn>"), "D", "more", stop="END").text == "go "


def test_a_blank_line_is_no_stop_by_default():
    assert run("one", "\n\n", "two", EOS, "three").text == "one\n\ntwo"


@given(st.data(), st.text("ab\né🦉", max_size=14), st.lists(st.text("ab\né🦉", max_size=4), max_size=4))
def test_streamed_text_is_the_cut_whole_text_for_any_split(data, text, stops):
    encoded = text.encode()
    splits = sorted({0, len(encoded), *data.draw(st.lists(st.integers(0, len(encoded))))})
    reply = run(*(encoded[start:end] for start, end in pairwise(splits)), custom_stopping_strings=stops)
    assert (reply.text, reply.stop_string) == cut_whole(text, stops)


@given(st.lists(st.sampled_from(["a", "b", "ab", Special("<s>")])), st.lists(st.text("ab<s>", min_size=1, max_size=3)))
def test_a_reply_never_holds_a_stop_whatever_is_hidden(script, stops):
    text = run(*script, stop=stops).text
    assert "".join(step for step in script if not isinstance(step, Special)).startswith(text)
    assert not any(stop in text for stop in stops)


@pytest.mark.parametrize("stream", [True, False])
def test_stops_cut_real_models_in_the_middle_of_tokens(real_model, stream):
    settings = {"temperature": 0, "max_new_tokens": 14, "stream": stream}
    text = generate_reply(real_model, "Once upon a time", **settings).result().text
    for start in (1, len(text) // 3, len(text) // 2):
        stop = text[start : start + 7]
        replies = list(generate_reply(real_model, "Once upon a time", custom_stopping_strings=[stop], **settings))
        assert ("".join(reply.delta for reply in replies), replies[-1].stop_string) == cut_whole(text, [stop])
