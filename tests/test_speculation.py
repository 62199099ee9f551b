"""Draft tokens save passes, and never change a reply."""

import json
import random
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.app.bench import PROSE_TASKS
from modules.backends.contract import BatchItem
from modules.backends.loading import ModelFiles, add_draft, load_backend
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.engine import scheduler
from modules.engine.speculative import drafters, speculator
from modules.engine.speculative.cost_model import LatencyModel
from modules.engine.speculative.prompt_lookup import LONGEST_MATCH, prompt_lookup
from modules.engine.speculative.speculator import Speculator
from modules.errors import ModelError
from modules.filters import Filter
from modules.kernels.cpu.ops import CpuOps
from modules.kernels.cpu.shortlist import ShortlistMatrix
from modules.loader import load_model
from modules.models.local import LocalModel
from modules.text_generation import generate_reply
from modules.weights.download.hub import fetch_model
from modules.weights.tokenizers.rwkv import GreedyTokenizer
from tests.scripted import OracleBackend, eventually
from tests.small_models import SMOL, random_transformer
from tests.test_engine import cold, ids, run_random_mix, tokens, watched, write

LONG = {"max_new_tokens": 120}


class Machine:
    """A clock on which passes cost what a test says, so that no test depends on this machine's speed."""

    def __init__(self):
        self.now, self.row, self.draft = 0.0, 0.02, 0.05
        self.drafts = 0

    def verify(self, rows):
        return 1 + self.row * (rows - 1)

    def time(self, backend):
        def charge(owner, cost):
            forward = owner.forward

            def charged(items):
                self.now += cost(sum(len(item.tokens) for item in items))
                self.drafts += owner is not backend
                return forward(items)

            owner.forward = charged

        charge(backend, lambda rows: self.verify(rows))
        if drafter := backend.draft_model or backend.self_draft:
            charge(drafter, lambda rows: self.draft)
        return Speculator(backend, lambda: self.now)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(scheduler, "Speculator", (machine := Machine()).time)
    return machine


def speculating(folder, kind, source, **options):
    draft = {"draft model": kind, "another vocabulary": "reversed"}.get(source)
    return watched(folder, kind, no_speculation=False, draft_model=draft, **options)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_prompt_lookup_takes_the_latest_of_the_longest_matches(text):
    matches = [
        (length, at)
        for at in range(1, len(text))
        for length in range(1, min(at, LONGEST_MATCH) + 1)
        if text[at - length : at] == text[-length:]
    ]
    lookup = prompt_lookup(np.array(text))
    assert lookup == (max(matches)[::-1] if matches else None)
    if lookup:
        assert lookup.continued() == prompt_lookup(np.array([*text, text[lookup.position]]))


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        *product(["llama", "general-llama", "rwkv7", "rwkv6", "rwkv4"], ["self-draft", "draft model"]),
        *product(["llama", "rwkv7"], ["another vocabulary"]),
    ],
)
def test_a_random_mix_with_speculation_equals_cold_runs_without(tmp_path, machine, kind, source):
    with speculating(tmp_path, kind, source) as model, cold(tmp_path, kind) as fresh:
        run_random_mix(model, fresh, seed=len(kind), rounds=40)
        assert model.drafted > 20 or (kind, source) == ("general-llama", "self-draft")


@pytest.mark.parametrize("kind", ["llama", "rwkv7"])
@pytest.mark.parametrize("source", ["self-draft", "draft model", "another vocabulary"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "no_repeat_ngram_size": 2},
        {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "dry_multiplier": 1},
        {"mirostat_mode": 2, "prompt_logprobs": True},
    ],
)
def test_drafts_share_the_samplers_and_their_noise_and_so_save_passes(tmp_path, machine, kind, source, settings):
    with speculating(tmp_path, kind, source) as model, cold(tmp_path, kind) as fresh:
        reply, plain = (write(each, tokens(70), **LONG | settings) for each in (model, fresh))
        assert (ids(reply), reply.text) == (ids(plain), plain.text)
        assert [entry.logprob for entry in reply.logprobs] == [entry.logprob for entry in plain.logprobs]
        assert len(model.batches) < len(fresh.batches) * 0.65


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3"])
def test_a_branch_has_the_logits_and_leaves_the_cache_of_a_plain_run(tmp_path, kind):
    with watched(tmp_path, kind) as model:
        backend, generator = model.backend, random.Random(kind)
    for start in (1, 30, 58, 62, 63, 64, 110, 127):
        prompt, chain = tokens(start, start), tokens(generator.choice([2, 5, 23, 30]), 1)
        places = [generator.randrange(1, len(chain)) for _ in range(4)]
        others, cache = tokens(len(places), 2), backend.open()
        backend.forward([BatchItem(cache, prompt, 0)])
        [found] = backend.forward([BatchItem(cache, chain + others, len(chain + others), branches=places)])

        def plain(text, rows):
            own = backend.open()
            [logits] = backend.forward([BatchItem(own, text, rows)])
            backend.free(own)
            return logits

        assert np.array_equal(found[: len(chain)], plain(prompt + chain, len(chain)))
        for logits, place, token in zip(found[len(chain) :], places, others, strict=True):
            assert np.array_equal(logits, plain([*prompt, *chain[:place], token], 1)[0])
        backend.keep_branch(cache, start + len(chain), start + places[0])
        backend.rewind(cache, start + places[0] + 1)
        expected = plain([*prompt, *chain[: places[0]], others[0], 7], 1)
        assert np.array_equal(backend.forward([BatchItem(cache, [7], 1)])[0], expected)


@pytest.mark.parametrize("settings", [{"temperature": 0, "no_repeat_ngram_size": 2}, {"temperature": 1}])
def test_runners_up_save_passes_and_change_no_text(tmp_path, machine, monkeypatch, settings):
    replies, passes = [], []
    for branches in (True, False):
        monkeypatch.setattr(CpuOps, "move_token", CpuOps.move_token if branches else None)
        with speculating(tmp_path, "llama", "draft model") as model:
            draft, noise = model.backend.draft_model, np.random.default_rng(0)
            draft.forward = lambda items, forward=draft.forward, noise=noise: [
                rows + noise.normal(0, 0.5 * rows.std(), rows.shape).astype(np.float32) if len(rows) else rows
                for rows in forward(items)
            ]
            replies.append(write(model, tokens(9), max_new_tokens=240, **settings).logprobs)
            passes.append(len(model.batches))
    assert replies[0] == replies[1]
    assert passes[0] < 0.9 * passes[1]


def watch_draft(model):
    """Return a list that gets, the start and the rows of each of the draft model's passes."""
    draft, passes = model.backend.draft_model, []
    forward = draft.forward

    def watched_forward(items):
        passes.extend((item.cache.length, len(item.tokens)) for item in items)
        return forward(items)

    draft.forward = watched_forward
    return passes


def test_the_first_token_does_not_wait_for_the_draft_models_prefill(tmp_path, machine):
    with speculating(tmp_path, "llama", "draft model") as model:
        passes = watch_draft(model)
        write(model, tokens(96), max_new_tokens=1)
        assert not passes
        write(model, tokens(96), max_new_tokens=40)
        assert model.drafted > 10


@pytest.mark.parametrize("source", ["draft model", "another vocabulary"])
def test_a_draft_model_reads_only_the_end_of_a_long_text(tmp_path, machine, monkeypatch, source):
    monkeypatch.setattr(drafters, "WINDOW", 24)
    monkeypatch.setattr(drafters, "LONGEST_WINDOW", 72)
    with speculating(tmp_path, "llama", source) as model, cold(tmp_path, "llama") as fresh:
        passes = watch_draft(model)
        reply, plain = (write(each, tokens(130), **LONG) for each in (model, fresh))
    assert ids(reply) == ids(plain)
    assert 60 < max(start + rows for start, rows in passes) <= 72 + 24
    assert sum(start < 24 and rows > 12 for start, rows in passes) in (2, 3, 4), "each move of the window prefills"


def test_prompt_lookup_drafts_without_any_drafter(tmp_path, machine):
    with speculating(tmp_path, "general-llama", "self-draft") as model:
        reply = write(model, tokens(5), logit_bias={77: 100}, **LONG)
    assert ids(reply) == [77] * 120
    assert len(model.batches) < 40


class Copier(OracleBackend):
    """A model that writes a given text, whatever its draft tokens."""

    speculates = batches = True

    def _logits(self, cache, tokens, count):
        cache += tokens
        self.rows.append(len(tokens))
        logits = np.full((count, self.width), -1e4, np.float32)
        logits[range(count), self.steps[len(cache) - count + 1 : len(cache) + 1]] = 0
        return logits


def edit_file(changed, recurrent=False):
    """Copy 1,500 tokens, of which some share changes. Returns the rows of each decode pass."""
    generator = random.Random(0)
    file = [generator.randrange(128) for _ in range(1500)]
    edited = [generator.randrange(128) if generator.random() < changed else token for token in file]
    backend = Copier(file + edited, 256, None, 0)
    backend.rows, backend.prefill_chunk, backend.recurrent = [], 1500, recurrent
    tokenizer = GreedyTokenizer("bytes", {byte: bytes([byte]) for byte in range(256)}, frozenset())
    with LocalModel("copier", lambda: (backend, tokenizer)) as model:
        assert ids(write(model, file, max_new_tokens=1500)) == edited
    return backend.rows[1:]


@pytest.mark.parametrize(("changed", "speedup"), [(0, 8.5), (0.005, 6.6), (0.05, 3.3), (1, 0.95)])
def test_lookup_drafts_as_far_as_pays_when_large_passes_are_noisy(machine, changed, speedup):
    noise, costs = random.Random(1), []

    def verify(rows):
        costs.append((1 + 0.1 * max(rows - 6, 0)) * (1 + noise.expovariate(15)))
        return costs[-1]

    machine.verify = verify
    rows = edit_file(changed)
    assert 1500 * 1.067 / sum(costs[1:]) > speedup
    assert changed or max(rows) == 48


def test_one_slow_size_of_pass_does_not_stop_a_long_lookup(machine):
    machine.verify = lambda rows: 1 + 0.1 * max(rows - 6, 0) + 0.4 * (rows > 4)
    assert sum(rows for rows in edit_file(0.005) if rows > 8) > 1000


def test_a_long_lookup_searches_once_a_pass(machine, monkeypatch):
    searches = []
    monkeypatch.setattr(speculator, "prompt_lookup", lambda tokens: searches.append(1) or prompt_lookup(tokens))
    passes = len(edit_file(0))
    assert len(searches) <= passes < 50


def test_a_recurrent_model_verifies_no_more_than_it_has_snapshots_for(machine):
    assert max(edit_file(0, recurrent=True)) == 8


def test_speculation_backs_off_while_it_does_not_pay_and_comes_back(tmp_path, machine):
    with speculating(tmp_path, "llama", "self-draft") as model:
        machine.row, machine.draft = 1, 0.5
        write(model, tokens(9), **LONG)
        assert model.drafted < 15
        assert machine.drafts < 15
        machine.row, machine.draft = 0.02, 0.05
        write(model, tokens(9), max_new_tokens=250)
        model.batches.clear()
        write(model, tokens(9), **LONG)
        assert len(model.batches) < 75


@pytest.mark.parametrize("delay", [0.8, 20])
def test_one_slow_pass_does_not_end_speculation(tmp_path, machine, delay):
    def hiccup(items):
        machine.now += delay * (len(items[0].tokens) == 2 and [2] not in model.batches)

    with speculating(tmp_path, "llama", "draft model") as model:
        model.before, machine.draft = hiccup, 0.3
        write(model, tokens(9), **LONG)
    assert len(model.batches) < 60


def test_a_draft_that_starts_slowly_is_soon_tried_again(tmp_path, machine):
    def warm_up(items):
        machine.draft = 5 if len(model.batches) < 3 else 0.1

    with speculating(tmp_path, "llama", "draft model") as model:
        model.before, machine.draft = warm_up, 5
        write(model, tokens(9), **LONG)
    assert len(model.batches) < 70


def test_a_draft_that_is_always_wrong_is_soon_left_alone(tmp_path, machine):
    generator = np.random.default_rng(0)
    with speculating(tmp_path, "llama", "draft model") as model:
        draft, machine.draft = model.backend.draft_model, 0.4
        forward = draft.forward
        draft.forward = lambda items: [generator.permuted(rows, axis=1) for rows in forward(items)]
        write(model, tokens(9), max_new_tokens=300)
    assert 0 < machine.drafts < 60


def test_a_drafter_that_fails_costs_no_reply(tmp_path, machine, caplog):
    with speculating(tmp_path, "llama", "self-draft") as model, cold(tmp_path, "llama") as fresh:
        model.backend.self_draft.forward = lambda items: 1 / 0
        assert ids(write(model, tokens(9), **LONG)) == ids(write(fresh, tokens(9), **LONG))
    assert caplog.text.count("The draft model failed") == 1


def test_a_filter_sees_only_accepted_tokens(tmp_path, machine):
    seen = []

    class Witness(Filter):
        def apply(self, logits, tokens):
            seen.append(len(tokens))
            logits[random.Random(len(seen)).sample(range(3, 200), 40)] = -np.inf

    with speculating(tmp_path, "llama", "self-draft") as model:
        write(model, tokens(9), filters=[Witness()], **LONG)
        assert model.drafted > 20
    assert seen == list(range(9, 129))


@pytest.mark.parametrize("source", ["self-draft", "draft model", "another vocabulary"])
def test_draft_tokens_stay_within_a_small_cache_and_free_every_block(tmp_path, machine, source):
    with cold(tmp_path, "llama") as fresh:
        block, settings = fresh.backend.cache_bytes(1), {"max_new_tokens": 206, "seed": 0, "ban_eos_token": True}
        expected = [generate_reply(fresh, tokens(50, seed), **settings).result().text for seed in range(4)]
    with speculating(tmp_path, "llama", source, cache_size=4.5 * block / 1e9) as model:
        replies = generate_reply(model, [tokens(50, seed) for seed in range(4)], **settings).results()
        assert [reply.text for reply in replies] == expected
        model.backend.budget = 0
        write(model, tokens(3), max_new_tokens=0)
        eventually(lambda: not any(model.backend.cache.kv[0].ref_counts))


def test_a_real_model_writes_the_same_with_and_without_speculation(machine):
    prompts = ["Once upon a time", "def merge(left, right):\n", "Facts about owls, as JSON:\n"]
    cases = [
        {"temperature": 0},
        {"temperature": 0.7, "repetition_penalty": 1.1, "custom_stopping_strings": '"she"'},
        {"temperature": 0.7, "json_schema": json.dumps({"type": "array", "items": {"type": "string"}})},
    ]
    texts = []
    for plain in (False, True):
        with load_model(SMOL, cpu=True, no_speculation=plain) as model:
            runs = (generate_reply(model, prompts, max_new_tokens=24, seed=3, **case).results() for case in cases)
            texts.append([reply.text for replies in runs for reply in replies])
    assert texts[0] == texts[1]
    assert machine.drafts > 20


def test_a_real_models_self_draft_mostly_agrees_with_it():
    """On 75% of these tokens, and with a plain 4-bit head on 56%."""
    backend, tokenizer = load_transformers(fetch_model(SMOL, lambda _: None), LoadOptions(cpu=True))
    tokens, sequence = tokenizer.encode(" ".join(PROSE_TASKS)), backend.open()
    [exact], agreed = backend.forward([BatchItem(sequence, tokens, len(tokens))]), []
    for place in reversed(range(len(tokens))):
        backend.rewind(sequence, place)
        agreed.append(
            backend.self_draft.forward([BatchItem(sequence, [tokens[place]], 1)])[0].argmax() == exact[place].argmax()
        )
    assert np.mean(agreed) > 0.66


def test_a_draft_model_reads_few_bits_and_still_mostly_agrees_with_itself():
    folder = fetch_model(SMOL, lambda _: None)
    files, options = ModelFiles("transformers", folder), LoadOptions(cpu=True, draft_model=SMOL)
    backend, tokenizer = load_backend(files, options, ())
    add_draft(backend, tokenizer, files, options)
    tokens, draft = tokenizer.encode(" ".join(PROSE_TASKS)), backend.draft_model
    exact, drafted = (each.forward([BatchItem(each.open(), tokens, len(tokens))])[0] for each in (backend, draft))
    assert "int5" in draft.description and isinstance(draft._network._head, ShortlistMatrix)
    assert np.mean(exact.argmax(1) == drafted.argmax(1)) > 0.75


def test_when_memory_is_short_no_self_draft_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("modules.backends.tuned.free_on", lambda _: 10**8)
    with speculating(tmp_path, "llama", "self-draft") as model:
        assert model.backend.speculates
        assert model.backend.self_draft is None


def test_a_draft_that_cannot_serve_is_refused_by_name(tmp_path):
    model = random_transformer(tmp_path / "model")
    for name, draft, cause in [
        (model, tmp_path / "absent", "absent cannot be used: there is no such file"),
        (random_transformer(tmp_path / "mamba", "mamba"), model, "cannot verify draft tokens"),
        ("http://127.0.0.1:1/v1", model, "--draft-model does not apply to a remote server"),
    ]:
        with pytest.raises(ModelError, match=cause):
            load_model(name, cpu=True, draft_model=draft)


def test_a_latency_spike_does_not_hide_that_more_rows_are_cheap():
    costs = LatencyModel(kept=3, lifetime=200)
    for rows, seconds in 2 * [(1, 0.050), (3, 0.052), (4, 0.094), (6, 0.060), (8, 0.088)]:
        costs.record(0, 100, rows, seconds)
    assert costs.curve(1, 100).measured == {1: 0.050, 3: 0.052, 4: 0.060, 6: 0.060, 8: 0.088}
