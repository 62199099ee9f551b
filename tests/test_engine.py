"""Batching and the prefix cache never change a reply."""

import random
import threading
from contextlib import contextmanager

import pytest
import torch

from modules.backends.drafting import attach_draft
from modules.backends.rwkv_loading import load_rwkv
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.core.settings import Settings
from modules.engine.prefix_cache import CACHED_SEQUENCES
from modules.errors import ModelError
from modules.models.local import LocalModel
from modules.text_generation import generate_reply
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from modules.weights.tokenizers.rwkv import GreedyTokenizer
from tests.scripted import eventually, job_count
from tests.servers import workspace_for
from tests.small_models import ARCHITECTURES, random_rwkv, random_transformer, sentencepiece_tokenizer

GPU_KINDS = ["gpu-llama", "gpu-rwkv7"] * torch.cuda.is_available()
SEEDED = {"seed": 0, "max_new_tokens": 6, "ban_eos_token": True, "logprobs": 0}


def reverse_vocabulary(backend, tokenizer):
    """Give a back end's tokens other ids, and return their tokenizer."""
    last, forward = int(tokenizer.ids[-1]), backend.forward

    def reversed_forward(items):
        items = [item._replace(tokens=[last - token for token in item.tokens]) for item in items]
        return [rows[:, last::-1].copy() for rows in forward(items)]

    backend.forward = reversed_forward
    pieces = {last - token: tokenizer.piece(token) for token in reversed(range(last + 1))}
    return GreedyTokenizer("bytes", pieces, frozenset(last - end for end in tokenizer.ends))


@contextmanager
def watched(folder, kind, **options):
    """A small model. `model.batches` has each pass's token counts, and `model.before` runs before each pass."""
    where, _, family = kind.rpartition("-")
    is_rwkv = family in ("rwkv4", "rwkv6", "rwkv7")
    path, load = (folder / f"{kind}.pth", load_rwkv) if is_rwkv else (folder / kind, load_transformers)
    if not path.exists():
        dtype = torch.float32 if where == "gpu" else torch.bfloat16  # a GPU computes in the checkpoint's type
        random_rwkv(path, family[-1], dtype=dtype) if is_rwkv else random_transformer(path, family, dtype)
    place = {"tuned_gpu": True, "cache_size": 0.1} if where == "gpu" else {"cpu": True, "general_path": bool(where)}
    chosen = LoadOptions(**place | {"no_speculation": True} | options)
    backend, tokenizer = load(path, chosen)
    if not is_rwkv:  # some architectures insist on their own tokenizer class
        tokenizer = TransformersTokenizer(sentencepiece_tokenizer())
    if chosen.draft_model:
        draft, _ = load(path, LoadOptions(cpu=True, weights="int8"))
        theirs = reverse_vocabulary(draft, tokenizer) if chosen.draft_model == "reversed" else tokenizer
        attach_draft(backend, tokenizer, draft, theirs)
    backend.prefill_chunk, forward = 24, backend.forward

    def watched_forward(items):
        model.before(items)
        model.batches.append([len(item.tokens) for item in items])
        model.drafted += sum(item.logit_rows - 1 for item in items if 1 < item.logit_rows == len(item.tokens))
        return forward(items)

    backend.forward = watched_forward
    with LocalModel(kind, lambda: (backend, tokenizer)) as model:
        model.backend, model.batches, model.drafted, model.before = backend, [], 0, lambda items: None
        yield model


@contextmanager
def cold(folder, kind):
    """The same model, which reuses nothing."""
    with watched(folder, kind) as model:
        backend, rewind = model.backend, model.backend.rewind
        backend.rewind = lambda cache, length: rewind(cache, 0)
        yield model


@pytest.fixture(params=["llama", "general-llama", "rwkv7", "general-rwkv7", *GPU_KINDS])
def kind(request):
    return request.param


def tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, 128) for _ in range(count)]


def ids(reply):
    return [entry.id for entry in reply.logprobs]


def write(model, prompt, **settings):
    return generate_reply(model, prompt, **SEEDED | settings).result()


def hold_first_pass(model):
    gate = threading.Event()
    model.before = lambda items: gate.wait(30)
    return gate


def test_jobs_join_and_leave_a_running_batch(tmp_path):
    with watched(tmp_path, "llama") as model:
        gate = hold_first_pass(model)
        long = generate_reply(model, tokens(3), **SEEDED | {"max_new_tokens": 12})
        short = generate_reply(model, [tokens(3, seed) for seed in (1, 2)], **SEEDED)
        gate.set()
        assert [short.result().completion_tokens, long.result().completion_tokens] == [6, 12]
    assert [1, 1, 1] in model.batches
    assert model.batches[-1] == [1]
    assert len(model.batches) == 12


def test_a_long_prompt_stalls_no_other_job(tmp_path, kind):
    with watched(tmp_path, kind) as model:
        gate = hold_first_pass(model)
        replies = generate_reply(model, [tokens(900), tokens(30, 1)], stream=False, **SEEDED)
        gate.set()
        assert [reply.index for reply in replies] == [1, 0]
    assert max(map(max, model.batches)) == 24


def test_only_new_tokens_are_computed(tmp_path, kind):
    with watched(tmp_path, kind) as model:
        chats = [tokens(100, seed) for seed in range(4)]
        replies = [write(model, chat) for chat in chats]
        assert [reply.cached_tokens for reply in replies] == [0] * 4
        for chat, reply in zip(chats, replies, strict=True):
            model.batches.clear()
            turn = chat + ids(reply) + tokens(10)
            eventually(lambda: model.cached_tokens(turn) == 105)  # noqa: B023
            assert write(model, turn).cached_tokens == 105
            assert sum(map(sum, model.batches)) == 11 + 5
            assert write(model, turn, seed=1).cached_tokens == 115  # a regenerate
            assert write(model, [*turn[:-3], 200, 201]).cached_tokens == (105 if "rwkv" in kind else 113)  # an edit


def test_jobs_that_begin_alike_prefill_the_shared_prefix_once(tmp_path, kind):
    with watched(tmp_path, kind) as model:
        list(
            generate_reply(model, [[*tokens(200), last] for last in range(130, 134)], **SEEDED | {"max_new_tokens": 1})
        )
    assert sum(map(sum, model.batches)) <= 200 + 4 * 17


def test_an_agent_goes_on_after_its_stop_without_the_stops_tokens(tmp_path, kind):
    prompt = tokens(60)
    settings = {"regex": "[a-z]{5} Observation: never", "logprobs": 0, "max_new_tokens": 40, "stop": "Observation:"}
    with watched(tmp_path, kind) as model, cold(tmp_path, kind) as fresh:
        reply = write(model, prompt, **settings)
        assert reply.stop_string == "Observation:"
        following = prompt + ids(reply)[:6] + tokens(8)
        cached = write(model, following)
        assert cached.cached_tokens == 66
        assert ids(cached) == ids(write(fresh, following))


def test_many_forced_spans_do_not_push_out_the_prompts_state(tmp_path):
    with watched(tmp_path, "rwkv7") as model:
        write(model, tokens(60), regex="([01], and ){9}", logprobs=None, max_new_tokens=99)
        assert write(model, tokens(60)).cached_tokens == 59


def test_a_real_chat_reuses_its_history_and_equals_a_cold_one(real_model, tmp_path):
    settings = Settings(temperature=0, max_new_tokens=8)
    with workspace_for(real_model, tmp_path) as workspace:
        chats, store = workspace.chats, workspace.store

        def finish(writing):
            writing.join()
            return writing.reply

        hens, other = chats.create("Tutor"), chats.create("Tutor")
        first = finish(chats.send(hens, "I have 3 hens", "", settings))
        finish(chats.send(other, "I have 4 hens", "", settings))
        for _ in range(2):
            again = finish(chats.regenerate(hens, "", settings))
            assert (again.text, again.cached_tokens) == (first.text, first.prompt_tokens - 1)
        assert finish(chats.send(hens, "How many?", "", settings)).cached_tokens >= first.prompt_tokens - 1
        assert len(store.branch(hens)) == 5


@pytest.mark.parametrize("how", ["fail", "cancel"])
def test_an_interrupted_prefill_leaves_the_prefix_cache_correct(tmp_path, kind, how):
    first = tokens(40)
    with watched(tmp_path, kind) as model, cold(tmp_path, kind) as fresh:
        write(model, first)
        model.batches.clear()
        started = threading.Event()

        def interrupt(items):
            started.wait(30)
            if len(model.batches) == 1 and how == "fail":
                raise MemoryError
            if len(model.batches) == 1:
                broken.cancel()

        model.before = interrupt
        broken = generate_reply(model, first + tokens(200, 1), **SEEDED)
        started.set()
        if how == "fail":
            with pytest.raises(ModelError, match="ran out of memory"):
                broken.result()
        else:
            assert broken.result().finish_reason == "cancelled"
        model.before = lambda items: None
        for prompt in (first + tokens(3, 2), first + tokens(100, 1)):
            assert ids(write(model, prompt)) == ids(write(fresh, prompt))


def test_a_job_that_breaks_its_batch_fails_alone(tmp_path):
    def poison(items):
        if any(250 in item.tokens for item in items):
            raise RuntimeError("poisoned")

    with watched(tmp_path, "llama") as model, cold(tmp_path, "llama") as fresh:
        model.before, finals = poison, {}
        with pytest.raises(ModelError, match="poisoned"):
            for reply in generate_reply(model, [tokens(5), [250], tokens(5, 1)], **SEEDED):
                finals[reply.index] = reply
        assert finals[1].finish_reason == "error"
        assert [ids(finals[0]), ids(finals[2])] == [ids(write(fresh, tokens(5, seed))) for seed in (0, 1)]


def test_past_the_budget_jobs_wait_and_all_come_out_right(tmp_path):
    settings = {"max_new_tokens": 90}
    with cold(tmp_path, "llama") as fresh:
        block = fresh.backend.cache_bytes(1)
        expected = [ids(write(fresh, tokens(50, seed), **settings)) for seed in range(6)]
    with watched(tmp_path, "llama", cache_size=4.5 * block / 1e9) as model:
        replies = generate_reply(model, [tokens(50, seed) for seed in range(6)], stream=False, **SEEDED | settings)
        assert [found for _, found in sorted((reply.index, ids(reply)) for reply in replies)] == expected
        assert 1 < max(map(len, model.batches)) <= 4
        assert model.context_size == 256
        with pytest.raises(ModelError, match="cache is full"):
            write(model, tokens(50), num_beams=8)
        assert ids(write(model, tokens(50), **settings)) == expected[0]


def test_every_kv_block_is_freed(tmp_path):
    with watched(tmp_path, "llama") as model:
        list(generate_reply(model, [tokens(70), tokens(130)], num_beams=3, max_new_tokens=5))
        model.backend.budget = 0
        write(model, tokens(3), max_new_tokens=0)
        eventually(lambda: not any(model.backend.cache.kv[0].ref_counts))


def test_only_so_many_conversations_stay_cached(tmp_path):
    with watched(tmp_path, "llama") as model:
        prompts = [[first, *tokens(9)] for first in range(10, 11 + CACHED_SEQUENCES)]
        for prompt in prompts:
            write(model, prompt)
        assert [write(model, prompt).cached_tokens for prompt in prompts[1::-1]] == [9, 0]


def run_random_mix(model, fresh, seed, rounds):
    generator = random.Random(seed)
    prompts, running, finished = [tokens(generator.randrange(1, 90), seed)], [], []
    for _ in range(rounds):
        base = generator.choice(prompts)
        kept = generator.choice([len(base), len(base), generator.randrange(len(base)), max(len(base) - 2, 0)])
        prompt = (base[:kept] + tokens(generator.choice([0, 1, 5, 40]), generator.random()))[:300] or [7]
        settings = SEEDED | {"seed": generator.randrange(9), "max_new_tokens": generator.randrange(1, 14)}
        settings |= generator.choice(
            [
                {},
                {"stop": list("abcdefghijklmnop")},
                {"temperature": 0, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2},
                {"regex": "[a-c]{2}forced[a-c]+", "banned_strings": ["ab", "cc"], "stop": "dba"},
                {"num_beams": 2},
            ]
        )
        running.append((prompt, settings, generate_reply(model, prompt, **settings)))
        while running and (generator.random() < 0.5 or len(running) > 5):
            prompt, settings, generation = running.pop(generator.randrange(len(running)))
            if generator.random() < 0.25:
                generation.cancel()
            finished.append((prompt, settings, reply := generation.result()))
            prompts += [prompt, prompt + ids(reply), prompt + ids(reply)[:-1]]
    finished += [(prompt, settings, generation.result()) for prompt, settings, generation in running]
    assert job_count(model) == 0
    for prompt, settings, reply in finished:
        alone = generate_reply(fresh, prompt, **settings).result()
        assert alone.cached_tokens == 0
        if reply.finish_reason != "cancelled":
            assert (ids(reply), reply.text, reply.finish_reason) == (ids(alone), alone.text, alone.finish_reason), (
                settings
            )
        elif "num_beams" not in settings and "banned_strings" not in settings:
            assert ids(reply) == ids(alone)[: len(reply.logprobs)]
    return sum(reply.cached_tokens for _, _, reply in finished)


@pytest.mark.parametrize("seed", range(3))
def test_every_reply_in_a_random_mix_equals_its_cold_solitary_run(tmp_path, kind, seed):
    tight = {"cache_size": 0.0005} if seed == 2 and "rwkv" not in kind else {}
    with watched(tmp_path, kind, **tight) as model, cold(tmp_path, kind) as fresh:
        assert run_random_mix(model, fresh, seed, rounds=50) > 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_random_mix_equals_cold_runs_in_every_architecture(tmp_path, architecture):
    with watched(tmp_path, architecture, no_speculation=False) as model, cold(tmp_path, architecture) as fresh:
        run_random_mix(model, fresh, seed=5, rounds=14)
