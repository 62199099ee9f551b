import json
import logging
import math
from contextlib import contextmanager
from queue import SimpleQueue

import httpx2
import pytest
from jsonschema import Draft202012Validator

from modules.core.messages import Chat
from modules.core.openai_messages import from_openai
from modules.core.settings import Settings
from modules.errors import BusyError, ContextError, InputError, ModelError
from modules.loader import load_model
from modules.models.model import JobRequest
from modules.models.remote import connection
from modules.models.remote.address import public_name
from modules.text_generation import generate_reply
from tests.mock_server import DROP, HANG, delta, mock_server, text
from tests.scripted import eventually
from tests.servers import ServerProcess, serving
from tests.small_models import SMOL

VLLM, SGLANG, OLLAMA, LLAMA, OTHER = "vllm", "sglang", "library", "llamacpp", "someone"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
CHAT = Chat(from_openai([QUESTION]))
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}
    for name in ("clock", "weather")
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
NESTED = r'root ::= "\u00e9" (root | [\u4e00-\u9fff])* "x"'
SCHEMA = {"type": "boolean"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}


@contextmanager
def remote(owner=OTHER, script=None, **card):
    with mock_server(owner, **card) as server, load_model(server.url) as model:
        server.script = script or server.script
        yield server, model


def sent(owner, prompt, **settings):
    with remote(owner, max_model_len=1000) as (server, model):
        generate_reply(model, prompt, **settings).result()
        return server.requests[-1]


def failure(model, kind):
    """The last reply, and the message of the error that follows it."""
    replies = []
    with pytest.raises(kind) as caught:
        replies.extend(generate_reply(model, "x", stop="END"))
    assert [reply.finish_reason for reply in replies if reply.finish_reason] == ["error"]
    return replies[-1], str(caught.value)


@pytest.mark.parametrize(
    ("owner", "name"), [(VLLM, "vLLM"), (SGLANG, "SGLang"), (OLLAMA, "Ollama"), (LLAMA, "llama.cpp"), (OTHER, "OpenAI")]
)
def test_the_server_is_recognised(owner, name):
    with remote(owner) as (server, model):
        assert model.description.startswith(f"remote {name}")
        assert (model.name, model.context_size) == (server.url, None)


def test_a_model_is_chosen_once_the_server_has_loaded():
    with mock_server(VLLM, max_model_len=99) as server:
        server.refusals = [(503, {"error": "Loading model"})]
        with load_model(server.url.removesuffix("/v1"), remote_model="two") as model:
            generate_reply(model, "x").result()
            assert (server.requests[0]["model"], model.context_size) == ("two", 99)
        with pytest.raises(ModelError, match=r"no model three.*one, two"):
            load_model(server.url, remote_model="three")
        with pytest.raises(ModelError, match="no OpenAI API"):
            load_model(f"{server.url}/wrong")


@pytest.mark.parametrize(
    ("owner", "prompt", "settings", "expected"),
    [
        (VLLM, "x", {}, {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}),
        (SGLANG, "x", {}, {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        (LLAMA, "x", {}, {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repeat_penalty": 1, "mirostat": 0}),
        (OLLAMA, "x", {"do_sample": False, "max_new_tokens": 7}, {"temperature": 0, "top_p": 1, "max_tokens": 7}),
        (VLLM, [1, 2], {"min_length": 3, "ban_eos_token": True}, {"prompt": [1, 2], "min_tokens": 3, "ignore_eos": 1}),
        (VLLM, "x", {"custom_token_bans": [5], "logit_bias": {6: 500}}, {"logit_bias": {"5": -100, "6": 100}}),
        (VLLM, "x", {"choices": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}),
        (VLLM, CHAT, {"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        (VLLM, CHAT, {"logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        (VLLM, CHAT, {"max_new_tokens": 1000, "truncation_length": 1000}, {"max_tokens": None}),
        (VLLM, Chat(from_openai([QUESTION]), thinking_budget=0), {}, {"thinking_token_budget": 0}),
        (VLLM, Chat(from_openai([QUESTION]), TOOLS), {}, {"tools": TOOLS, "tool_choice": "auto"}),
        (SGLANG, "x", {"json_schema": SCHEMA}, {"json_schema": json.dumps(SCHEMA)}),
        (SGLANG, CHAT, {"json_schema": SCHEMA}, {"response_format": FORMAT}),
        (SGLANG, "x", {"choices": ['"', "\n"]}, {"ebnf": r'root ::= "\"" | "\u000a"'}),
        (OLLAMA, CHAT, {"json_schema": SCHEMA}, {"response_format": FORMAT}),
        (
            OLLAMA,
            Chat(from_openai([QUESTION]), template_options={"enable_thinking": False}),
            {},
            {"reasoning_effort": "none"},
        ),
        (LLAMA, Chat(from_openai([QUESTION]), TOOLS, WEATHER), {}, {"tools": TOOLS[1:], "tool_choice": "required"}),
        (LLAMA, "x", {"dynamic_temperature": True, "dynatemp_high": 2}, {"temperature": 1.5, "dynatemp_range": 0.5}),
        (LLAMA, "x", {"grammar_string": NESTED}, {"grammar": NESTED}),
        (OTHER, "x", {"dry_base": 2, "repetition_penalty_range": 9, "stop": "a"}, {"top_k": None, "stop": None}),
    ],
)
def test_settings_go_by_the_servers_own_names(owner, prompt, settings, expected):
    body = sent(owner, prompt, **settings)
    assert {name: body.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("owner", "prompt", "settings", "named"),
    [
        (VLLM, "x", {"tfs": 0.5, "dry_multiplier": 1, "num_beams": 2}, "tfs, dry_multiplier, num_beams"),
        (VLLM, "x", {"repetition_penalty": 1.1, "repetition_penalty_range": 9}, "repetition_penalty_range"),
        (VLLM, "x" * 99, {"truncation_length": 10}, "truncation_length"),
        (VLLM, "x", {"forced_prefix": "a", "regex": "a+"}, "forced_prefix with regex"),
        (VLLM, [1], {"forced_prefix": "a"}, "forced_prefix"),
        (SGLANG, "x", {"grammar_string": 'start: "a"'}, "grammar_string in Lark"),
        (LLAMA, "x", {"regex": "a", "prompt_logprobs": True}, "regex, prompt_logprobs"),
        (LLAMA, "x", {"mirostat_mode": 2, "top_k": 5}, "mirostat_mode together with top_k"),
        (LLAMA, Chat(from_openai([QUESTION, {"role": "assistant", "content": "a"}])), {}, "a new turn"),
        (OLLAMA, "x", {"top_k": 5, "logit_bias": {1: 1}, "json_schema": {}}, "top_k, logit_bias, json_schema"),
        (OLLAMA, [1], {"logprobs": 0}, "a prompt of token ids, logprobs"),
        (OLLAMA, CHAT, {"forced_prefix": "a"}, "forced_prefix"),
        (LLAMA, "x", {"grammar_string": 'root ::= a root "x" | "y"\na ::= "z"?'}, "grammar_string with a rule"),
        (OLLAMA, Chat(from_openai([QUESTION]), TOOLS, "required"), {}, "tool_choice"),
        (OTHER, Chat(from_openai([QUESTION]), template_options={"a": 1}), {}, "chat_template_kwargs"),
        (OTHER, CHAT, {"forced_prefix": "a"}, "forced_prefix"),
    ],
)
def test_what_a_server_cannot_honour_is_refused_by_name(owner, prompt, settings, named):
    with remote(owner) as (server, model):
        with pytest.raises(InputError, match=f"cannot honour {named}"):
            generate_reply(model, prompt, **settings)
        assert server.requests == []


@pytest.mark.parametrize("prompt", [None, [1, "a"], "\ud800"])
def test_a_prompt_that_cannot_be_sent_is_refused(prompt):
    with remote() as (_, model), pytest.raises(InputError):
        generate_reply(model, prompt)


def test_each_choice_is_a_request_with_its_own_seed():
    with remote() as (server, model):
        assert [reply.seed for reply in generate_reply(model, "x", n=3, seed=5, stream=False)] == [5, 5, 5]
        assert len({body["seed"] for body in server.requests}) == 3
        assert not any("n" in body for body in server.requests)
        assert generate_reply(model, "x").result().seed == server.requests[-1]["seed"]


def test_a_forced_prefix_is_sent_as_prompt_and_returned_as_reply():
    with remote(VLLM) as (server, model):
        assert [generate_reply(model, p, forced_prefix="Oh. ").result().text for p in ("x", CHAT)] == ["Oh. Hi"] * 2
        assert server.requests[0]["prompt"] == "xOh. "
        assert server.requests[1]["messages"][-1] == {"role": "assistant", "content": "Oh. "}
        assert server.requests[1]["continue_final_message"]


def test_images_reasoning_tool_calls_and_usage_pass_through():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}
    script = [
        delta(reasoning_content="Let me"),
        delta(reasoning=" see."),
        delta(content="One\u2028moment."),
        delta(tool_calls=[{"index": 0, "function": {"name": "weather", "arguments": '{"city":'}}]),
        delta(tool_calls=[{"index": 1, "function": {"name": "clock"}}]),
        delta("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": ' "Oslo"}'}}]),
        {
            "choices": [],
            "usage": {"prompt_tokens": 9, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 4}},
        },
        b": ping\r\n\r\ndata: [DO",
        b"NE]\r\n\r\n",
    ]
    with remote(script=script) as (server, model):
        reply = generate_reply(model, Chat(from_openai([image]), TOOLS)).result()
        assert (server.path, server.requests[0]["messages"]) == ("/v1/chat/completions", [image])
    assert reply.text == (
        "<think>Let me see.</think>One\u2028moment."
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    )
    assert (reply.finish_reason, reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens) == (
        "stop",
        9,
        4,
        20,
    )


def test_a_stop_is_held_back_and_closes_the_request():
    with remote(script=[text("Yes."), text("\nMi"), text("ra"), text(": no"), HANG]) as (server, model):
        replies = list(generate_reply(model, "x", stop="\nMira:"))
        assert server.client_left.wait(2)
    assert "".join(reply.delta for reply in replies) == "Yes."
    assert (replies[-1].finish_reason, replies[-1].stop_string) == ("stop", "\nMira:")


def test_a_held_tail_is_released_at_the_end():
    with remote(script=[text("Yes.\nMi", "length")]) as (_, model):
        reply = generate_reply(model, "x", stop="\nMira:").result()
    assert (reply.text, reply.finish_reason) == ("Yes.\nMi", "length")


@pytest.mark.parametrize("script", [[HANG], [text("Hi"), HANG]], ids=["waiting", "streaming"])
@pytest.mark.parametrize("how", ["cancel", "close"])
def test_cancelling_closes_the_request_at_once(script, how):
    with remote(script=script) as (server, model):
        generation = generate_reply(model, "x")
        eventually(lambda: server.requests)
        before = next(generation).text if len(script) > 1 else ""
        (generation.cancel if how == "cancel" else model.close)()
        assert server.client_left.wait(2)
        assert [(reply.text, reply.finish_reason) for reply in generation] == [(before, "cancelled")]


def test_a_job_ends_exactly_once_whenever_it_is_cancelled():
    updates = SimpleQueue()
    with remote(script=[HANG]) as (_, model):
        jobs = [model.make_jobs(JobRequest("x", Settings(), index, None, updates.put)).tasks[0] for index in range(60)]
        jobs[0].cancel()
        for job, earlier in zip(jobs, [jobs[0], *jobs], strict=False):
            model.submit([job])
            earlier.cancel()
            earlier.cancel()
    jobs[-1].cancel()
    assert sorted(updates.get().index for _ in range(updates.qsize())) == list(range(60))
    with pytest.raises(ModelError, match="closed"):
        generate_reply(model, "x")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (DROP, "broke off"),
        (b"\n", "broke off"),
        (text("", "abort"), "broke off"),
        (HANG, "sent nothing for 0.5 seconds"),
        ({"error": {"message": "out of memory"}}, "failed: out of memory"),
        (b"data: <html>\n\n", "not JSON"),
        ({"choices": 7}, "cannot be read"),
    ],
)
def test_a_fault_keeps_the_partial_reply(fault, cause, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.5)
    with remote(script=[text("The E"), fault]) as (_, model):
        reply, message = failure(model, ModelError)
    assert reply.text == "The E"
    assert cause in message


@pytest.mark.parametrize(
    ("status", "body", "kind", "cause"),
    [
        (400, {"error": {"message": "top_p is odd"}}, InputError, "top_p is odd"),
        (400, {"object": "error", "message": "The maximum context length is 9."}, ContextError, "length is 9"),
        (429, {"error": "full"}, BusyError, "busy: full"),
        (500, {"detail": "oops"}, ModelError, "status 500: oops"),
    ],
)
def test_a_refusal_carries_the_servers_message(status, body, kind, cause):
    with remote() as (server, model):
        server.refusals = [(status, body)]
        assert cause in failure(model, kind)[1]


def test_a_server_that_is_down_is_named():
    with mock_server() as server:
        model = load_model(server.url)
    with model:
        assert f"{server.url} cannot be reached" in failure(model, ModelError)[1]
    with pytest.raises(ModelError, match="cannot be reached"):
        load_model(server.url)


def test_secrets_are_sent_and_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    with mock_server() as server:
        with load_model(server.url.replace("//", "//me:hunter2@")) as model:
            assert server.headers["Authorization"] == "Basic bWU6aHVudGVyMg=="
            shown = [model.name, model.description]
        server.refusals = [(401, {"error": "hunter2 is wrong"})]
        for url, key in [
            (server.url, "hunter2"),
            (server.url, "hunter2\n"),
            (f"{server.url}?key=hunter2", None),
            (server.url.replace("//", "//me:hunter2/x@"), None),
            (server.url.replace("//", "//me:hunter2?x@"), None),
        ]:
            with pytest.raises(ModelError) as caught:
                load_model(url, remote_key=key)
            shown += [str(caught.value), public_name(url)]
        assert server.headers["Authorization"] == "Bearer hunter2"
    assert "hunter2" not in "".join(shown) + caplog.text


def test_loopback_never_goes_through_a_proxy(monkeypatch):
    with mock_server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with remote() as (_, model):
            assert generate_reply(model, "x").result().text == "Hi"


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("second"), "--nowebui", "--model", SMOL, "--api-key", "k3y") as server:
        server.wait_until_up()
        with load_model(f"{server.url}/v1", remote_key="k3y") as model:
            yield model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "tfs": 0.9,
            "dry_multiplier": 1,
            "no_repeat_ngram_size": 2,
            "banned_strings": ["Paris"],
            "logit_bias": {28: 2},
        },
        {"forced_prefix": " surely ", "regex": "[A-Z][a-z]{3,8}"},
        {"temperature": 0, "stop": "ris"},
    ],
)
def test_a_second_tokenloom_generates_what_a_local_one_does(second, smol, settings):
    there, here = (
        generate_reply(model, "The capital of France is", seed=3, max_new_tokens=10, **settings).result()
        for model in (second, smol)
    )
    assert (there.text, there.finish_reason, there.stop_string) == (here.text, here.finish_reason, here.stop_string)
    assert second.description.startswith("remote Tokenloom")
    assert second.context_size == smol.context_size


def test_a_second_tokenloom_scores_prompt_and_reply(second, smol):
    there, here = (
        generate_reply(model, "A 🦉 is", temperature=0, max_new_tokens=4, logprobs=2, prompt_logprobs=True).result()
        for model in (second, smol)
    )
    assert (there.prompt_tokens, there.completion_tokens) == (here.prompt_tokens, here.completion_tokens)
    assert math.isnan(there.prompt_logprobs[0].logprob)
    for ours, theirs in zip(*(reply.prompt_logprobs[1:] + reply.logprobs for reply in (here, there)), strict=True):
        assert (theirs.piece, theirs.logprob) == (ours.piece, pytest.approx(ours.logprob))
        assert [each.piece for each in theirs.top] == [each.piece for each in ours.top]


def test_a_second_tokenloom_chats_and_calls_tools(second):
    assert "Paris" in generate_reply(second, CHAT, temperature=0, max_new_tokens=12).result().text
    reply = generate_reply(second, Chat(from_openai([QUESTION]), TOOLS, WEATHER, False), temperature=0).result()
    assert reply.text.startswith('<tool_call>\n{"name": "weather", "arguments": {')
    with pytest.raises(ContextError):
        generate_reply(second, "a " * 9000).result()


@pytest.mark.parametrize(
    ("theirs", "ours"), [("content_filter", "content_filter"), ("model_length", "length"), ("eos", "stop")]
)
def test_a_reply_that_its_server_cut_short_does_not_look_complete(theirs, ours, tmp_path):
    call = {"index": 0, "function": {"name": "clock"}}
    with remote(script=[delta(content="Hi", tool_calls=[call]), delta(theirs)]) as (_, model):
        with serving(model, tmp_path, tab=None) as server:
            request = {"messages": [QUESTION], "tools": TOOLS}
            [choice] = httpx2.post(f"{server.url}/v1/chat/completions", json=request).json()["choices"]
    assert choice["finish_reason"] == ("tool_calls" if ours == "stop" else ours)
    assert ("tool_calls" in choice["message"]) == (ours == "stop")


def test_an_emoji_whose_halves_come_in_two_chunks_is_whole():
    halves = [b'data: {"choices": [{"text": "%s"}]}\n\n' % half for half in (rb"a\ud83e", rb"\udd89 \udd89b")]
    with remote(script=[*halves, text("", "stop")]) as (_, model):
        assert generate_reply(model, "x").result().text == "a🦉 \ufffdb"


def test_llama_cpp_is_told_the_model_and_gets_the_context_size_for_a_range_of_all():
    with mock_server(LLAMA) as server:
        server.pages["/props?model=two"] = {"default_generation_settings": {"n_ctx": 512}}
        with load_model(server.url, remote_model="two") as model:
            generate_reply(model, "x", max_new_tokens=-1).result()
            assert [server.requests[-1][key] for key in ("repeat_last_n", "dry_penalty_last_n", "max_tokens")] == [
                512
            ] * 3
            server.refusals = [(200, {"tokens": [1]})]
            assert (model.encode("x"), server.requests[-1]["model"]) == ([1], "two")


def test_with_tools_and_a_schema_a_server_that_would_never_call_may_do_either(tmp_path):
    answer = {"$defs": {"Hour": {"type": "integer"}}, "type": "array", "items": {"$ref": "#/$defs/Hour"}}
    request = {"messages": [QUESTION], "tools": TOOLS, "json_schema": answer}
    call = '{"name": "clock", "arguments": {}}'
    with remote(VLLM, [delta("stop", content=call)]) as (mock, model), serving(model, tmp_path, tab=None) as server:
        [choice] = httpx2.post(f"{server.url}/v1/chat/completions", json=request).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "clock"
    allowed = Draft202012Validator(mock.requests[-1]["structured_outputs"]["json"])
    assert [allowed.is_valid(value) for value in (json.loads(call), [12], ["noon"])] == [True, True, False]
