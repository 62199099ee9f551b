"""One client does not harm the others."""

import json
import signal
import threading
import tracemalloc
from contextlib import ExitStack
from random import Random

import httpx2
import pytest

from modules.core.limits import MOST_JOBS
from modules.engine.scheduler import RUNNING_JOBS
from modules.errors import ModelError
from modules.loader import load_model
from modules.models import context_window as context
from modules.models.context_window import encode_text
from modules.models.remote import connection
from modules.text_generation import generate_reply
from modules.ui.shared import markdown as rendering
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from tests.clients import posting
from tests.mock_server import HANG, mock_server, text
from tests.scripted import eventually, job_count, scripted
from tests.servers import ServerProcess, serving, workspace_for
from tests.small_models import sentencepiece_tokenizer
from tests.test_chat import say
from tests.test_remote import LLAMA, failure, remote

ENDLESS = {"max_new_tokens": 10**6, "ban_eos_token": True}


def test_a_short_request_does_not_wait_for_one_with_many_replies(tmp_path):
    with scripted() as model, serving(model, tmp_path, tab=None) as server:
        with posting(server.url, "/v1/completions", {"prompt": ["a"] * MOST_JOBS, **ENDLESS}):
            eventually(lambda: job_count(model) == MOST_JOBS)
            assert httpx2.post(f"{server.url}/v1/completions", json={"prompt": "b"}, timeout=20).is_success
            assert job_count(model) == MOST_JOBS


def test_the_page_goes_before_any_number_of_requests(tmp_path):
    with scripted("ok") as model, workspace_for(model, tmp_path) as workspace:
        others = [generate_reply(model, "a", **ENDLESS, stream=False) for _ in range(RUNNING_JOBS + 4)]
        chat, replies = workspace.chats.create("Assistant"), []
        thread = threading.Thread(target=lambda: replies.append(say(workspace, chat, "Hi").text), daemon=True)
        thread.start()
        thread.join(20)
        assert (replies, job_count(model)) == (["ok"], len(others))


def test_one_request_takes_no_more_than_llama_cpps_slots():
    with mock_server(LLAMA) as server:
        server.pages["/props?model=one"], server.script = {"total_slots": 2}, [text("a"), HANG]
        with load_model(server.url) as model:
            many, one = generate_reply(model, "many", n=8), generate_reply(model, "one")
            next(many), next(many), next(one)
            assert sorted(request["prompt"] for request in server.requests) == ["many", "many", "one"]


def test_a_stream_that_nobody_reads_costs_no_more_than_its_tokens(tmp_path):
    request = {"prompt": "a", "max_tokens": 4000, "logprobs": 0, "stream": True, "model": "x"}
    with scripted(*["x" * 2000] * 4000) as model, serving(model, tmp_path, tab=None) as server:
        tracemalloc.start()
        try:
            with httpx2.stream("POST", f"{server.url}/v1/completions", json=request | {"max_tokens": 1500}) as stream:
                eventually(lambda: model.backend.passes >= 1500 and not job_count(model), 60)
                held = tracemalloc.get_traced_memory()[0]
                tracemalloc.stop()
                chunks = [json.loads(line[6:])["choices"][0] for line in stream.iter_lines() if "{" in line]
        finally:
            tracemalloc.stop()
    assert held < 600_000_000  # a copy of the text for each token would be 2 GB
    assert "".join(chunk["text"] for chunk in chunks) == "x" * 2000 * 1500
    assert sum(len(chunk["logprobs"]["tokens"]) for chunk in chunks) == 1500


@pytest.mark.parametrize("script", [[b"x" * 600] * 4, [b"data: " + b"x" * 2000]])
def test_a_remote_server_cannot_fill_the_memory_with_one_line(script, monkeypatch):
    with remote(script=[*script, HANG]) as (_, model):
        monkeypatch.setattr(connection, "LARGEST_REMOTE_ANSWER", 1000)
        assert "in one piece" in failure(model, ModelError)[1]


def test_a_long_text_is_encoded_in_stretches_to_the_same_tokens(real_model, monkeypatch):
    monkeypatch.setattr(context, "STRETCH", 1500)
    words = ["the", " ", "  ", "\n\n", "it's", "水獭", "。", "🦉", "12345", "<|im_end|>", "a" * 90, ", ", "_x"]
    whole = "".join(Random(0).choices(words, k=6000))
    for tokenizer in (real_model.tokenizer, TransformersTokenizer(sentencepiece_tokenizer())):
        expected, lengths, encode = tokenizer.encode(whole), [], tokenizer.encode
        with monkeypatch.context() as patch:
            patch.setattr(tokenizer, "encode", lambda part, e=encode, seen=lengths: seen.append(len(part)) or e(part))
            assert encode_text(tokenizer, whole) == expected
        assert max(lengths) < len(whole) / 3


def test_token_counts_that_wait_for_a_load_hold_no_thread_and_no_exit(tmp_path):
    with mock_server() as slow, ExitStack() as stack:
        slow.refusals = [(503, {})] * 10_000
        server = stack.enter_context(ServerProcess(tmp_path / "data", "--model", slow.url))
        server.wait_until_up()
        for _ in range(40):
            stack.enter_context(posting(server.url, "/v1/internal/token-count", {"text": "a"}))
        assert httpx2.post(f"{server.url}/page/attachment?name=a.txt", content=b"hi", timeout=20).json()["text"] == "hi"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(15) == 0


def test_a_frame_highlights_only_the_end_of_a_growing_block_of_code(monkeypatch):
    code, renderer = "".join(f"value_{line} = compute({line})\n" for line in range(1000)), rendering.Renderer()
    assert renderer.growing(f"```python\n{code}") == renderer.reply(f"```python\n{code}")
    seen, highlight = [], rendering.highlight
    monkeypatch.setattr(rendering, "highlight", lambda part, *rest: seen.append(part) or highlight(part, *rest))
    renderer.growing(f"```python\n{code}more")
    assert 0 < sum(map(len, seen)) < len(code) / 10
