import gc
import threading

import numpy as np
import pytest

from modules.backends.contract import Backend
from modules.engine.scheduler import RUNNING_JOBS
from modules.errors import InputError, ModelError
from modules.text_generation import generate_reply
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from tests.scripted import eventually, job_count, last_prompt, scripted
from tests.small_models import sentencepiece_tokenizer

ENDLESS = ["x"] * 5000


def test_leaving_the_loop_cancels_the_job():
    with scripted(*ENDLESS, delay=0.005) as model:
        for reply in generate_reply(model, "a", max_new_tokens=5000):
            if reply.completion_tokens == 3:
                break
        eventually(lambda: job_count(model) == 0, 2)
        assert model.backend.passes < 100


def test_a_reader_that_stalls_holds_nobody_up():
    with scripted("a", "b", "c") as model:
        stalled = generate_reply(model, "one")
        assert next(stalled).text == "a"
        assert generate_reply(model, "two").result().text == "abc"
        assert stalled.result().text == "abc"


def test_cancel_ends_one_job_alone():
    with scripted(*"x" * 100, delay=0.002) as model:
        first, second = generate_reply(model, "one"), generate_reply(model, "two")
        next(first)
        first.cancel()
        assert first.result().finish_reason == "cancelled"
        assert second.result().text == "x" * 100


def test_cancel_interrupts_a_long_prompt():
    with scripted("a", delay=0.02) as model:
        generation = generate_reply(model, "p" * Backend.prefill_chunk * 200)
        eventually(lambda: model.backend.passes)
        generation.cancel()
        reply = generation.result()
    assert (reply.text, reply.finish_reason) == ("", "cancelled")
    assert model.backend.passes < 50


def test_a_queued_job_can_be_cancelled_without_running():
    with scripted(*ENDLESS, delay=0.0001) as model:
        # As one request, they would have to give a place to the next.
        running = [generate_reply(model, "a", max_new_tokens=5000) for _ in range(RUNNING_JOBS)]
        queued = generate_reply(model, "queued")
        next(running[-1])
        queued.cancel()
        assert queued.result().finish_reason == "cancelled"
        assert len(model.backend.prompts) == RUNNING_JOBS


def test_an_error_reaches_the_caller_after_the_partial_reply():
    with scripted("a", "b#", RuntimeError("out of ink")) as model:
        replies = []
        with pytest.raises(ModelError, match="out of ink"):
            for reply in generate_reply(model, "p", stop="##"):
                replies.append(reply)
        assert (replies[-1].text, replies[-1].finish_reason) == ("ab#", "error")
        assert generate_reply(model, "p", max_new_tokens=1).result().text == "a"
    assert job_count(model) == 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_an_error(value):
    with scripted(np.array([0, value])) as model, pytest.raises(ModelError, match="not a number"):
        generate_reply(model, "p").result()


def test_closing_the_model_ends_its_jobs():
    model = scripted(*ENDLESS, delay=0.005)
    generation = generate_reply(model, "p", max_new_tokens=5000)
    model.close()
    assert generation.result().finish_reason == "cancelled"
    with pytest.raises(ModelError, match="closed"):
        generate_reply(model, "p")


def test_a_model_lives_while_it_writes_and_no_longer():
    gc.collect()
    before = threading.active_count()
    assert generate_reply(scripted("a", "b", delay=0.01), "p").result().text == "ab"
    gc.collect()
    assert threading.active_count() <= before


def test_several_prompts_each_get_a_final_reply(real_model):
    prompts, settings = ["The sea", "My dog"], {"max_new_tokens": 6, "seed": 1}
    together = {reply.index: reply.text for reply in generate_reply(real_model, prompts, stream=False, **settings)}
    assert [together[0], together[1]] == [generate_reply(real_model, p, **settings).result().text for p in prompts]


def test_there_is_always_a_final_reply(real_model):
    [reply] = generate_reply(real_model, "p", max_new_tokens=0)
    assert (reply.text, reply.finish_reason) == ("", "length")
    assert generate_reply(real_model, "", max_new_tokens=2).result().prompt_tokens == 1


def test_the_reply_budget_shrinks_before_the_prompt_does():
    with scripted(*ENDLESS, context_size=128) as model:
        reply = generate_reply(model, "p" * 30, max_new_tokens=128, truncation_length=128).result()
    assert (reply.prompt_tokens, reply.completion_tokens, reply.dropped_tokens) == (30, 98, 0)


def test_a_prompt_that_cannot_fit_is_refused_unless_it_may_be_cut():
    with scripted("a", context_size=128) as model:
        with pytest.raises(InputError, match=r"500 tokens.* 128 .*truncation_length"):
            generate_reply(model, "p" * 500)
        reply = generate_reply(model, "p" * 497 + "end", truncation_length=2048, max_new_tokens=28).result()
    assert reply.dropped_tokens == 400
    assert last_prompt(model) == "p" * 97 + "end"


@pytest.mark.parametrize(
    ("prompt", "settings", "starts"),
    [
        ("hi", {}, 1),
        ("<s>hi", {}, 1),
        ("<s><s>hi", {}, 1),
        ("", {}, 1),
        ("hi " * 50, {"truncation_length": 16}, 1),
        ("hi", {"add_bos_token": False}, 0),
    ],
)
def test_a_prompt_has_at_most_one_bos_and_no_eos(prompt, settings, starts):
    with scripted(2, tokenizer=TransformersTokenizer(sentencepiece_tokenizer())) as model:
        generate_reply(model, prompt, **settings).result()
    [tokens] = model.backend.prompts
    assert tokens.count(1) == tokens[:1].count(1) == starts
    assert 2 not in tokens


@pytest.mark.parametrize(("prompt", "cause"), [(None, "not None"), ("\ud83e", "surrogate"), ([1, 9999], "9999")])
def test_a_bad_prompt_is_refused(prompt, cause):
    with scripted() as model, pytest.raises(InputError, match=cause):
        generate_reply(model, prompt)
