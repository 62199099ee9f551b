import math

import pytest

from modules.core.settings import Settings
from modules.errors import InputError
from modules.replies.sampler_trace import trace_samplers
from modules.text_generation import generate_reply

PROMPT = "My favourite colour is"


def test_the_trace_has_the_models_probabilities_and_names_the_sampler_that_cuts(smol):
    settings = Settings(temperature=2, top_k=8, top_p=0.7, sampler_priority=("top_k", "top_p"))
    trace = trace_samplers(smol, PROMPT, settings)
    [entry] = generate_reply(smol, PROMPT, max_new_tokens=1, logprobs=12).result().logprobs
    raw = [math.exp(each.logprob) for each in entry.top]
    assert [each.before for each in trace.candidates] == pytest.approx(raw, rel=1e-3)
    kept = next(count for count in range(1, 9) if sum(raw[:count]) >= 0.7 * sum(raw[:8]))
    assert [(cut.sampler, cut.left) for cut in trace.cuts[1:]] == [("Top-k", 8), ("Top-p", kept), ("Temperature", kept)]
    assert [each.removed_by for each in trace.candidates] == [None] * kept + ["Top-p"] * (8 - kept) + ["Top-k"] * 4
    roots = [math.sqrt(probability) for probability in raw[:kept]]
    assert [each.after for each in trace.candidates[:kept]] == pytest.approx([r / sum(roots) for r in roots], rel=1e-3)


def test_stepping_through_a_greedy_trace_writes_the_greedy_reply(real_model):
    values, written = {"temperature": 0, "presence_penalty": 2.0, "regex": "[a-z ]{1,40}"}, []
    for _ in range(4):
        trace = trace_samplers(real_model, PROMPT, Settings(**values), written)
        written += [each.token for each in trace.candidates if each.after]
    reply = generate_reply(real_model, PROMPT, max_new_tokens=4, **values).result()
    assert b"".join(map(real_model.tokenizer.piece, written)).decode() == reply.text


def test_there_is_no_token_after_a_constraint_is_met(smol):
    with pytest.raises(InputError, match="ends here"):
        trace_samplers(smol, PROMPT, Settings(choices=(" red",)), smol.tokenizer.encode(" red"))
