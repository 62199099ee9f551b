import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2
import psutil
import pytest

from modules.backends.load_errors import DraftError
from modules.core.load_options import LoadOptions
from modules.core.messages import Chat
from modules.core.openai_messages import from_openai
from modules.errors import ContextError, InputError, ModelError
from modules.loader import load_model
from modules.models.remote.llama_server import LlamaServer
from modules.models.remote.model import RemoteModel
from modules.text_generation import generate_reply
from modules.weights.download import hub
from modules.weights.download.hub import fetch_model
from tests.gguf_files import convert
from tests.scripted import eventually
from tests.servers import ROOT, serving
from tests.small_models import SMOL
from tests.test_openai import TOOLS

PROMPT = "The capital of France is"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
GREEDY = {"temperature": 0, "max_new_tokens": 10}
SMALL = {"loader": "llama.cpp", "cpu": True, "ctx_size": 256, "threads": 1}
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    path = convert(fetch_model(SMOL, lambda _: None), tmp_path_factory.mktemp("gguf") / "smol.gguf")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def llama(gguf_file):
    # The thread that loads it ends, as the server's does.
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(load_model, "smol", model_dir=gguf_file.parent, gpu_layers=0, **SMALL).result()
    with model:
        yield model


def servers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return {child for child in children if is_alive(child) and child.name() == "llama-server"}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_llama_cpp
def test_llama_cpp_agrees_with_the_checkpoint(llama, smol):
    assert llama.description.startswith("remote llama.cpp")
    assert llama.context_size == 256
    here = generate_reply(smol, PROMPT, logprobs=2, **GREEDY).result()
    for prompt in (PROMPT, smol.tokenizer.encode(PROMPT)):
        there = generate_reply(llama, prompt, logprobs=2, **GREEDY).result()
        assert (there.text, there.finish_reason) == (here.text, "length")
        assert (there.prompt_tokens, there.completion_tokens) == (5, 10)
        assert [(each.id, len(each.top)) for each in there.logprobs] == [(each.id, 2) for each in here.logprobs]
        assert there.logprobs[0].logprob == pytest.approx(here.logprobs[0].logprob, abs=0.05)
    assert there.cached_tokens > 0


@needs_llama_cpp
def test_llama_cpp_chats_stops_and_continues(llama):
    reply = generate_reply(llama, Chat(from_openai([QUESTION])), stop="ris", **GREEDY).result()
    assert (reply.text, reply.stop_string) == ("The capital of France is Pa", "ris")
    assert reply.prompt_tokens > 10
    begun = Chat(from_openai([QUESTION, {"role": "assistant", "content": "The capital of"}]), continues=True)
    assert generate_reply(llama, begun, **GREEDY).result().text.startswith(" France is Paris")
    assert (
        generate_reply(llama, Chat(from_openai([QUESTION])), forced_prefix="Well,", **GREEDY)
        .result()
        .text.count("Well")
        == 1
    )
    assert generate_reply(llama, "", **GREEDY).result().completion_tokens


@needs_llama_cpp
@pytest.mark.parametrize("prompt", [PROMPT, Chat(from_openai([QUESTION]))], ids=["text", "chat"])
def test_llama_cpp_honours_constraints_and_bans(llama, prompt):
    def write(**settings):
        return generate_reply(llama, prompt, **GREEDY | settings).result().text

    assert write(choices=['a"\n\\é']) == 'a"\n\\é'
    assert write(grammar_string='root ::= "x" [0-9]')[0] == "x"
    assert json.loads(write(json_schema={"enum": [17]})) == 17
    assert " Paris" not in write(custom_token_bans=[7042])
    with pytest.raises(InputError, match="grammar_string"):
        write(grammar_string="root ::= (")


@needs_llama_cpp
def test_llama_cpp_repeats_a_seed_and_varies_choices(llama):
    def write(**settings):
        replies = generate_reply(llama, PROMPT, temperature=2, max_new_tokens=6, seed=2**64 - 1, **settings)
        return {reply.text for reply in replies if reply.finish_reason}

    assert len(write(n=3, dry_multiplier=1, dry_sequence_breakers=[], xtc_probability=0.5, typical_p=0.99)) == 3
    assert write(top_k=5) == write(top_k=5)


@needs_llama_cpp
def test_existing_clients_work_on_top_of_llama_cpp(llama, tmp_path):
    with serving(llama, tmp_path, tab=None) as server:

        def post(route, **body):
            return httpx2.post(f"{server.url}/v1/{route}", json=body | {"temperature": 0}, timeout=120)

        text = "The quick brown fox jumps over the lazy dog. " * 10
        assert post("internal/token-count", text=text).json() == {"length": 101}
        for limit, dropped in [(110, 0), (52, 51)]:
            usage = post("completions", prompt=text, truncation_length=limit, max_tokens=2).json()["usage"]
            assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["dropped_tokens"]) == (
                101 - dropped,
                dropped,
            )
        refused = post("completions", prompt=text * 9, stream=True)
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")

        empty = post("chat/completions", messages=[QUESTION, {"role": "assistant", "content": ""}], continue_=True)
        assert empty.json()["choices"][0]["message"]["content"] == "The capital of France is Paris."
        called = post("chat/completions", messages=[QUESTION], tools=TOOLS[:1], tool_choice="required", stop=":")
        [call] = called.json()["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]).keys() == {"city"}


@needs_llama_cpp
def test_what_llama_cpp_cannot_do_is_said(llama):
    with pytest.raises(ContextError, match="256"):
        generate_reply(llama, "a " * 300).result()
    with pytest.raises(InputError, match="tools"):
        generate_reply(llama, Chat(from_openai([QUESTION]), [{"type": "function", "function": {"name": "clock"}}]))


@needs_llama_cpp
def test_the_child_is_private_and_ends_with_the_model(gguf_file):
    others = servers()
    with load_model(gguf_file, extra_flags="--alias 'a b; c' --host localhost", gpu_layers=3, **SMALL):
        [child] = servers() - others
        command = child.cmdline()
        assert "--ctx-size|256|--threads|1|--gpu-layers|3" in "|".join(command)
        assert "a b; c" in command
        assert "api-key" not in "".join(command)
        assert command[-4:-1] == ["--host", "127.0.0.1", "--port"]
        url = f"http://127.0.0.1:{command[-1]}/v1/completions"
        assert httpx2.post(url, json={"prompt": "a"}, trust_env=False).status_code == 401
    assert not is_alive(child)


@needs_llama_cpp
def test_a_crash_keeps_the_partial_reply_and_the_next_one_works(gguf_file):
    others = servers()
    with load_model(gguf_file, **SMALL) as model:
        generation = generate_reply(model, PROMPT, ban_eos_token=True, temperature=0)
        replies = [next(generation)]
        [child] = servers() - others
        watchdog = child.parent()
        child.kill()
        with pytest.raises(ModelError, match="broke off"):
            replies.extend(generation)
        assert replies[-1].text.startswith(" Paris")
        eventually(lambda: not is_alive(watchdog))
        assert generate_reply(model, PROMPT, **GREEDY).result().text.startswith(" Paris")


@needs_llama_cpp
@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_the_child_never_outlives_us(gguf_file, ending):
    code = f"import os, modules.loader as m; model = m.load_model({str(gguf_file)!r}, **{SMALL}); input('up'); {ending}"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.read(2) == b"up"
        [child] = servers(run.pid)
        run.communicate(b"\n")
    eventually(lambda: not is_alive(child), 3)


@needs_llama_cpp
def test_a_failed_start_gives_the_cause(gguf_file, tmp_path):
    with gguf_file.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(5_000_000))
    for path, flags, cause in [
        (tmp_path / "cut.gguf", None, "damaged or incomplete"),
        (gguf_file, "--no-such-flag", "invalid argument: --no-such-flag"),
        (gguf_file, "--alias 'open", "--extra-flags"),
    ]:
        with pytest.raises(ModelError, match=cause) as caught:
            load_model(path, extra_flags=flags, **SMALL)
        assert "\n" not in str(caught.value)


def test_a_file_on_the_hub_is_fetched_and_checked(tmp_path, monkeypatch):
    asked = []
    (tmp_path / "page.gguf").write_text("<html>")
    monkeypatch.setattr(hub, "fetch_file", lambda *names: asked.append(names[:2]) or tmp_path / "page.gguf")
    with pytest.raises(ModelError, match="not a GGUF file"):
        load_model("us/model/q4/page.gguf")
    with pytest.raises(ModelError, match="no such file"):
        load_model("absent.gguf")
    assert asked == [("us/model", "q4/page.gguf")]


@pytest.mark.parametrize("path", ["tuned", "general"])
def test_our_engine_runs_the_file_as_it_runs_the_checkpoint(path, gguf_file, smol):
    with load_model(gguf_file, cpu=True, general_path=path == "general", no_speculation=True) as model:
        assert (model.path, model.tokenizer.chat_template) == (path, smol.tokenizer.chat_template)
        for prompt in (PROMPT, [QUESTION]):
            there, here = (generate_reply(each, prompt, **GREEDY).result() for each in (model, smol))
            assert (there.text, there.prompt_tokens) == (here.text, here.prompt_tokens)


@needs_llama_cpp
def test_llama_server_takes_a_replacement_template_and_no_draft(gguf_file, caplog):
    program, options = shutil.which("llama-server"), LoadOptions(**SMALL, weights="int8")
    with pytest.raises(DraftError, match="--loader tokenloom"):
        LlamaServer(program, gguf_file, replace(options, draft_model="small"))
    child = LlamaServer(program, gguf_file, options, "{% for each in messages %}é\n{{ each.content }}{% endfor %}")
    assert "llama-server runs smol.gguf: --loader asks for it. It does not use --weights." in caplog.text
    with RemoteModel("smol", child.address, options, child):
        url, key = f"{child.address.root}/apply-template", {"Authorization": f"Bearer {child._key}"}
        answer = httpx2.post(url, json={"messages": [QUESTION]}, headers=key, trust_env=False)
    assert answer.json()["prompt"] == f"é\n{QUESTION['content']}"


@needs_llama_cpp
def test_llama_cpps_router_serves_the_model_that_is_named(gguf_file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "--models-dir", gguf_file.parent, "--port", str(port), "--ctx-size", "256"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as router:
        try:
            eventually(
                lambda: any(each.status == "LISTEN" for each in psutil.Process(router.pid).net_connections()), 60
            )
            with load_model(f"http://127.0.0.1:{port}/v1", remote_model="smol") as model:
                assert (model.context_size, len(model.encode(PROMPT))) == (256, 5)
                assert generate_reply(model, PROMPT, **GREEDY).result().text.startswith(" Paris")
        finally:
            router.terminate()
