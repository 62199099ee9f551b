import http.client
import json
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import httpx2
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from openai import OpenAI
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from modules.backends.contract import Backend
from modules.text_generation import generate_reply
from tests.scripted import eventually, job_count, scripted
from tests.servers import ROOT, serving


@contextmanager
def requesting(url, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)) as connection:
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"} | headers)
        with connection.getresponse() as response:
            yield response


def status(url, path="/config", **headers):
    with requesting(url, "GET", path, **headers) as response:
        return response.status


def example(name, server):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, server.url], text=True, timeout=120)


@pytest.fixture(scope="module")
def client(smol_server):
    with closing(Client(smol_server.url, verbose=False)) as client:
        yield client


def test_the_blocking_example(smol_server):
    assert example("api_blocking.py", smol_server) == " Paris\n"


def test_the_streaming_example(smol_server):
    text = example("api_streaming.py", smol_server)
    assert text.count("\n2.") == text.count("\n3.") == 1
    assert "\n4" not in text


def test_the_tool_loop_example(smol_server):
    assert example("tool_loop.py", smol_server).endswith("Observation: 1427203\nAnswer: 1427203\n")


def test_textgen_streams_the_same_reply_as_python(client, smol, smol_server):
    params = {"seed": 3, "max_new_tokens": 16}
    expected = generate_reply(smol, "The sea", **params).result().text
    texts = list(client.submit("The sea", params | {"for_another_server": 1}, api_name="/textgen"))
    assert texts[-1] == expected
    assert len(set(texts)) > 4
    assert all(expected.startswith(text) for text in texts)
    assert set(client.submit("The sea", params | {"stream": False}, api_name="/textgen")) <= {"", expected}
    assert "for_another_server" in smol_server.log


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("a", {"custom_stopping_strings": '"open'}, "custom_stopping_strings: the quote"),
        ("a", {"temperature": 9}, "temperature should be"),
        ("a", {"preset": "../x"}, "no preset named"),
        ("a", "not an object", "params as an object"),
        pytest.param("word " * 9000, {}, "context of 8,192", id="too long"),
    ],
)
def test_bad_input_gets_its_cause_and_no_traceback(client, smol_server, prompt, params, cause):
    with pytest.raises(AppError, match=cause):
        client.predict(prompt, params, api_name="/textgen")
    assert "Traceback" not in smol_server.log


def test_a_request_that_arrives_early_waits_for_the_model(tmp_path):
    loaded = threading.Event()
    with scripted("ok") as model, serving(lambda report: loaded.wait() and model, tmp_path) as server:
        job = Client(server.url, verbose=False).submit("a", {}, api_name="/textgen")
        eventually(job.outputs)
        time.sleep(0.5)
        assert not job.done()
        assert len(job.outputs()) < 20  # it waits, and does not spin
        loaded.set()
        eventually(job.done)
        assert job.outputs()[-1] == "ok"


@pytest.mark.parametrize(
    ("prompt", "params"),
    [("a", {}), ("a", {"stream": False}), pytest.param("a" * Backend.prefill_chunk * 2000, {}, id="prefill")],
)
def test_a_disconnect_ends_that_request_alone(prompt, params, tmp_path):
    with scripted(*"x" * 5000, delay=0.01) as model, serving(model, tmp_path) as server:
        other = generate_reply(model, "b", max_new_tokens=5000)
        data = {"data": [prompt, params | {"max_new_tokens": 5000}]}
        with requesting(server.url, "POST", "/gradio_api/call/textgen", data) as response:
            event = json.load(response)["event_id"]
        with requesting(server.url, "GET", f"/gradio_api/call/textgen/{event}") as response:
            assert response.readline() == b"event: generating\n"
            eventually(lambda: job_count(model) == 2)
        eventually(lambda: job_count(model) == 1, 3)
        other.cancel()
        assert other.result().finish_reason == "cancelled"


def test_cancelling_one_of_a_clients_jobs_leaves_the_other(tmp_path):
    with scripted(*"x" * 5000, delay=0.005) as model, serving(model, tmp_path) as server:
        client = Client(server.url, verbose=False)
        cancelled, kept = (client.submit("a", {"max_new_tokens": n}, api_name="/textgen") for n in (5000, 300))
        eventually(lambda: cancelled.outputs() and kept.outputs())
        cancelled.cancel()
        eventually(kept.done)
        assert kept.outputs()[-1] == "x" * 300
        eventually(lambda: job_count(model) == 0, 3)


def test_an_error_in_the_model_reaches_the_client(tmp_path):
    with scripted("a", "b", RuntimeError("out of ink")) as model, serving(model, tmp_path) as server:
        client = Client(server.url, verbose=False)
        with pytest.raises(AppError, match="out of ink"):
            client.predict("a", {}, api_name="/textgen")
        assert client.predict("a", {"max_new_tokens": 2}, api_name="/textgen") == "ab"


def test_only_our_own_host_and_origin_are_answered(smol_server):
    url, port = smol_server.url, urlsplit(smol_server.url).port
    assert url.startswith("http://127.0.0.1:")
    assert [status(url), status(url, Host=f"localhost:{port}"), status(url, Origin=url)] == [200] * 3
    for host in ("stranger.example", "localhost.stranger.example", "", "[", "192.0.2.1"):
        assert status(url, Host=host) == 403
    for origin in ("http://stranger.example", "null", "http://127.0.0.1:1"):
        assert status(url, Origin=origin) == 403
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{port}/gradio_api/stream/x", origin="http://stranger.example")


def test_no_user_data_is_served_and_no_url_is_fetched(tmp_path):
    with scripted() as model, serving(model, tmp_path) as server:
        assert status(server.url, f"/gradio_api/file={tmp_path / 'tokenloom.sqlite3'}") == 403
        for route in ("file=", "file/", "proxy="):
            with requesting(server.url, "GET", f"/gradio_api/{route}{server.url}/config") as response:
                assert response.read() == b"This server does not fetch URLs."


def test_a_stream_is_kept_alive_through_a_long_prefill(tmp_path, monkeypatch):
    monkeypatch.setattr("modules.api.request_tracker.KEEP_ALIVE_SECONDS", 0.05)
    body = {"prompt": "a" * Backend.prefill_chunk * 20, "stream": True}
    with scripted("ok", delay=0.02) as model, serving(model, tmp_path) as server:
        lines = httpx2.post(f"{server.url}/v1/completions", json=body, trust_env=False).text.split("\n\n")
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
        assert "".join(chunk.choices[0].text for chunk in client.completions.create(model="any", **body)) == "ok"
        assert client.completions.create(model="any", prompt=body["prompt"]).choices[0].text == "ok"
    shares = [int(line.removeprefix(": prefill ")[:-1]) for line in lines if line.startswith(": prefill")]
    assert len(set(shares)) > 2 and shares == sorted(shares) and lines[0].startswith(":")
