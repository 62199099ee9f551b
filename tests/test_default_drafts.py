# ruff: noqa: F811
import json
import logging
import shutil
from contextlib import closing

import pytest

from modules.backends.loading import ModelFiles
from modules.core.load_options import LoadOptions
from modules.loader import add_suggested_draft, load_model
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.downloads import Downloads
from modules.model_manager.launcher import Launcher
from modules.models.drafts import choice
from modules.models.drafts.choice import DraftChoice
from modules.models.drafts.loading import Draft, DraftedLoad
from modules.storage.database import open_store
from modules.text_generation import generate_reply
from modules.weights.download.hub import fetch
from tests.mock_hub import hub  # noqa: F401
from tests.scripted import eventually
from tests.small_models import SMOL, random_transformer
from tests.stores import LARGE, hollow_gguf, home, pull, put, tiny_draft  # noqa: F401

SMOL_SHAPE = {"block_count": 30, "embedding_length": 576}
QWEN3 = {"architecture": "qwen3", "vocabulary": 151936}


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """A function that returns the draft model on the disk and the one to download, for a GGUF of some size."""
    monkeypatch.setattr(choice, "_may_speculate", lambda *_: True)

    def run(size, room=64e9, **header):
        monkeypatch.setattr(choice, "room_for_weights", lambda _: room)
        target = hollow_gguf(tmp_path / "target.gguf", size, **header)
        found = DraftChoice(target, LoadOptions(cpu=True, model_dir=tmp_path / "models"))
        return (here := found.best_here()) and here.name, found.to_download()

    return run


def test_the_cached_smollm_drafts_for_any_model_that_is_large_enough(choose, monkeypatch):
    fetch(SMOL, print)
    monkeypatch.setattr(choice, "all_models", lambda _: pytest.fail("the stores were scanned"))
    assert choose(1055e6) == choose(990e6) == choose(2e9, architecture="phi3", vocabulary=32064) == (SMOL, None)
    assert choose(386e6) == choose(2e9, room=3e9) == choose(2e9, pooling_type=1) == (None, None)
    assert choose(1.4e9, expert_count=32, expert_used_count=8) == (None, None)


def test_a_gguf_is_recognised_by_its_shape_in_any_store(choose, hub, home, tmp_path):
    assert choose(2e9) == (None, SMOL)
    hollow_gguf(tmp_path / "models" / "SmolLM2-135M-Instruct.gguf", 145e6, block_count=12, embedding_length=768)
    hollow_gguf(tmp_path / "models" / "base.gguf", 145e6, template=False, **SMOL_SHAPE)
    hollow_gguf(
        tmp_path / "models" / "embedder.gguf", 630e6, block_count=28, embedding_length=1024, pooling_type=3, **QWEN3
    )
    assert choose(2e9) == ("base.gguf", None)
    hollow_gguf(tmp_path / "models" / "f16.gguf", 270e6, **SMOL_SHAPE)
    hollow_gguf(pull(home / ".ollama/models", "registry.ollama.ai/library/x/latest", model=b""), 145e6, **SMOL_SHAPE)
    assert choose(9e9) == ("x:latest", None)
    assert choose(9e9, **QWEN3) == ("x:latest", "Qwen/Qwen3-0.6B")
    assert choose(40e9, vocabulary=128256) == ("x:latest", None)  # Llama's needs a login
    hollow_gguf(home / ".lmstudio/models/a/b/c.gguf", 630e6, block_count=28, embedding_length=1024, **QWEN3)
    assert choose(9e9, **QWEN3) == ("a/b/c.gguf", None)
    assert choose(2.5e9, **QWEN3) == ("x:latest", None)
    assert hub.asked == []


def test_a_draft_comes_with_a_download_and_is_otherwise_only_named(hub, tiny_draft, tmp_path, caplog):
    shutil.copytree(large := random_transformer(tmp_path / "large", **LARGE), hub.root / "large")
    caplog.set_level(logging.INFO)
    with load_model(large, cpu=True) as model:
        assert (model.draft, model.suggested_draft, hub.asked) == (None, "us/small", [])
        plain = list(generate_reply(model, "a a", seed=1, max_new_tokens=20))[-1].text
    assert "add --draft-model us/small" in caplog.text
    with load_model("us/large", cpu=True) as model:
        assert "with small as its draft" in model.description
        assert list(generate_reply(model, "a a", seed=1, max_new_tokens=20))[-1].text == plain
    assert "Also downloading its draft model, us/small" in caplog.text
    hub.asked.clear()
    for options, draft in [({}, "us/small"), ({"draft_model": "None"}, None), ({"no_speculation": True}, None)]:
        with load_model(large, cpu=True, **options) as model:
            assert (model.draft, model.suggested_draft, hub.asked) == (draft, None, [])
            assert model.capabilities.speculation == ("no_speculation" not in options)


def test_a_default_draft_that_cannot_be_used_costs_nothing(hub, tiny_draft, tmp_path, caplog):
    random_transformer(hub.root / "large", **LARGE)
    hub.gated.add("small")
    with load_model("us/large", cpu=True) as model:
        assert "Cannot download the draft model us/small" in caplog.text
        plain = model.description
    hub.gated.clear()
    weights = fetch("us/small", print) / "model.safetensors"
    with load_model(random_transformer(tmp_path / "mamba", "mamba", **LARGE), cpu=True) as model:
        assert (model.draft, "Going on without a draft" in caplog.text) == (None, False)
    weights.write_bytes(weights.read_bytes()[:-100])
    files = ModelFiles("transformers", fetch("us/large", print))
    damaged = Draft("us/small", ModelFiles("transformers", weights.parent), is_default=True)
    assert DraftedLoad(files, damaged, LoadOptions(cpu=True), [])()[0].self_draft
    with load_model("us/large", cpu=True) as model:
        assert (model.draft, model.description) == (None, plain)
    assert "Going on without a draft model" in caplog.text


def test_a_draft_that_we_chose_never_runs_code(hub, tiny_draft, tmp_path):
    config = json.loads((tiny_draft / "config.json").read_bytes())
    (tiny_draft / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.Config"}}))
    (tiny_draft / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    fetch("us/small", print, with_code=True)
    large = random_transformer(tmp_path / "large", **LARGE)
    for draft in (None, "us/small"):  # the page's offer names it
        with load_model(large, cpu=True, trust_remote_code=True, draft_model=draft) as model:
            assert (model.draft, (tmp_path / "ran").exists()) == ("us/small", False)


def test_the_page_downloads_a_draft_only_with_a_model_from_the_hub(hub, tiny_draft, tmp_path):
    random_transformer(hub.root / "large", **LARGE)
    random_transformer(hub.root / "tiny", num_hidden_layers=1)
    put(hub.root / "files" / "m.pth", b"PK\x03\x04".ljust(2_000_000))
    with closing(open_store(tmp_path)) as store:
        downloads = Downloads(store, tmp_path / "models")
        for name, count in [("us/tiny", 1), (f"{hub.url}/us/files/resolve/main/m.pth", 2), ("us/large", 4)]:
            downloads.start(name)
            eventually(lambda count=count: [each.state for each in downloads.all()] == ["done"] * count)
        assert downloads.all()[-1].note.startswith("The draft model for us/large")

        def draft(**flags):
            launcher = Launcher(store, Catalogue.under(tmp_path), None, "us/large", {"cpu": True, **flags})
            with launcher.load("us/large", print) as model:
                return model.draft

        assert [draft(), draft(draft_model="none"), draft(), draft(draft_model="auto")] == [
            "us/small",
            None,
            None,
            "us/small",
        ]


def test_a_draft_model_joins_a_reply_that_is_under_way(tiny_draft, tmp_path):
    folder, settings = random_transformer(tmp_path / "large", **LARGE), {"seed": 0, "ban_eos_token": True}
    with load_model(folder, cpu=True) as model:
        expected = generate_reply(model, "a", max_new_tokens=900, **settings).result().text
        fetch(model.suggested_draft, print)
        stream = iter(generate_reply(model, "a", max_new_tokens=900, **settings))
        next(stream)
        add_suggested_draft(model, LoadOptions(cpu=True))
        *_, last = stream
        assert (last.text, model.draft, model.suggested_draft) == (expected, "us/small", None)
        assert model.description.endswith("with small as its draft")
