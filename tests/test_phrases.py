import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from modules.text_generation import generate_reply
from tests.scripted import oracle

PIECES = ["a", "b", "c", "ab", "Bc", "ca", "é"]


def babble(text):
    return dict(zip(PIECES, np.random.default_rng(zlib.crc32(text.encode())).normal(size=len(PIECES)), strict=True))


@given(
    st.lists(st.text("abcÉ", min_size=2, max_size=4), min_size=1, max_size=3),
    st.integers(0, 99),
    st.sampled_from([1, 1, 3]),
)
def test_no_split_of_a_banned_phrase_appears_or_streams(phrases, seed, beams):
    settings = {"banned_strings": phrases, "seed": seed, "num_beams": beams, "no_repeat_ngram_size": 4, "logprobs": 0}
    with oracle(babble, PIECES) as model:
        replies = list(generate_reply(model, "p", max_new_tokens=15, ban_eos_token=True, **settings))
    final = replies[-1]
    assert "".join(reply.delta for reply in replies) == final.text
    assert b"".join(entry.piece for entry in final.logprobs).decode(errors="replace") == final.text
    assert not any(phrase.lower() in final.text.lower() for phrase in phrases)
    tokens = [entry.id for entry in final.logprobs]
    assert len({tuple(tokens[at : at + 4]) for at in range(12)}) == 12


def test_a_phrase_that_never_completes_changes_nothing():
    with oracle(babble, PIECES) as model:
        texts = [
            generate_reply(model, "p", seed=1, max_new_tokens=30, banned_strings=s).result().text for s in ([], "abz")
        ]
    assert texts[0] == texts[1]
    assert "ab" in texts[0]


def test_a_real_model_goes_back_and_writes_something_else(real_model):
    settings = {"temperature": 0, "max_new_tokens": 12}
    plain = generate_reply(real_model, "The capital of France is", logprobs=0, **settings).result()
    start = len("".join(entry.text for entry in plain.logprobs[:4]))
    phrase = plain.text[start : start + len(plain.logprobs[4].text) + 2]
    reply = generate_reply(real_model, "The capital of France is", banned_strings=[phrase], **settings).result()
    assert phrase.lower() not in reply.text.lower()
    assert reply.text.startswith(plain.text[: plain.text.lower().index(phrase.lower())])


def test_a_constraint_wins_over_a_phrase_but_only_where_it_must():
    with oracle(lambda text: {"a": 2, "b": 1}) as model:
        settings = {"temperature": 0, "max_new_tokens": 4, "banned_strings": "xa"}
        assert generate_reply(model, "p", regex="xab", **settings).result().text == "xab"
        assert generate_reply(model, "p", regex="x[ab]a", **settings).result().text == "xba"
        assert (
            generate_reply(model, "p", regex="[ab]xa[ab]x[ab]", **settings | {"max_new_tokens": 9}).result().text
            == "axaaxb"
        )
        alternating = {"regex": "[ab]{8}", "banned_strings": ["aa", "bb"], "temperature": 0}
        assert generate_reply(model, "p", **alternating).result().text == "abababab"
        sorry = {"json_schema": {"enum": ["am sorry", "be fine"]}, "banned_strings": "sorry", "temperature": 0}
        assert generate_reply(model, "p", **sorry).result().text == '"be fine"'


def test_case_is_ignored_in_any_alphabet():
    with oracle(lambda text: {"М" if text.endswith(" ") else "да, ": 1, "x": 0}, ["М", "да, "]) as model:
        assert (
            generate_reply(model, "p", banned_strings=["ДА, м"], temperature=0, max_new_tokens=3).result().text
            == "xxда, "
        )
