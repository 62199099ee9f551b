"""Other programs' stores of models, and GGUF files that have a real header and no weights on the disk."""

import json
import os
import shutil
from hashlib import sha256

import gguf
import numpy as np
import pytest

from modules.models.drafts import known
from modules.models.stores import ollama
from modules.weights.download.hub import fetch
from tests.gguf_files import convert
from tests.small_models import SMOL, random_transformer

LARGE = {"hidden_size": 256, "intermediate_size": 256}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, in which the stores have their default places."""
    for variable in ("OLLAMA_MODELS", "LMSTUDIO_HOME", "LLAMA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setattr(ollama, "_SERVICE_STORE", tmp_path / "service")
    return tmp_path / "home"


def put(path, data=b"GGUF"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def pull(store, place, **layers):
    """Write a model as Ollama does. `place` is HOST/NAMESPACE/MODEL/TAG. Returns the blob of its weights."""
    blobs = {kind: put(store / "blobs" / f"sha256-{sha256(data).hexdigest()}", data) for kind, data in layers.items()}
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob.name.replace("-", ":"), "size": 4}
        for kind, blob in blobs.items()
    ]
    put(store / "manifests" / place, json.dumps({"schemaVersion": 2, "layers": listed}).encode())
    return blobs.get("model")


def hollow_gguf(path, size, architecture="llama", vocabulary=49152, template=True, **numbers):
    """A sparse file of about `size` bytes. `numbers` are the architecture's keys. An unknown one spares it checks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"embedding_length": 1024, "attention.head_count": 2, "hollow": 1} | numbers).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    if template:
        writer.add_chat_template("{{ messages }}")
    writer.add_token_list(["a"] * vocabulary)
    rows, kind = int(size) // (32 * 1088), gguf.GGMLQuantizationType.Q8_0
    for layer in range(32):
        writer.add_tensor_info(f"blk.{layer}.attn_q.weight", (rows, 1088), np.uint8, rows * 1088, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + int(size) + 32)
    return path


@pytest.fixture
def tiny_draft(hub, monkeypatch):
    """Make us/small, a tiny model on the mock Hub, the draft model for any model such as one of the size LARGE."""
    draft = known.KnownDraft("us/small", 48_000, ("llama",), range(261, 262), layers=2, width=48)
    monkeypatch.setattr(known, "_FOR_ANY_MODEL", draft)
    return random_transformer(hub.root / "small")


def gguf_without_template(folder):
    """The bytes of a tiny model that runs, with SmolLM's tokenizer."""
    random_transformer(folder, vocab_size=49152, hidden_size=64, intermediate_size=64)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 10000.0}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(fetch(SMOL, print) / name, folder)
    return (
        convert(folder, folder / "m.gguf").read_bytes().replace(b"tokenizer.chat_template", b"general.unused_template")
    )
