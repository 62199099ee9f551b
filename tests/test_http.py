"""Clients that come and go, other tools' routes, and who may connect."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import numpy as np
import openai
import pytest
from gradio_client import Client
from websockets.exceptions import InvalidStatus

from modules.core.limits import JOBS_OF_A_REQUEST, MOST_JOBS
from modules.loader import load_model
from modules.model_manager.host import ModelHost
from modules.text_generation import generate_reply
from tests.clients import april_stream, posting
from tests.scripted import eventually, job_count, scripted
from tests.servers import ServerProcess, serving
from tests.small_models import random_transformer

APRIL = {"do_sample": False, "temperature": 0.72, "top_k": 0, "num_beams": 1, "penalty_alpha": 0, "length_penalty": 1}
APRIL |= {"early_stopping": False, "encoder_repetition_penalty": 1.0, "seed": -1, "truncation_length": 2048}


@pytest.mark.parametrize("stops", [r'", 5"', [", 5"]])
def test_the_april_clients(smol_server, stops):
    prompt, params = "Counting: 0, 1, 2,", APRIL | {"custom_stopping_strings": stops, "max_new_tokens": 200}
    response = httpx2.post(f"{smol_server.url}/run/textgen", json={"data": [json.dumps([prompt, params])]}, timeout=120)
    assert response.json()["data"][0] == f"{prompt} 3, 4"
    *generating, completed = april_stream(smol_server.url, prompt, params)
    assert {message["msg"] for message in generating} == {"process_generating"}
    assert (completed["msg"], completed["output"]["data"][0]) == ("process_completed", f"{prompt} 3, 4")
    [refused] = april_stream(smol_server.url, prompt, {"temperature": 9})
    assert not refused["success"]
    assert "temperature" in refused["output"]["error"]


@pytest.mark.parametrize(
    "fields", [{"stream": True}, {}, {"prompt": "a" * 500_000}, {"prompt": "a" * 500_000, "stream": True}]
)
def test_a_client_that_leaves_ends_its_job_alone(fields, tmp_path):
    with scripted(*"x" * 5000, delay=0.01) as model, serving(model, tmp_path, tab=None) as server:
        other = generate_reply(model, "b", max_new_tokens=5000)
        with posting(server.url, "/v1/completions", {"prompt": "a", "max_tokens": 5000} | fields):
            eventually(lambda: job_count(model) == 2)
        eventually(lambda: job_count(model) == 1, 2)
        for _ in april_stream(server.url, "a", {"max_new_tokens": 5000}):
            break
        eventually(lambda: job_count(model) == 1, 2)
        other.cancel()


def test_a_full_queue_answers_429_and_stop_generation_empties_it(tmp_path):
    with scripted(*"x" * 5000, delay=0.001) as model, serving(model, tmp_path, tab=None) as server:
        request = {"prompt": ["a"] * JOBS_OF_A_REQUEST, "max_tokens": 5000}
        with ExitStack() as stack:
            for _ in range(MOST_JOBS // JOBS_OF_A_REQUEST):
                stack.enter_context(posting(server.url, "/v1/completions", request))
            eventually(lambda: job_count(model) == MOST_JOBS)
            assert f"tokenloom_jobs {MOST_JOBS}.0" in httpx2.get(f"{server.url}/metrics").text
            refused = httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a"})
            assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
            httpx2.post(f"{server.url}/v1/internal/stop-generation")
            eventually(lambda: httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a"}).is_success)
        assert 'tokenloom_replies_total{finish_reason="length"} 1.0' in httpx2.get(f"{server.url}/metrics").text


def test_a_failure_in_the_middle_reaches_the_client_after_the_partial_reply(tmp_path):
    with scripted("a", "b", RuntimeError("out of ink")) as model, serving(model, tmp_path, tab=None) as server:
        client, texts = openai.OpenAI(base_url=f"{server.url}/v1", api_key="x", max_retries=0), []
        with pytest.raises(openai.APIError, match="out of ink"):
            texts.extend(
                chunk.choices[0].text for chunk in client.completions.create(model="x", prompt="p", stream=True)
            )
        assert "".join(texts) == "ab"
        with pytest.raises(openai.InternalServerError, match="out of ink"):
            client.completions.create(model="x", prompt="p")


def test_a_reply_that_an_unload_cuts_off_is_an_error(tmp_path):
    with scripted(*"x" * 5000, delay=0.01) as model, serving(model, tmp_path, tab=None) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="x", max_retries=0)
        chunks = client.completions.create(model="x", prompt="p", stream=True, max_tokens=5000)
        httpx2.post(f"{server.url}/v1/internal/model/unload")
        with pytest.raises(openai.APIError, match="unloaded"):
            list(chunks)
        assert httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a"}).status_code == 503


def test_a_remote_server_may_start_later(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    host = ModelHost(f"http://127.0.0.1:{port}/v1", lambda name, report: load_model(name))
    host.start()
    eventually(lambda: host.error)
    with scripted("ok") as model, serving(model, tmp_path, tab=None, port=port):
        eventually(lambda: not host.error)
        assert generate_reply(host.wait(threading.Event()), "p").result().text == "ok"
        host.close()


def test_health_is_up_first_and_models_once_the_model_is(tmp_path):
    loaded = threading.Event()
    with scripted("ok") as model, serving(lambda report: loaded.wait() and model, tmp_path, tab=None) as server:
        assert httpx2.get(f"{server.url}/health").json() == {"status": "ok", "model": "loading"}
        assert httpx2.get(f"{server.url}/v1/models").status_code == 503
        threading.Timer(0.3, loaded.set).start()
        assert httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a"}).json()["choices"][0]["text"] == "ok"
        assert httpx2.get(f"{server.url}/v1/models").status_code == 200
        assert "/docs" in httpx2.post(f"{server.url}/v1/embeddings").json()["error"]["message"]


def test_the_internal_routes(smol_server):
    def post(route, **body):
        return httpx2.post(f"{smol_server.url}/v1/internal/{route}", json=body, timeout=120).json()

    encoded = post("encode", text="Hello 🦉")
    assert post("decode", tokens=encoded["tokens"]) == {"text": "Hello 🦉"}
    assert post("token-count", text="Hello 🦉") == {"length": len(encoded["tokens"])}
    assert list(post("logits", prompt="The capital of France is", top_logits=3))[0] == " Paris"  # noqa: RUF015
    assert post("chat-prompt", messages=[{"role": "user", "content": "Hi"}])["prompt"].endswith(
        "Hi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert httpx2.get(f"{smol_server.url}/v1/internal/model/info").json()["model_name"].endswith("135M-Instruct")


def test_without_the_page_with_a_key_and_switching_models(tmp_path):
    for name in ("first", "second"):
        random_transformer(tmp_path / "data" / "models" / name)
    with ServerProcess(tmp_path / "data", "--model", "first", "--nowebui", "--api-key", "secret") as server:
        server.wait_for("is ready")
        server.wait_until_up()
        api = httpx2.Client(base_url=server.url, headers={"Authorization": "Bearer secret"}, timeout=60)
        assert api.get("/").status_code == 404
        assert {"first", "second"} <= set(api.get("/v1/internal/model/list").json()["model_names"])
        assert api.post("/v1/internal/model/load", json={"model_name": "../models/second"}).status_code == 400
        assert api.post("/v1/internal/model/unload").json() == "OK"
        assert "No model" in api.post("/v1/completions", json={"prompt": "a"}).text
        assert api.post("/v1/internal/model/load", json={"model_name": "second"}).json() == "OK"
        assert api.post("/v1/completions", json={"prompt": "a"}).json()["model"] == "second"


@pytest.mark.parametrize("access", [{"key": "secret"}, {"logins": [("me", "secret")]}])
def test_a_key_or_a_login_guards_everything_but_health(access, tmp_path):
    with scripted("ok") as model, serving(model, tmp_path, **access) as server:
        assert httpx2.get(f"{server.url}/health").status_code == 200
        for path in ("/", "/config", "/v1/models", "/metrics", "/docs", "/gradio_api/info"):
            for wrong in ({}, {"auth": ("me", "wrong")}, {"headers": {"Authorization": "Bearer"}}):
                assert httpx2.get(server.url + path, **wrong).status_code == 401
            for right in ({"auth": ("me", "secret")}, {"headers": {"Authorization": "Bearer secret"}}):
                assert httpx2.get(server.url + path, **right).status_code == 200
        with pytest.raises(InvalidStatus):
            next(april_stream(server.url, "a", {}))
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").models.list()
        assert Client(server.url, auth=("me", "secret"), verbose=False).predict("a", {}, api_name="/textgen") == "ok"


def test_only_the_named_origins_may_call_from_a_browser(tmp_path):
    friend = "http://friend.example"
    with scripted() as model, serving(model, tmp_path, origins=[friend], key="secret") as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = httpx2.options(f"{server.url}/v1/completions", headers=asking | {"Origin": friend})
        assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, friend)
        answer = httpx2.get(f"{server.url}/v1/models", headers={"Origin": friend, "Authorization": "Bearer secret"})
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, friend)
        assert (
            httpx2.options(
                f"{server.url}/v1/completions", headers=asking | {"Origin": "http://other.example"}
            ).status_code
            == 403
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_stop_generation_ends_does_not_look_complete(stream, tmp_path):
    with scripted(*"x" * 5000, delay=0.01) as model, serving(model, tmp_path, tab=None) as server:
        with ThreadPoolExecutor(1) as pool:
            request = {"prompt": "a", "max_tokens": 5000, "stream": stream}
            answer = pool.submit(httpx2.post, f"{server.url}/v1/completions", json=request, timeout=60)
            eventually(lambda: model.backend.passes > 3)
            httpx2.post(f"{server.url}/v1/internal/stop-generation")
        assert re.findall(r'"finish_reason":"(\w+)"', answer.result().text) == ["length"]


def test_logits_keep_parts_of_characters_apart(tmp_path):
    row = np.full(257, -1e4, np.float32)
    row[[0xE3, 0xF0, ord("a")]] = np.log([0.7, 0.2, 0.1])
    with scripted(row) as model, serving(model, tmp_path, tab=None) as server:
        answer = httpx2.post(f"{server.url}/v1/internal/logits", json={"prompt": "日本", "top_logits": 3}).json()
    assert answer == pytest.approx({"bytes:\\xe3": 0.7, "bytes:\\xf0": 0.2, "a": 0.1})


def test_other_tools_ways_of_saying_off_are_taken(tmp_path):
    off = {"adaptive_target": -0.01, "adaptive_decay": 0.9, "top_k": -1, "top_n_sigma": -1, "seed": -5}
    off |= {"repetition_penalty_range": -1, "dry_base": 0, "dry_allowed_length": 0, "smoothing_curve": 0}
    off |= {"guidance_scale": 1, "negative_prompt": "rude", "encoder_repetition_penalty": 1, "logit_bias": []}
    off |= {"json_schema": {}, "grammar": "", "custom_token_bans": "", "max_tokens": -1, "thinking_budget": -1}
    off |= {"stream_options": {"include_usage": None}, "response_format": {"type": "text", "json_schema": None}}
    with scripted(*"x" * 700) as model, serving(model, tmp_path, tab=None) as server:
        answer = httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a", **off}).json()
        assert answer["choices"][0]["text"] == "x" * 700
        chat = {"messages": [{"role": "user", "content": "a", "tool_calls": None}], **off}
        assert httpx2.post(f"{server.url}/v1/chat/completions", json=chat).is_success
        for name, value in (("adaptive_target", 0.5), ("guidance_scale", 2), ("dry_multiplier", 0.8)):
            assert (
                httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a", **off, name: value}).status_code == 400
            )


def test_too_many_prompts_are_refused_as_such(tmp_path):
    with scripted() as model, serving(model, tmp_path, tab=None) as server:
        error = httpx2.post(f"{server.url}/v1/completions", json={"prompt": ["a"] * 2049}).json()["error"]
    assert (error["message"], error["param"]) == ("prompt: it has more than 2,048 prompts.", "prompt")
