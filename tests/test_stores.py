# ruff: noqa: F811
import json
import logging
import os
import re
import sys
from contextlib import closing

import pytest

from modules.core.load_options import LoadOptions
from modules.core.memory import Usage
from modules.errors import InputError, ModelError
from modules.loader import load_model
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.downloads import Downloads
from modules.models.source import ModelSource
from modules.models.stores.go_templates import jinja_template
from modules.models.stores.ollama import ollama_models
from modules.models.stores.registry import all_models, find_stored
from modules.storage.database import open_store
from modules.ui.models.listing import _fit
from modules.weights.checkpoints import tags
from modules.weights.download.hub import fetch
from tests.gguf_files import convert
from tests.mock_hub import hub  # noqa: F401
from tests.scripted import eventually
from tests.small_models import random_transformer
from tests.stores import hollow_gguf, home, pull, put  # noqa: F401

pytestmark = pytest.mark.usefixtures("hub", "home")
LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def catalogue(tmp_path):
    return Catalogue.under(tmp_path)


def listed(catalogue):
    """Each name with its origin. Every name must lead back to its own file."""
    entries = catalogue.models()
    for entry in entries:
        source = ModelSource.find(entry.name, catalogue.model_dir)
        assert (source.path or fetch(source.name, print)) == entry.path
    return {entry.name: entry.origin for entry in entries}


def path_of(name):
    return ModelSource.find(name, None).path


def test_ollamas_models_have_ollamas_names(home, catalogue, tmp_path, monkeypatch):
    store = home / ".ollama" / "models"
    latest = pull(store, f"{LIBRARY}/llama3.2/latest", model=b"GGUF1", projector=b"GGUF2")
    pull(store, f"{LIBRARY}/llama3.2/3b", model=b"GGUF1")
    other = pull(store, "registry.ollama.ai/ann/Story/v1.5", model=b"GGUF3")
    from_hub = pull(tmp_path / "service", "hf.co/us/X-GGUF/Q4_K_M", model=b"GGUF4")
    pull(store, f"{LIBRARY}/like.host/7", model=b"GGUF5")
    pull(store, f"{LIBRARY}/large/cloud")
    names = ["ann/Story:v1.5", "hf.co/us/X-GGUF:Q4_K_M", "library/like.host:7", "llama3.2:3b", "llama3.2:latest"]
    assert listed(catalogue) == dict.fromkeys(names, "Ollama")
    for name in ("llama3.2", "LLaMA3.2:Latest", "library/llama3.2", f"{LIBRARY}/llama3.2:latest"):
        assert (path_of(name), catalogue.identity(name), catalogue.kind(name)) == (latest, "llama3.2:latest", "gguf")
    assert catalogue.identity("llama3.2:3b") == "llama3.2:3b"
    assert [path_of(name) for name in ("ann/story:v1.5", "us/x-gguf:q4_k_m", "ann/story")] == [other, from_hub, None]
    with pytest.raises(ModelError, match="no such model in Ollama's store"):
        load_model("llama3.2:70b")
    with pytest.raises(InputError, match="Delete it from Ollama"):
        catalogue.delete("llama3.2:3b")
    pull(moved := tmp_path / "other disk", f"{LIBRARY}/moved/latest", model=b"GGUF")
    monkeypatch.setenv("OLLAMA_MODELS", f' "{moved}"')
    assert listed(catalogue) == {"moved:latest": "Ollama"}


def test_a_manifest_is_only_data(home, catalogue):
    store = home / ".ollama" / "models"
    blob = pull(store, f"{LIBRARY}/good/latest", model=b"GGUF")
    outside = put(home / "outside")
    digests = ["../../../outside", str(outside), f"{blob.name}/../../../../outside", "sha256:", None, 7, [blob.name]]
    layers = [[{"mediaType": "application/vnd.ollama.image.model", "digest": digest}] for digest in digests]
    texts = [json.dumps({"layers": each}).encode() for each in (*layers, None, 3, [1, None])]
    for number, text in enumerate([*texts, b"", b"[]", b"\xff{", b"[" * 100_000]):
        put(store / "manifests" / LIBRARY / "bad" / str(number), text)
    (store / "manifests" / LIBRARY / "bad" / "folder").mkdir()
    assert listed(catalogue) == {"good:latest": "Ollama"}
    assert [find_stored(name) for name in ("../library/good", "good:../good/latest", "*", "good\0", "a" * 999)] == [
        None
    ] * 5


def test_an_ollama_model_that_would_not_be_itself_is_refused(home):
    store = home / ".ollama" / "models"
    pull(store, f"{LIBRARY}/cut/latest", model=b"GGUF1").unlink()
    pull(store, f"{LIBRARY}/tuned/latest", model=b"GGUF2", adapter=b"GGUF3")
    for name, cause in [("cut", "ollama pull cut:latest"), ("tuned", "adapter")]:
        with pytest.raises(ModelError, match=cause):
            load_model(name)


@pytest.mark.parametrize(
    ("go", "sign"),
    [
        ("<|im_start|>user\n{{ .Prompt }}<|im_end|>", "<|im_start|>"),
        ("<|start_header_id|>user<|end_header_id|>{{ .Prompt }}<|eot_id|>", "<|eot_id|>"),
        ("<start_of_turn>user\n{{ .Prompt }}<end_of_turn>", "<end_of_turn>"),
        ("[INST] <<SYS>>{{ .System }}<</SYS>> {{ .Prompt }} [/INST]", "<<SYS>>"),
        ("[INST] {{ .Prompt }} [/INST]", "There is no system role"),
        ("<|user|>\n{{ .Prompt }}<|end|>\n<|assistant|>", "<|end|>"),
        ("<|user|>\n{{ .Prompt }}</s>\n<|assistant|>", "</s>"),
        ("### Instruction:\n{{ .Prompt }}\n### Response:", "### Response:"),
        ("USER: {{ .Prompt }}\nASSISTANT:", "USER: "),
        ("<|im_start|>user<|im_sep|>{{ .Prompt }}<|im_end|>", None),
        ("Q: {{ .Prompt }}", None),
    ],
)
def test_a_go_template_gets_its_jinja_twin_or_a_warning(home, go, sign, caplog):
    blob = pull(home / ".ollama" / "models", f"{LIBRARY}/m/latest", model=b"GGUF", template=go.encode())
    hollow_gguf(blob, 50_000, vocabulary=1)
    assert (jinja_template(find_stored("m")), caplog.text) == (None, "")  # the file's own comes first
    hollow_gguf(blob, 50_000, vocabulary=1, template=False)
    template = jinja_template(find_stored("m"))
    assert sign in template if sign else template is None
    assert ("no Jinja one matches" in caplog.text) == (sign is None)


def test_lm_studios_folder_is_found_wherever_it_was_moved(home, catalogue, tmp_path):
    def add(folder, name):
        put(folder / "ann" / "M-GGUF" / "mmproj-M-F16.gguf")
        put(folder / "ann" / "M-MLX" / "config.json", b"{}")
        path = put(folder / "ann" / "M-GGUF" / f"{name}-Q8_0.gguf")
        assert listed(catalogue) == {f"ann/M-GGUF/{path.name}": "LM Studio"}
        assert path_of("ANN/m-gguf:q8_0") == path_of("ann/M-GGUF") == path

    add(home / ".lmstudio" / "models", "default")
    add(home / ".cache" / "lm-studio" / "models", "older")
    put(home / ".lmstudio-home-pointer", f"{tmp_path / 'é home'}\n".encode())
    put(tmp_path / "é home" / "settings.json", b"{damaged")
    add(tmp_path / "é home" / "models", "pointed")
    put(tmp_path / "é home" / "settings.json", json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode())
    add(tmp_path / "disk", "moved")
    with pytest.raises(InputError, match="Delete it from LM Studio"):
        catalogue.delete("ann/M-GGUF/moved-Q8_0.gguf")


@pytest.mark.skipif(sys.platform != "linux", reason="the default place is Linux's")
def test_llama_cpps_cache_is_read_in_both_layouts(home, catalogue, tmp_path, monkeypatch):
    flat = put(home / ".cache" / "llama.cpp" / "us_M-GGUF_m-Q4_K_M.gguf")
    for name in ("us_M-GGUF_m-Q8_0.gguf.downloadInProgress", "us_M-GGUF_mmproj-F16.gguf", "manifest=us=M=latest.json"):
        put(flat.with_name(name))
    assert listed(catalogue) == {flat.name: "llama.cpp"}
    assert [path_of(name) for name in ("us/M-GGUF:Q4_K_M", "us/M-GGUF:Q8_0", "us/M")] == [flat, None, None]
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "moved"))
    put((repository := tmp_path / "moved" / "models--us--M") / "refs" / "main", b"a" * 40)
    nested = put(repository / "snapshots" / ("a" * 40) / "m-Q8_0.gguf")
    assert (listed(catalogue), path_of("us/M:Q8_0")) == ({"us/M/m-Q8_0.gguf": "llama.cpp"}, nested)
    with pytest.raises(InputError, match=r"Delete it from llama\.cpp"):
        catalogue.delete("us/M/m-Q8_0.gguf")


def test_the_model_folder_is_searched_to_any_depth(catalogue, tmp_path):
    root = catalogue.model_dir
    models = [
        "a/b/c/d/deep.gguf",
        "a/b/split-00001-of-00002.gguf",
        "cloned/m-Q4_0-imatrix.gguf",
        "seeing/m.gguf",
        "top.pth",
    ]
    others = ["a/b/split-00002-of-00002.gguf", "seeing/mmproj-F16.gguf", "a/imatrix.gguf", "a/.trash/old.gguf"]
    for name in (*models, *others, "alone/m.gguf", "cloned/config.json", "a/vae/config.json", "a/llm/run/rng.pth"):
        put(root / name)
    random_transformer(root / "a" / "llm")
    put(tmp_path / "disk" / "x" / "far.gguf")
    put(tmp_path / "beside" / "unrelated.gguf")
    for link, target in {
        "a/b/loop": root / "a",
        "up": tmp_path,
        "self": "self",
        "gone": "x",
        "disk": "../disk",
    }.items():
        (root / link).symlink_to(target)
    assert listed(catalogue) == dict.fromkeys([*models, "a/llm", "alone", "disk/x/far.gguf"], "folder")
    assert ModelSource.find("seeing", root).path == root / "seeing" / "m.gguf"


def test_an_unreadable_folder_hides_no_other_model(catalogue, monkeypatch):
    for name in ("a/locked/m.gguf", "a/open/m.gguf"):
        put(catalogue.model_dir / name)
    listdir = os.listdir

    def refusing(folder):  # root can read any folder, whatever its mode
        if folder.name == "locked":
            raise PermissionError
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", refusing)
    assert list(listed(catalogue)) == ["a/open/m.gguf"]


@pytest.fixture
def quants(hub):
    sizes = {"m-Q2_K": 20, "m-Q4_0_4_4": 39, "m.q4_0": 40, "m-UD-Q4_K_XL": 46, "m-Q4_K_M": 45, "m-BF16": 160}
    sizes |= {"m-F16": 161, "mmproj-Q5_0": 90, "Q8_0/m-Q8_0-00001-of-00002": 5, "Q8_0/m-Q8_0-00002-of-00002": 80}
    for name, size in sizes.items():
        put(hub.root / "m-Q6_K" / f"{name}.gguf", b"GGUF".ljust(size))
    return "us/m-Q6_K"


def test_a_tag_names_a_file_on_the_hub_and_then_offline(hub, quants, catalogue):
    files = {"q4_k_m": "m-Q4_K_M", "Q4_0": "m.q4_0", "F16": "m-F16", "Q4_K_XL": "m-UD-Q4_K_XL"}
    for tag, file in (files | {"Q8_0": "Q8_0/m-Q8_0-00001-of-00002"}).items():
        assert fetch(f"{quants}:{tag}", print).as_posix().endswith(f"/{file}.gguf")
        hub.asked.clear()
        for name in (f"{quants}:{tag}".upper(), f"hf.co/{quants}:{tag}"):
            assert catalogue.identity(name) == f"{quants}/{file}.gguf"
        assert fetch(catalogue.identity(name), print).is_file()
        assert hub.asked == []
    for tag in ("Q5_0", "Q4", "Q6_K", "(["):
        with pytest.raises(ModelError, match="has no GGUF file with the tag"):
            load_model(f"{quants}:{tag}")


@pytest.mark.parametrize(("memory", "file"), [(1000, "m-Q8_0-00001-of-00002"), (100, "m-UD-Q4_K_XL"), (1, "m-Q2_K")])
def test_with_no_tag_the_best_that_fits_is_chosen_and_named(quants, catalogue, memory, file, monkeypatch, caplog):
    monkeypatch.setattr(tags, "main_memory", lambda: Usage(0, memory, memory))
    with caplog.at_level(logging.INFO):
        assert fetch(quants, print).name == f"{file}.gguf"
    assert f"{file}.gguf. The best that fits" in caplog.text
    assert catalogue.identity(quants).endswith(f"{file}.gguf")


def test_a_download_by_tag_becomes_that_of_its_file(quants, tmp_path):
    with closing(open_store(tmp_path)) as store:
        downloads = Downloads(store, tmp_path / "models")
        for name in (f"{quants}:q4_k_m", f"{quants}:Q4_K_M", f"{quants}:Q9"):
            downloads.start(name)
        eventually(lambda: sorted(each.state for each in downloads.all()) == ["done", "failed"])
        done, failed = sorted(downloads.all(), key=lambda each: each.state)
        assert (done.model, len(failed.choices)) == (f"{quants}/m-Q4_K_M.gguf", 8)


def tiny_gguf(folder, metadata=None):
    return convert(random_transformer(folder), folder / "m.gguf", metadata=metadata).read_bytes()


def test_a_gguf_is_found_in_any_letter_case_by_its_bare_name_and_under_another_suffix(home, tmp_path):
    weights, folder = tiny_gguf(tmp_path / "source"), tmp_path / "models"
    for name in ("deep/down/UP.GGUF", "one/x/twice.gguf", "two/x/twice.gguf", "renamed.bin"):
        put(folder / name, weights)
    assert "deep/down/UP.GGUF" in [entry.name for entry in all_models(folder)]
    for name in ("deep/down", "UP.GGUF", "renamed.bin"):
        with load_model(name, model_dir=folder, loader="tokenloom") as model:
            assert model.path == "tuned"
    with pytest.raises(ModelError, match="no such file"):
        load_model("twice.gguf", model_dir=folder)


def test_a_sound_file_that_cannot_run_is_not_called_damaged(home, tmp_path):
    weights, store = tiny_gguf(tmp_path / "source"), home / ".ollama" / "models"
    pull(store, "registry.ollama.ai/library/cut/latest", model=weights[:-9999])
    pull(store, "registry.ollama.ai/library/lora/latest", model=weights, adapter=b"GGUF")
    pull(
        store,
        "registry.ollama.ai/library/new/latest",
        model=tiny_gguf(tmp_path / "new", {"tokenizer.ggml.model": "novel"}),
    )
    cut, *sound = (_fit(entry, LoadOptions(loader="tokenloom"), 10**9) for entry in ollama_models())
    assert [row["is_unsupported"] for row in (cut, *sound)] == [False, True, True]
    assert re.match("Ollama's file [0-9a-f]{12} is damaged", cut["damage"])
