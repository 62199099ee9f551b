"""Loading one model after another: their options, the API's routes, and memory."""

import json
import logging
import threading

import gguf
import httpx2
import numpy as np
import psutil
import pytest

from modules.errors import ModelError
from modules.loader import load_model
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.host import ModelHost
from modules.model_manager.launcher import Launcher
from modules.storage.database import open_store
from modules.weights.checkpoints import sizes
from tests.scripted import eventually, scripted
from tests.servers import ServerProcess, serving, serving_flags
from tests.small_models import random_adapter, random_rwkv, random_transformer


@pytest.fixture
def launch(tmp_path):
    """A function that starts a launcher with flags, and returns one that loads a model and describes it."""
    store = open_store(tmp_path)
    for name in "abc":
        random_rwkv(tmp_path / f"{name}.pth", "7")

    def start(first="a", **flags):
        launcher = Launcher(store, Catalogue(tmp_path, tmp_path), None, first, {"cpu": True, **flags})

        def load(name=first, **changes):
            with launcher.load(name, lambda _: None, changes) as model:
                return f"{model.description} {model.context_size}"

        return load

    yield start
    store.close()


def test_a_draft_is_remembered_for_its_model_alone(launch, tmp_path, caplog):
    def drafted(name="a", **flags):
        return "with b.pth as its draft" in launch(**flags)(name)

    assert [drafted(), drafted(draft_model="b"), drafted(), drafted("c", draft_model="b")] == [False, True, True, False]
    assert [drafted(draft_model="None"), drafted(), drafted(draft_model="b")] == [False, False, True]
    (tmp_path / "b.pth").unlink()
    with caplog.at_level(logging.WARNING):
        assert not drafted()
    assert "Going on without it" in caplog.text


def test_a_flag_beats_what_the_page_chose_and_is_not_remembered(launch, tmp_path):
    assert launch()(ctx_size=50).endswith(" 50")
    load = launch(ctx_size=70)
    assert [load().split()[-1], load("b").split()[-1], load(ctx_size=None).split()[-1]] == ["70", "70", "None"]
    assert launch()("b", ctx_size=60).endswith(" 60")
    assert launch(ctx_size=70)(str(tmp_path / "b.pth")).endswith(" 60")
    assert launch()("c").endswith(" None")
    with pytest.raises(ModelError, match="draft"):
        launch()("b", ctx_size=80, draft_model="absent.pth")
    assert launch()("b").endswith(" 60")


def test_a_servers_key_goes_to_no_other_server_and_never_to_disk(smol, launch, tmp_path):
    with (
        serving(smol, tmp_path / "1", tab=None, key="secret") as one,
        serving(smol, tmp_path / "2", tab=None, key="secret") as two,
    ):
        load = launch(f"{one.url}/v1", remote_key="secret")
        assert "remote" in load()
        with pytest.raises(ModelError, match="key"):
            load(f"{two.url}/v1")
        assert "remote" in load(f"{two.url}/v1", remote_key="secret")
        assert "remote" in load(f"{two.url}/v1")
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("tokenloom.*"))


def test_a_model_that_is_too_large_is_refused_with_what_would_fit(tmp_path, monkeypatch):
    size = sizes.size_on_disk(folder := random_transformer(tmp_path))
    for share, advice in [(0.6, "fits with --weights int8"), (0.4, "fits with --weights int4"), (0.1, "smaller model")]:
        monkeypatch.setattr(sizes, "room_for_weights", lambda on_cpu, room=size * share: room)
        with pytest.raises(ModelError, match=f"too large.*{advice}"):
            load_model(folder, cpu=True)


def test_the_api_applies_and_removes_adapters(tmp_path):
    random_adapter(
        tmp_path / "loras" / "tone", random_transformer(tmp_path / "models" / "m"), target_modules="all-linear"
    )
    random_adapter(
        tmp_path / "loras" / "wide", random_transformer(tmp_path / "w", hidden_size=64), target_modules=["q_proj"]
    )
    with serving_flags(tmp_path, "--model", "m", "--nowebui") as server:
        api = httpx2.Client(base_url=f"{server.url}/v1", timeout=120)

        def state():
            text = api.post("/completions", json={"prompt": "a a", "temperature": 0}).json()["choices"][0]["text"]
            return api.get("/internal/model/info").json()["lora_names"], text

        plain = state()
        assert {"tone", "wide"} <= set(api.get("/internal/lora/list").json()["lora_names"])
        assert api.post("/internal/lora/load", json={"lora_names": ["tone"]}).json() == "OK"
        names, text = adapted = state()
        assert (names, plain[0]) == (["tone"], [])
        assert text != plain[1]
        for name, cause in [("wide", "was made for"), ("../loras/tone", "is not in")]:
            refused = api.post("/internal/lora/load", json={"lora_names": [name]})
            assert (refused.status_code, state()) == (400, adapted)
            assert cause in refused.text
        assert api.post("/internal/lora/unload").json() == "OK"
        assert state() == plain


def test_ten_switches_leave_memory_where_one_load_leaves_it(tmp_path):
    wide = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 4}
    size = sizes.size_on_disk(random_transformer(tmp_path / "data" / "models" / "a", **wide))
    random_transformer(tmp_path / "data" / "models" / "b", "qwen2", **wide)
    with ServerProcess(tmp_path / "data", "--model", "a", "--nowebui") as server:
        server.wait_until_up()
        api = httpx2.Client(base_url=f"{server.url}/v1", timeout=300)

        def memory_after_a_reply():
            assert api.post("/completions", json={"prompt": "a " * 50, "max_tokens": 8}).is_success
            return psutil.Process(server.process.pid).memory_info().rss

        first = memory_after_a_reply()
        for name in "ba" * 5:
            assert api.post("/internal/model/load", json={"model_name": name}).is_success
            last = memory_after_a_reply()
        assert last - first < size / 2
        api.post("/internal/model/unload")
        assert psutil.Process(server.process.pid).memory_info().rss < last - size


def test_the_memory_check_counts_what_the_weights_are_unpacked_to(tmp_path, monkeypatch):
    writer, kind = gguf.GGUFWriter(packed := tmp_path / "q4.gguf", "gpt2"), gguf.GGMLQuantizationType.Q4_0
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["a", "é"])
    writer.add_token_scores([0.5, 1.5])
    for name in ("first", "second"):
        writer.add_tensor(name, gguf.quants.quantize(np.ones((500, 1024), np.float32), kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    config = random_transformer(tmp_path / "fp8") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    for path in (packed, random_rwkv(tmp_path / "model.pth", "7"), config.parent):
        room = 1.5 * sizes.size_on_disk(path)
        monkeypatch.setattr(sizes, "room_for_weights", lambda on_cpu, room=room: room)
        with pytest.raises(ModelError, match=r"too large.*smaller model"):
            load_model(path, cpu=True, general_path=True)
    assert sizes.footprint(packed, on_cpu=True).exact == 2 * 500 * 1024 * 4


def test_the_api_keeps_the_working_model_when_another_cannot_run(tmp_path):
    for name in ("good", "unknown", "page", "hollow"):
        random_transformer(tmp_path / "models" / name)
    (tmp_path / "models" / "unknown" / "config.json").write_text('{"model_type": "from-the-future"}')
    (tmp_path / "models" / "page" / "model.safetensors").write_text("<html>")
    config = tmp_path / "models" / "hollow" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with serving_flags(tmp_path, "--model", "good", "--nowebui") as server:
        api = httpx2.Client(base_url=f"{server.url}/v1", timeout=120)
        server.host.wait(threading.Event())
        for name, cause, loads in [("unknown", "architecture", 1), ("page", "web page", 1), ("hollow", "lacks", 2)]:
            refused = api.post("/internal/model/load", json={"model_name": name})
            assert refused.is_error
            assert cause in refused.text
            assert api.post("/completions", json={"prompt": "a", "max_tokens": 1}).json()["model"] == "good"
            assert server.host.loads == loads


def test_a_load_may_follow_an_unload_at_once():
    closing, steps = threading.Event(), []
    with scripted("ok") as old, scripted("ok") as new:
        close = old.close
        old.close = lambda: (closing.wait(), close(), steps.append("freed"))
        host = ModelHost("old", lambda name, _: steps.append(name) or {"old": old, "new": new}[name])
        host.switch("old")
        host.start_switch(None)
        try:
            host.start_switch("new")
        finally:
            closing.set()
        assert host.wait(threading.Event()) is new
        assert steps == ["old", "freed", "new"]


def test_a_server_that_is_being_retried_does_not_hold_up_a_switch():
    tries, answered = [], threading.Event()
    with scripted("ok") as late, scripted("ok") as local:

        def load(name, _):
            tries.append(name)
            if len(tries) == 1:
                raise ModelError("It is down.")
            return local if name == "local" else answered.wait() and late

        closed, close = threading.Event(), late.close
        late.close = lambda: (close(), closed.set())
        (host := ModelHost("http://late.test/v1", load)).start()
        eventually(lambda: len(tries) == 2)
        try:
            host.switch("local")
        finally:
            answered.set()
        assert closed.wait(30)
        assert host.model is local


def test_a_host_and_a_port_are_a_server(tmp_path):
    with scripted("ok") as model, serving(model, tmp_path, tab=None) as server:
        port = server.url.rpartition(":")[2]
        for name in (f"localhost:{port}", f"me:secret@127.0.0.1:{port}/v1"):
            with load_model(name) as remote:
                assert remote.name == f"http://{name.removeprefix('me:secret@')}"
    with pytest.raises(ModelError, match="write http://gpu-box:8000"):
        load_model("gpu-box:8000")
    with load_model(random_transformer(tmp_path / "run:2024").name, model_dir=tmp_path, cpu=True) as local:
        assert "Llama" in local.description
