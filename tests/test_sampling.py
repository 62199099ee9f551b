import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from modules.core.settings import Settings
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.ngrams import Ngrams
from modules.engine.sampling.noise import stream_key, uniform
from modules.engine.sampling.row_kernels import sum_exp
from modules.engine.sampling.sampler import Sampler
from modules.errors import InputError
from modules.text_generation import generate_reply
from modules.weights.tokenizers.rwkv import GreedyTokenizer
from tests.scripted import EOS, oracle, scripted
from tests.small_models import SMOL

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


def processed(logits, prompt=(9,), reply=(), **settings):
    """The logits after the samplers, with -inf for the tokens that they drop."""
    pieces = {byte: bytes([byte]) for byte in range(256)}
    sampler = Sampler(
        Settings.parse({"seed": 0} | settings), GreedyTokenizer("bytes", pieces, frozenset({255})), prompt
    )
    candidates = sampler.process(np.array(logits, np.float32), np.array([*prompt, *reply]), len(reply))
    row = np.full(len(logits), -np.inf)
    row[candidates.ids] = candidates.logits
    return row


def softmax(row):
    return torch.tensor(row).softmax(0).numpy()


@given(st.integers(0, 2**32), st.floats(0.01, 0.99), st.integers(1, 60))
def test_samplers_agree_with_transformers(seed, fraction, count):
    logits = np.random.default_rng(seed).normal(0, 3, 50).astype(np.float32)
    seen = [3, 7, 3]
    for settings, theirs in [
        ({"temperature": fraction}, transformers.TemperatureLogitsWarper(fraction)),
        ({"top_k": count}, transformers.TopKLogitsWarper(count)),
        ({"top_p": fraction}, transformers.TopPLogitsWarper(fraction)),
        ({"min_p": fraction}, transformers.MinPLogitsWarper(fraction)),
        ({"typical_p": fraction}, transformers.TypicalLogitsWarper(fraction)),
        ({"epsilon_cutoff": count}, transformers.EpsilonLogitsWarper(count * 1e-4)),
        ({"eta_cutoff": count}, transformers.EtaLogitsWarper(count * 1e-4)),
        ({"repetition_penalty": 1.3}, transformers.RepetitionPenaltyLogitsProcessor(1.3)),
    ]:
        expected = theirs(torch.tensor([seen]), torch.tensor(logits)[None])[0]
        np.testing.assert_allclose(processed(logits, seen, **settings), expected, rtol=1e-5, err_msg=str(settings))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"top_a": 0.7}, [50, 25, 0, 0]),  # 0.7 * 0.5² = 0.175
        ({"tfs": 0.5}, [50, 0, 0, 0]),  # the bends are 0.15 and 0.05
        ({"tfs": 0.8}, [50, 25, 0, 0]),
        ({"top_n_sigma": 1.8}, [50, 25, 15, 0]),  # sigma is 0.694, and the gaps are 0.69, 1.20 and 1.61
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [0, 0, 15, 10]),
        ({"xtc_probability": 1, "xtc_threshold": 0.3}, [50, 25, 15, 10]),
        ({"xtc_probability": 1e-9, "xtc_threshold": 0.12}, [50, 25, 15, 10]),
        ({"mirostat_mode": 2, "mirostat_tau": 1.1}, [50, 25, 0, 0]),  # under 2.2 bits
        ({"smoothing_factor": 1}, np.exp([0, -0.4805, -1.4496, -2.5903])),
        ({"smoothing_factor": 1, "smoothing_curve": 3}, np.exp([0, -0.3330, -1.7452, -4.1689])),
        # The entropy is 0.8714 of the most, so the temperature is 0.5 + 2 * 0.8714².
        (
            {
                "dynamic_temperature": True,
                "dynatemp_low": 0.5,
                "dynatemp_high": 2.5,
                "dynatemp_exponent": 2,
                "temperature": 3,
            },
            np.power([50, 25, 15, 10], 1 / 2.0186),
        ),
        ({"logit_bias": {"3": np.log(10), 0: -100}}, [0, 25, 15, 100]),
        ({"temperature": 5, "min_p": 0.4}, np.power([50, 25, 15, 10], 0.2)),
        ({"temperature": 5, "min_p": 0.4, "temperature_last": True}, np.power([50, 25, 0, 0], 0.2)),
        (
            {"temperature": 5, "min_p": 0.4, "sampler_priority": "Min_P\r\nno_repeat_ngram"},
            np.power([50, 25, 0, 0], 0.2),
        ),
        ({"top_k": 3, "presence_penalty": 1, "sampler_priority": ["top_k"], "reply": [1, 3]}, [50, 25 / np.e, 15, 0]),
    ],
)
def test_worked_values(settings, weights):
    found = softmax(processed(np.log(list(SHARES.values())), **settings))
    np.testing.assert_allclose(found, np.divide(weights, sum(weights)), atol=2e-4)


def plainly_sampled(logits, seen, settings):
    """Every token's score, by whole-row NumPy: the penalty, temperature, top-k, top-p, min-p and Gumbel noise."""
    row, penalty = logits.copy(), settings.repetition_penalty
    row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    if settings.greedy:
        return row
    row /= settings.temperature
    if 0 < settings.top_k < len(row):
        row[row < np.sort(row)[-settings.top_k]] = -np.inf
    if settings.top_p < 1:
        shares = softmax(row.astype(np.float64))
        ranked = np.sort(shares)[::-1]
        row[shares < ranked[np.searchsorted(ranked.cumsum(), settings.top_p)]] = -np.inf
    if settings.min_p:
        row[row < row.max() + np.float32(np.log(settings.min_p))] = -np.inf
    return row - np.log(-np.log1p(-uniform(stream_key(settings.seed, 0), 0, np.arange(len(row)))))


@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([3, 2049, 30_011]),
    spread=st.sampled_from([0.5, 3, 12]),
    masked=st.sampled_from([0, 0.01, 0.999]),
    ties=st.booleans(),
    temperature=st.sampled_from([0, 0.25, 0.7, 1, 3]),
    top_k=st.sampled_from([0, 0, 1, 40, 2500]),
    top_p=st.sampled_from([1, 1, 0, 0.41, 0.93]),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    repetition_penalty=st.sampled_from([1, 1.1]),
)
def test_shortcuts_sample_and_draft_the_token_that_plain_numpy_does(seed, size, spread, masked, ties, **values):
    generator, settings = np.random.default_rng(seed), Settings(seed=seed, **values)
    logits = generator.normal(0, spread, size).astype(np.float32).round(1 if ties else 9)
    logits[1:][generator.random(size - 1) < masked] = -np.inf
    seen, kept = np.argsort(-logits)[:9:2], np.flatnonzero(logits > -np.inf)
    scores = plainly_sampled(logits, seen, settings)
    sampler = Sampler(settings, GreedyTokenizer("bytes", {size - 1: b"a"}, frozenset({0})), seen.tolist())
    assert sampler.choose(sampler.process(logits.copy(), seen, 0), 0) == scores.argmax()
    for candidates in (Candidates(logits.copy()), Candidates(logits[kept], kept)):
        proposed, confidences = zip(*sampler.propose(candidates, seen, 0), strict=True)
        best, gaps = np.argsort(-scores, kind="stable")[:4], scores.max() - scores
        assert proposed == tuple(best[: len(proposed)])
        assert (gaps[best] < 3.499).sum() <= len(proposed) <= (gaps[best] < 3.501).sum()
        assert np.divide(confidences, confidences[0]) == pytest.approx(np.exp(-gaps[list(proposed)] / 1.4), rel=1e-4)


@pytest.mark.parametrize("spread", [0.01, 3, 40])
def test_top_ps_total_is_as_precise_as_float32(spread):
    row = np.random.default_rng(0).normal(0, spread, 262_143).astype(np.float32)
    row[::5] = -np.inf
    assert sum_exp(row, row.max()) == pytest.approx(np.exp(row - row.max(), dtype=np.float64).sum(), rel=3e-7)


def test_presence_and_frequency_count_the_reply_and_decay():
    found = processed([0] * 4, [3], [0, 0, 1], presence_penalty=1, frequency_penalty=2, penalty_decay=0.5)
    assert found.tolist() == [-1 - 2 * (0.25 + 0.5), -3, 0, 0]


@pytest.mark.parametrize(
    ("text", "penalties"),
    [
        ("abcdX abcd", {"X": 3 * 2**2}),
        ("abY cabX cab", {"X": 3 * 2**2, "Y": 3}),
        ("aX a", {}),
        ("a:bX a:b", {}),
        ("ab: ab", {}),
    ],
)
def test_dry_penalises_what_would_extend_a_repeat(text, penalties):
    found = processed([0] * 128, list(text.encode()), dry_multiplier=3, dry_base=2)
    assert {chr(token): -found[token] for token in np.flatnonzero(found)} == penalties


def test_xtc_spares_a_line_break():
    assert np.isfinite(processed([-9] * 10 + [1, 0.5], xtc_probability=1)).all()


@pytest.mark.parametrize("tau", [2, 5])
def test_mirostat_holds_the_surprise_near_its_target(tau):
    logits = -1.1 * np.log(np.arange(1, 257))
    with scripted(*[logits] * 1500) as model:
        settings = {"mirostat_mode": 2, "mirostat_tau": tau, "max_new_tokens": 1500, "logprobs": 0, "stream": False}
        tokens = [entry.id for entry in generate_reply(model, "p", seed=1, **settings).result().logprobs]
    shares = np.bincount(tokens) / len(tokens)
    assert -(shares * np.log2(shares + 1e-12)).sum() == pytest.approx(tau, abs=0.4)


@given(st.data())
def test_any_valid_settings_leave_a_token_to_choose(data):
    ranges = {
        name: field
        for name, field in Settings.model_json_schema()["properties"].items()
        if field.get("type") == "number"
    }
    options = {name: st.floats(field["minimum"], field["maximum"]) for name, field in ranges.items()}
    settings = data.draw(
        st.fixed_dictionaries(
            {}, optional=options | {"dynamic_temperature": st.booleans(), "mirostat_mode": st.just(2)}
        )
    )
    logits = np.random.default_rng(0).normal(0, 8, 256)
    with scripted(*[logits] * 6) as model, np.errstate(invalid="raise"):
        assert generate_reply(model, "abab", max_new_tokens=6, seed=0, **settings).result().completion_tokens


def test_bans_and_a_minimum_length():
    with oracle(lambda text: {None: 3, "a": 2, "b": 1}) as model:

        def write(**settings):
            return generate_reply(model, "p", temperature=0, max_new_tokens=4, **settings).result().text

        assert [write(), write(min_length=2), write(ban_eos_token=True)] == ["", "aa", "aaaa"]
        assert write(min_length=2, custom_token_bans="97, 5") == "bb"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sampler_priority": "top_q"}, "'top_q' is not a sampler"),
        ({"logit_bias": {9999: 1}}, "logit_bias: the token id 9999"),
        ({"custom_token_bans": "a"}, "custom_token_bans should be a valid integer"),
        ({"mirostat_mode": 1}, "mirostat_mode"),
    ],
)
def test_a_bad_sampler_setting_is_refused(settings, cause):
    with scripted() as model, pytest.raises(InputError, match=cause):
        generate_reply(model, "p", **settings)


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=12), st.lists(st.integers(0, 2), max_size=12), st.integers(1, 4)
)
def test_ngram_bans_are_those_of_transformers(prompt, reply, size):
    ngrams = Ngrams(size, prompt)
    for token in reply:
        ngrams.copy().accept(2 - token)
        ngrams.accept(token)
    theirs = transformers.NoRepeatNGramLogitsProcessor(size)(torch.tensor([prompt + reply]), torch.zeros(1, 3))[0]
    assert ngrams.banned() == set(torch.isinf(theirs).nonzero().flatten().tolist())


def test_ngram_bans_can_ignore_the_prompt_and_never_ban_an_end():
    with oracle(lambda text: {"a": 3, "b": 2, None: 1}) as model:
        settings = {"temperature": 0, "no_repeat_ngram_size": 1, "max_new_tokens": 9}
        assert generate_reply(model, [EOS, ord("a")], **settings).result().text == "b"
        assert generate_reply(model, "a", no_repeat_ngram_reply_only=True, **settings).result().text == "ab"


def test_a_vocabulary_that_is_used_up_ends_the_reply_cleanly():
    with oracle(lambda text: {}) as model:
        reply = generate_reply(model, "p", no_repeat_ngram_size=1, ban_eos_token=True).result()
    assert (reply.completion_tokens, reply.finish_reason) == (255, "stop")


def test_logprobs_are_the_models_own_and_change_nothing(smol):
    settings = {"temperature": 0.5, "top_k": 5, "seed": 2, "max_new_tokens": 8, "forced_prefix": " is not a"}
    reply = generate_reply(smol, "The sky", logprobs=3, **settings).result()
    assert reply.text == generate_reply(smol, "The sky", **settings).result().text
    assert "".join(entry.text for entry in reply.logprobs) == reply.text
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokens = smol.tokenizer.encode("The sky") + [entry.id for entry in reply.logprobs]
    rows = reference(torch.tensor([tokens])).logits[0, 1:-1].detach().log_softmax(-1)
    for entry, row in zip(reply.logprobs, rows, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.id]), abs=1e-3)
        assert [alternative.id for alternative in entry.top] == row.topk(3).indices.tolist()


def test_a_seed_repeats_whatever_else_runs(real_model):
    def start(seed):
        return generate_reply(real_model, "The", seed=seed, max_new_tokens=8, temperature=1.5)

    alone = start(0).result()
    other, beside = start(-1), start(0)
    assert (beside.result().text, alone.seed) == (alone.text, 0)
    drawn, another = other.result(), start(-1).result()
    assert drawn.seed != another.seed
    assert start(drawn.seed).result().text == drawn.text != alone.text
