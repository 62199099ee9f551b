"""The official client against a real server and a real model."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from modules.text_generation import generate_reply

COUNTING = {"model": "any", "prompt": "Counting: 0, 1, 2,", "temperature": 0}
CAPITAL = {
    "model": "any",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "time"}}]


@pytest.fixture(scope="module")
def client(smol_server):
    smol_server.wait_for("is ready")
    with openai.OpenAI(base_url=f"{smol_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_models(client):
    [model] = client.models.list()
    assert model.id == client.models.retrieve(model.id).id == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_completion_stops_and_counts(client):
    Completion.model_validate(client.completions.create(**COUNTING).to_dict())
    answer = client.completions.create(**COUNTING, stop=[", 5", "never"])
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (" 3, 4", "stop")
    usage = answer.usage
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    assert client.completions.create(**COUNTING).usage.completion_tokens == 16


def test_prompts_token_ids_n_and_seeds(client, smol):
    prompts, request = ["The sea", "My dog"], {"model": "any", "n": 2, "seed": 4, "max_tokens": 6}
    answer = client.completions.create(prompt=prompts, **request)
    texts = [choice.text for choice in answer.choices]
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert answer.usage.prompt_tokens == 4
    assert texts[2] == generate_reply(smol, "My dog", seed=4, max_new_tokens=6).result().text
    ids = [smol.tokenizer.encode(prompt) for prompt in prompts]
    streamed = [""] * 4
    for chunk in client.completions.create(prompt=ids, stream=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert client.completions.create(prompt=ids[0], echo=True, **request).choices[1].text == "The sea" + texts[1]


def test_echo_scores_a_prompt_as_generating_it_would(client):
    written = client.completions.create(**COUNTING, max_tokens=5, logprobs=2).choices[0]
    text = COUNTING["prompt"] + written.text
    scored = client.completions.create(**COUNTING | {"prompt": text}, max_tokens=0, echo=True, logprobs=2).choices[0]
    found = scored.logprobs
    assert scored.text == "".join(found.tokens) == text
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.token_logprobs[-5:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-4)
    assert [text[at:].startswith(token) for at, token in zip(found.text_offset, found.tokens, strict=True)] == [
        True
    ] * len(found.tokens)
    assert all(token in top for token, top in zip(found.tokens[1:], found.top_logprobs[1:], strict=True))


def test_logprobs_cover_exactly_the_tokens_returned(client):
    request = CAPITAL | {"logprobs": True, "top_logprobs": 2, "stop": " is Paris"}
    choice = client.chat.completions.create(**request).choices[0]
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    assert all(len(entry.top_logprobs) == 2 and math.exp(entry.logprob) <= 1 for entry in choice.logprobs.content)
    chunks = client.chat.completions.create(**request, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == choice.logprobs.content


def test_logit_bias_and_settings_by_their_own_names(client, smol_server):
    assert client.completions.create(**COUNTING, max_tokens=2, logit_bias={"17": 100}).choices[0].text == "!!"
    extra = {"custom_stopping_strings": '"5"', "preset": "Greedy", "top_k": -1, "for_vllm": 1}
    assert client.completions.create(**COUNTING, extra_body=extra).choices[0].text == " 3, 4, "
    story = {"model": "any", "prompt": "Once upon a time", "seed": 1, "extra_body": extra}
    preset, cold, hot = (client.completions.create(**story, temperature=t).choices[0].text for t in (None, 0, 5))
    assert preset == cold != hot
    assert smol_server.log.count("for_vllm") == 1


def test_a_chat_streamed_and_not(client, smol_server):
    whole = client.chat.completions.create(**CAPITAL)
    ChatCompletion.model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )

    body = CAPITAL | {"stream": True, "stream_options": {"include_usage": True}}
    raw = httpx2.post(f"{smol_server.url}/v1/chat/completions", json=body, timeout=60).text
    *events, done, end = raw.split("\n\n")
    assert (done, end, "\r" in raw) == ("data: [DONE]", "", False)
    *chunks, last = (ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert client.chat.completions.create(**CAPITAL, max_completion_tokens=2).choices[0].finish_reason == "length"


def test_response_formats(client):
    class City(BaseModel):
        is_big: bool

    assert isinstance(client.chat.completions.parse(**CAPITAL, response_format=City).choices[0].message.parsed, City)
    answer = client.chat.completions.create(**CAPITAL, response_format={"type": "json_object"}, max_tokens=6)
    assert answer.choices[0].message.content.startswith("{")


def test_a_small_model_can_be_made_to_call_a_tool_and_read_its_result(client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    request = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0}
    choice = client.chat.completions.create(**request, tool_choice=TOOLS[0]).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    with client.chat.completions.stream(**request, tool_choice="required", parallel_tool_calls=False) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name in ("weather", "time")

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Paris."}]
    assert (
        "17" in client.chat.completions.create(**request, tool_choice="none", max_tokens=40).choices[0].message.content
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 9}, "temperature"),
        ({"max_tokens": 0.5}, "max_tokens"),
        ({"stop": [7]}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"text": "x"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"regex": "("}, "regex"),
        ({"guidance_scale": 2}, "guidance_scale"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"continue_": True}, "continue_"),
    ],
)
def test_a_malformed_request_gets_a_400_that_names_the_field(client, smol_server, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**CAPITAL, stream=stream, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert "Traceback" not in smol_server.log


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"{}", b'{"prompt": "\\ud800"}', b'{"prompt": [1e9]}', b'{"prompt": [99999]}']
)
def test_a_body_that_makes_no_sense_gets_a_400(smol_server, body):
    response = httpx2.post(f"{smol_server.url}/v1/completions", content=body, timeout=60)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_many_clients_at_once_all_get_their_own_answer(client):
    def ask(number):
        return client.completions.create(
            **COUNTING | {"prompt": f"{number}, {number}, {number}, {number},"}, max_tokens=3
        )

    with ThreadPoolExecutor(24) as pool:
        assert [answer.choices[0].text for answer in pool.map(ask, range(30, 54))] == [
            ask(n).choices[0].text for n in range(30, 54)
        ]
