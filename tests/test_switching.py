"""Loading one model after another: their options, the API's routes, and memory."""

import logging

import httpx
import psutil
import pytest

from modules.checkpoints import sizes
from modules.errors import ModelError
from modules.loader import load_model
from modules.management.catalogue import Catalogue
from modules.management.launcher import Launcher
from modules.store import open_store
from tests.servers import ServerProcess, serving, serving_flags
from tests.small_models import random_adapter, random_rwkv, random_transformer


@pytest.fixture
def launch(tmp_path):
    """Starts anew, as the server would with these flags, and gives a function that describes a model once loaded."""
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
        monkeypatch.setattr(sizes, "room_for_weights", lambda _, room=size * share: room)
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
        api = httpx.Client(base_url=f"{server.url}/v1", timeout=120)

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
        api = httpx.Client(base_url=f"{server.url}/v1", timeout=300)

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
