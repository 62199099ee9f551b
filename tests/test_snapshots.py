"""Prefix reuse where the cache forgets: sliding windows and hybrids, on the tuned and the general path."""

from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.backends.contract import BatchItem
from modules.backends.general import loading
from modules.backends.kv_cache.snapshots import SnapshotLimits, Snapshots, split_at_snapshots
from modules.engine.turns import turn_boundaries
from tests.families import LONG_ROPE, random_model
from tests.test_engine import cold, ids, run_random_mix, tokens, watched, write
from tests.test_families import tuned
from tests.test_transformers import TOKENS, reference_logits

START, END = 1, 2  # the tokenizer's special tokens
MODELS = [
    *((family, "tuned") for family in ("gemma3_text", "gemma4_text", "qwen3_5_text", "lfm3")),
    *((family, path) for family in ("gemma3_text", "qwen3_5_text") for path in ("general", "own cache")),
    ("lfm3", "own cache"),
]


@pytest.fixture(params=MODELS, ids=" ".join)
def opened(request, tmp_path, monkeypatch):
    """Opens a model, and the same one that reuses nothing."""
    family, path = request.param
    kind = "model" if path == "tuned" else "general-model"
    random_model(tmp_path / kind, family)
    if path == "own cache":  # as on a GPU
        monkeypatch.setattr(loading, "PagedNetwork", None)

    @contextmanager
    def opened(**options):
        with watched(tmp_path, kind, **options) as model, cold(tmp_path, kind) as fresh:
            assert (model.path == "tuned", model.backend.batches) == (path == "tuned", path != "own cache")
            yield model, fresh

    return opened


def chat(*messages):
    return [token for message in messages for token in (START, *message, END)] + [START, 9]


def test_only_what_follows_the_nearest_turn_is_computed_again(opened):
    system, history = tokens(90), [tokens(70, seed) for seed in range(1, 7)]
    prompt, turn_end = chat(system, *history), len(chat(system, *history[:-1])) - 3

    with opened() as (model, fresh):

        def reused(prompt):
            model.batches.clear()
            reply = write(model, prompt)
            assert ids(reply) == ids(write(fresh, prompt))
            assert sum(map(sum, model.batches)) == len(prompt) - reply.cached_tokens + 5
            return reply.cached_tokens

        assert reused(prompt) == 0
        assert reused(prompt) == len(prompt) - 1  # a regenerate
        assert reused([*prompt[:-1], 10, *tokens(20), END, *chat(tokens(9))]) >= len(prompt) - 3  # reasoning is dropped
        assert reused(chat(system, *history[:-1], tokens(30, 9))) >= turn_end  # an edit
        assert reused(chat(system, tokens(30, 10))) >= 91  # a side request


def test_a_text_without_turns_goes_back_to_an_interval(opened):
    with opened() as (model, fresh):
        write(model, text := tokens(900))
        for kept in (850, 500):
            reply = write(model, edited := text[:kept] + tokens(9, 1))
            assert kept - (900 - kept) / 2 - 100 < reply.cached_tokens <= kept and ids(reply) == ids(
                write(fresh, edited)
            )


def test_a_random_mix_equals_cold_runs(opened):
    with opened(no_speculation=False) as (model, fresh):
        assert run_random_mix(model, fresh, seed=3, rounds=14)


def test_a_sliding_window_frees_its_old_blocks_and_every_block_comes_back(tmp_path):
    backend = tuned(random_model(tmp_path, "gemma3_text", max_position_embeddings=8192))
    cache, (sliding, full) = backend.open(), backend.cache.kv
    for seed in range(40):
        backend.forward([BatchItem(cache, tokens(128, seed), 0)])
        assert backend.held_bytes(cache, cache.length) <= backend.cache_bytes(cache.length)
    assert (sum(full.ref_counts), sliding.window) == (80, 8) and sum(sliding.ref_counts) <= 8 + 4
    backend.free(backend.fork(cache))
    backend.free(cache)
    assert not any(full.ref_counts + sliding.ref_counts)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm3"])
def test_many_jobs_share_a_small_budget(family, tmp_path):
    random_model(tmp_path / "model", family)
    with watched(tmp_path, "model", cache_size=0.003, no_speculation=False) as model, cold(tmp_path, "model") as fresh:
        run_random_mix(model, fresh, seed=1, rounds=40)


@pytest.mark.parametrize("kind", ["model", "general-model"])
def test_longrope_switches_with_the_length_of_each_sequence(kind, tmp_path):
    folder = random_model(tmp_path / kind, "phi3", rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=64)
    with watched(tmp_path, kind, no_speculation=False) as model:
        for length in (150, 58, 150, 30):
            reply = write(model, TOKENS[:length], max_new_tokens=12)
            for count, entry in enumerate(reply.logprobs):
                expected = reference_logits(folder, TOKENS[:length] + ids(reply)[:count])[-1].log_softmax(0)[entry.id]
                assert entry.logprob == pytest.approx(float(expected), abs=1e-3)
        assert (model.path, reply.cached_tokens) == ("tuned", 0) if kind == "model" else model.path == "general"


def test_turns_end_where_a_run_of_markup_begins():
    text = [START, *tokens(50), END, 7, START, 8, *tokens(20), END, START, *tokens(3), END, START, *tokens(40), END]
    assert turn_boundaries(text, {START, END}) == [51, 75, 122]
    assert turn_boundaries(text * 9, {START, END}) == [51, *(8 * len(text) + at for at in (51, 75, 122))]


@given(st.lists(st.tuples(st.integers(1, 300), st.booleans()), max_size=40), st.integers(2, 8))
def test_snapshots_keep_to_their_limit_and_each_is_the_state_at_its_length(passes, most):
    snapshots, limits, length = Snapshots(0), SnapshotLimits(recent=4, boundaries=most), 0
    for count, is_turn in passes:
        turns = [length + count // 2] * is_turn
        snapshots.forget_before(length - limits.recent)
        snapshots.record({at: at for at in (length, *turns, length + count)}, turns, limits)
        length += count
        assert len(snapshots.boundaries) <= most and len(snapshots.all) - 1 <= limits.most_states
        assert snapshots.rewind_point(length) == length and all(at == state for at, state in snapshots.all.items())


@given(st.integers(1, 20), st.sets(st.integers(0, 20)), st.integers(0, 20))
def test_a_split_item_keeps_its_tokens_and_its_rows(count, places, rows):
    item = BatchItem(None, range(count), min(rows, count), snapshots=[7 + at for at in places if at <= count])
    parts = list(split_at_snapshots(item, 7))
    assert [token for part in parts for token in part.tokens[len(part.tokens) - part.logit_rows :]] == [*range(count)][
        count - item.logit_rows :
    ]
    assert set(item.snapshots) <= {7, *(7 + np.cumsum([len(part.tokens) for part in parts]))}
    assert all(first.tokens.stop == second.tokens.start for first, second in pairwise(parts))
