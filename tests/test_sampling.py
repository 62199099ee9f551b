import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from modules.engine import sampling
from modules.text_generation import generate_reply
from tests.scripted import scripted

SHARES = {"\0": 0.5, "\1": 0.25, "\2": 0.15, "\3": 0.1}


def frequencies(**settings):
    with scripted(*[np.log(list(SHARES.values()))] * 3000) as model:
        text = generate_reply(model, "\0", max_new_tokens=3000, seed=5, stream=False, **settings).result().text
    return [text.count(character) / len(text) for character in SHARES]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0.5}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"temperature": 2}, [0.707, 0.5, 0.387, 0.316]),
        ({"top_k": 2}, [2, 1, 0, 0]),
        ({"top_k": 100000}, [0.5, 0.25, 0.15, 0.1]),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15, 0]),
        ({"min_p": 0.4}, [2, 1, 0, 0]),
        ({"repetition_penalty": 2}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-60}, [1, 0, 0, 0]),
        ({"do_sample": False}, [1, 0, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"min_p": 1}, [1, 0, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_the_settings_say(settings, weights):
    found = frequencies(**settings)
    assert found == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)
    assert [share == 0 for share in found] == [weight == 0 for weight in weights]


def test_the_penalty_range_forgets_older_tokens():
    with scripted(*[np.array([3.0, 2.5, 2.0])] * 5) as model:
        settings = {"temperature": 0, "repetition_penalty": 2, "max_new_tokens": 5}
        assert generate_reply(model, "p", **settings).result().text == "\0\1\2\0\0"
        assert generate_reply(model, "p", **settings, repetition_penalty_range=1).result().text == "\0\1\0\1\0"


@given(st.integers(0, 2**32), st.floats(0.01, 0.99), st.integers(1, 60))
def test_samplers_agree_with_transformers(seed, fraction, count):
    logits = np.random.default_rng(seed).normal(0, 3, 50).astype(np.float32)
    seen = [3, 7, 3]
    for ours, theirs in [
        (lambda row: sampling.top_k(row, count), transformers.TopKLogitsWarper(count)),
        (lambda row: sampling.top_p(row, fraction), transformers.TopPLogitsWarper(fraction)),
        (lambda row: sampling.min_p(row, fraction), transformers.MinPLogitsWarper(fraction)),
        (lambda row: sampling.repetition_penalty(row, seen, 1.3), transformers.RepetitionPenaltyLogitsProcessor(1.3)),
    ]:
        row = logits.copy()
        ours(row)
        np.testing.assert_allclose(row, theirs(torch.tensor([seen]), torch.tensor(logits)[None])[0], rtol=1e-6)


def test_a_seed_repeats_whatever_else_runs(real_model):
    def start(seed):
        return generate_reply(real_model, "The", seed=seed, max_new_tokens=8, temperature=1.5)

    alone = start(0).result()
    other, beside = start(-1), start(0)
    assert (beside.result().text, alone.seed) == (alone.text, 0)
    drawn, another = other.result(), start(-1).result()
    assert drawn.seed != another.seed
    assert start(drawn.seed).result().text == drawn.text != alone.text
