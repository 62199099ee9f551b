import json
import os
import shutil
import time
from email.utils import formatdate
from hashlib import sha256
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.errors import InputError, ModelError
from modules.loader import load_model
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.downloads import Downloads
from modules.model_manager.host import ModelHost
from modules.storage.database import open_store
from modules.weights.checkpoints.sizes import size_on_disk
from modules.weights.download.hub import cache_folder, hub_name
from tests.mock_hub import hub  # noqa: F401
from tests.scripted import eventually
from tests.small_models import random_adapter, random_rwkv, random_transformer

WORD = st.from_regex(r"[A-Za-z0-9][\w.-]{0,8}", fullmatch=True)


@pytest.fixture
def store(tmp_path):
    yield (store := open_store(tmp_path))
    store.close()


@pytest.fixture
def downloads(store, tmp_path):
    return Downloads(store, tmp_path / "models")


def ended(downloads, text):
    name = downloads.start(text)
    [job] = [job for job in downloads.all() if job.name == name]
    eventually(lambda: job.state != "running")
    return job


def halfway(hub, downloads, text):
    """Leave a download cancelled, while its thread still waits for the second half of a file."""
    hub.flow.clear()
    transfers, name = len(hub.weights_from), downloads.start(text)
    [job] = [job for job in downloads.all() if job.name == name]
    eventually(lambda: len(hub.weights_from) > transfers and job.done >= job.total // 2 > 0)
    downloads.cancel(name)
    return job


def publish(hub, name, size=200_000, seed=0):
    """A stand-in for a GGUF in the repository us/files. Returns its link."""
    (hub.root / "files").mkdir(exist_ok=True)
    (path := hub.root / "files" / name).write_bytes(b"GGUF" + Random(seed).randbytes(size))
    os.utime(path, (seed * 1000, seed * 1000))
    return f"{hub.url}/us/files/resolve/main/{name}"


def stored(*folders):
    return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


def names(entries):
    return [entry.name for entry in entries]


@given(WORD, WORD, st.sampled_from(["https://huggingface.co/", " HTTP://HF.co/", "hf.co/", "www.huggingface.co/"]))
def test_a_link_to_the_hub_stands_for_its_id(owner, name, host):
    for tail in (
        "",
        "/",
        "/tree/main",
        "?library=transformers",
        "#usage",
        "/blob/main/config.json",
        "/discussions/3\n",
    ):
        assert hub_name(f"{host}{owner}/{name}{tail}") == f"{owner}/{name}"
    assert hub_name(f"{host}{owner}/{name}/resolve/main/q%204/m.gguf?download=true") == f"{owner}/{name}/q 4/m.gguf"
    assert hub_name(link := f"http://{owner}.test/{name}/v1") == link
    with pytest.raises(InputError, match="main branch"):
        hub_name(f"{host}{owner}/{name}/tree/older")


@pytest.mark.parametrize("fault", [None, "no range"])
def test_a_cancelled_download_resumes_from_its_last_byte_after_a_restart(hub, store, downloads, fault, tmp_path):
    size = (random_transformer(hub.root / "model") / "model.safetensors").stat().st_size
    hub.flow.clear()
    downloads.start("https://huggingface.co/us/model")
    [job] = downloads.all()
    eventually(lambda: job.total and job.total - job.done == size - size // 2)
    downloads.cancel("us/model")
    assert Catalogue.under(tmp_path).models() == []
    [partial] = cache_folder().glob("**/*.unfinished")
    hub.flow.set()
    eventually(lambda: partial.stat().st_size >= size // 2)

    restarted = Downloads(store, tmp_path)
    assert [(each.state, each.done) for each in restarted.all()] == [("cancelled", job.done)]
    hub.faults.append(fault)
    assert ended(restarted, "us/model").state == "done"
    assert hub.weights_from[1] >= size // 2 - 1 if fault is None else hub.weights_from == [0, 0]
    [entry] = Catalogue.under(tmp_path).models()
    assert (entry.path / "model.safetensors").read_bytes() == (hub.root / "model" / "model.safetensors").read_bytes()
    eventually(lambda: Downloads(store, tmp_path).all() == [])


def test_a_dropped_connection_is_resumed_and_a_corrupt_file_is_not_kept(hub, downloads):
    random_transformer(hub.root / "model")
    hub.faults += ["drop", "garble"]
    assert "arrived damaged" in ended(downloads, "us/model").error
    hub.faults += ["drop", "drop"]
    assert ended(downloads, "us/model").state == "done"
    assert hub.weights_from[2] == 0 < hub.weights_from[3] < hub.weights_from[4]
    with load_model("us/model", cpu=True) as model:
        assert model.revision == "a" * 40


def test_a_download_that_a_load_began_can_be_cancelled_too(hub):
    random_transformer(hub.root / "model")
    hub.flow.clear()
    host = ModelHost("us/model", lambda name, report: load_model(name, cpu=True, report=report))
    loading = host.start_switch("us/model")
    eventually(lambda: host.progress.done > host.progress.total / 2)
    host.cancel_download()
    hub.flow.set()
    loading.join()
    assert "was cancelled" in host.error
    host.switch("us/model")
    assert host.model
    assert hub.weights_from[1] > 0
    host.close()


def test_a_failed_download_says_why(hub, downloads):
    random_transformer(hub.root / "model")
    (hub.root / "empty").mkdir()
    hub.gated.add("model")
    for name, cause in [
        ("us/model", "is gated"),
        ("us/absent", "no public model us/absent"),
        ("not an id!", "no public model"),
        ("us/empty", "holds no transformers model"),
        ("us/empty/absent.gguf", "has no such file"),
        ("us/../../marker.pth", "no such file"),
        (f"{hub.url}/absent.pth", "status 404"),
    ]:
        assert cause in ended(downloads, name).error
    hub.gated.clear()
    hub.claimed_size = 10**15
    assert "too large" in ended(downloads, "us/model").error
    for text in (" ", f"{hub.url}/us/model"):
        with pytest.raises(InputError, match="Hub"):
            downloads.start(text)
    assert hub.weights_from == []


def test_checkpoints_adapters_and_plain_links_are_listed_and_deleted(hub, downloads, store, tmp_path):
    (hub.root / "geese").mkdir()
    files = {name: random_rwkv(hub.root / "geese" / name, name[0]) for name in ("6.pth", "7.pth")}
    random_adapter(hub.root / "lora", random_transformer(hub.root / "model"), target_modules=["q_proj"])
    assert ended(downloads, "us/geese").choices == {name: path.stat().st_size for name, path in files.items()}
    for name in (
        "us/geese/6.pth",
        "us/geese/7.pth",
        "us/lora",
        "us/model",
        f"{hub.url}/us/geese/resolve/main/7.pth?k=secret",
    ):
        assert ended(downloads, name).state == "done"
    assert "secret" not in str(downloads.all())
    assert not any(path.endswith("README.md") for path in hub.asked)
    catalogue = Catalogue.under(tmp_path)
    assert (tmp_path / "models" / "7.pth").read_bytes() == files["7.pth"].read_bytes()
    assert names(catalogue.models()) == ["7.pth", "us/geese/6.pth", "us/geese/7.pth", "us/model"]
    assert names(catalogue.adapters()) == ["us/lora"]
    shutil.copy(files["6.pth"], tmp_path / "models" / "own.pth")
    for name in ("us/geese/6.pth", "us/model", "us/lora", "7.pth") * 2:
        catalogue.delete(name)
    shutil.copy(files["6.pth"], tmp_path / "models" / "7.pth")
    for name in ("own.pth", "7.pth"):
        with pytest.raises(InputError, match="not downloaded"):
            catalogue.delete(name)
    assert names(catalogue.models() + catalogue.adapters()) == ["7.pth", "own.pth", "us/geese/7.pth"]
    assert len(list(cache_folder().glob("models--*/blobs/[!.]*"))) == 1


def test_a_gguf_in_parts_is_one_model(hub, downloads, tmp_path):
    (hub.root / "big").mkdir()
    for part in (1, 2):
        (hub.root / "big" / f"q4-0000{part}-of-00002.gguf").write_bytes(b"GGUF" * part)
    downloads.start("us/big")
    name = "us/big/q4-00001-of-00002.gguf"
    eventually(lambda: [(job.name, job.state, job.total) for job in downloads.all()] == [(name, "done", 12)])
    [entry] = (catalogue := Catalogue.under(tmp_path)).models()
    assert (entry.name, size_on_disk(entry.path)) == (name, 12)
    catalogue.delete(name)
    assert not any(cache_folder().glob("models--*/blobs/[!.]*"))


@pytest.mark.parametrize("size", [200_000, 50_000], ids=["as long", "shorter"])
@pytest.mark.parametrize(
    ("validator", "fault"), [("ETag", None), ("Last-Modified", None), (None, None), ("ETag", "no if-range")]
)
def test_a_link_whose_file_has_changed_starts_again(hub, downloads, validator, fault, size, tmp_path):
    hub.validator = validator
    halfway(hub, downloads, link := publish(hub, "m.gguf"))
    publish(hub, "m.gguf", size, seed=1)
    hub.faults.append(fault)
    hub.flow.set()
    assert ended(downloads, link).state == "done"
    assert (tmp_path / "models" / "m.gguf").read_bytes() == (hub.root / "files" / "m.gguf").read_bytes()


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
def test_a_link_resumes_also_after_a_sign_in_page(hub, downloads, validator, tmp_path):
    hub.validator = validator
    halfway(hub, downloads, link := publish(hub, "m.gguf"))
    hub.flow.set()
    hub.faults.append("sign in")
    assert "is a web page" in ended(downloads, link).error
    assert Catalogue.under(tmp_path).models() == []
    for _ in range(2):
        assert ended(downloads, link).state == "done"
    assert hub.weights_from[0] == 0 < 100_000 <= hub.weights_from[1] == hub.weights_from[-1]
    assert (tmp_path / "models" / "m.gguf").read_bytes() == (hub.root / "files" / "m.gguf").read_bytes()


@pytest.mark.parametrize("name", ["page.gguf", "page.pth"])
def test_a_web_page_is_not_taken_for_a_model(hub, downloads, name, tmp_path):
    link = publish(hub, name)
    (hub.root / "files" / name).write_text("\n<html>Sign in</html>")
    for text in (link, f"us/files/{name}"):
        assert "is a web page" in ended(downloads, text).error
    assert stored(tmp_path / "models", cache_folder()) == 0


def test_a_repository_that_has_changed_arrives_as_one_commit(hub, downloads):
    random_transformer(hub.root / "model")
    halfway(hub, downloads, "us/model")
    hub.flow.set()
    weights = (random_transformer(hub.root / "model", initializer_range=0.3) / "model.safetensors").read_bytes()
    hub.commit = "b" * 40
    assert ended(downloads, "us/model").state == "done"
    [path] = cache_folder().glob("*/snapshots/*/model.safetensors")
    assert (path.parent.name, path.read_bytes()) == (hub.commit, weights)
    assert stored(cache_folder()) < stored(hub.root) + len(weights) / 4


def test_a_download_that_an_earlier_version_left_is_resumed(hub, downloads):
    publish(hub, "m.gguf")
    data = (hub.root / "files" / "m.gguf").read_bytes()
    (blobs := cache_folder() / "models--us--files" / "blobs").mkdir(parents=True)
    (blobs / f"{sha256(data).hexdigest()}.unfinished").write_bytes(data[:5000])
    assert (ended(downloads, "us/files/m.gguf").state, hub.weights_from) == ("done", [4999])


@pytest.mark.parametrize("kind", ["listing", "HEAD", "weights"])
def test_a_busy_hub_is_asked_again(hub, downloads, kind):
    random_transformer(hub.root / "model")
    hub.refusals[kind] = [(503, {}), (429, {"Retry-After": 0}), (429, {"RateLimit": '"resolvers";r=0;t=0'})]
    assert (ended(downloads, "us/model").state, hub.refusals[kind]) == ("done", [])


@pytest.mark.parametrize("form", [str, lambda seconds: formatdate(time.time() + seconds, usegmt=True)])
def test_the_wait_that_a_server_asks_for_is_shown_and_can_be_cancelled(hub, downloads, form):
    hub.refusals["weights"] = [(429, {"Retry-After": form(300)})]
    name = downloads.start(link := publish(hub, "m.gguf"))
    [job] = downloads.all()
    eventually(lambda: job.state != "running" or job.retry_in > 200)
    assert job.state == "running"
    downloads.cancel(name)
    assert ended(downloads, link).state == "done"


@pytest.mark.parametrize("waits", [[0] * 6, [86_400]])
def test_a_server_that_stays_busy_is_given_up(hub, downloads, waits):
    hub.refusals["weights"] = [(429, {"Retry-After": seconds}) for seconds in waits]
    assert "the server is busy (status 429)" in ended(downloads, publish(hub, "m.gguf")).error


def test_the_disk_check_credits_only_the_downloads_own_bytes(hub, downloads, monkeypatch):
    for seed, name in enumerate(("a.gguf", "b.gguf")):
        publish(hub, name, seed=seed)
    ended(downloads, "us/files/a.gguf")
    usage, real = shutil.disk_usage(hub.root)._replace(free=150_000), shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "needs 200 kB more" in ended(downloads, "us/files/b.gguf").error
    monkeypatch.setattr(shutil, "disk_usage", real)
    halfway(hub, downloads, "us/files/b.gguf")
    hub.flow.set()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert ended(downloads, "us/files/b.gguf").state == "done"


def test_discard_deletes_every_byte_of_its_own_and_no_others(hub, downloads, store, tmp_path):
    parts = [f"q-0000{part}-of-00002.gguf" for part in (1, 2)]
    [link, *_] = [publish(hub, name, seed=seed) for seed, name in enumerate(("other.gguf", *parts))]
    hub.faults += ["no range", "drop", "sign in"]  # one part arrives whole, and half of the other
    assert ended(downloads, f"us/files/{parts[0]}").state == "failed"
    assert stored(cache_folder()) > 300_000
    halfway(hub, downloads, "us/files/other.gguf")
    halfway(hub, downloads, link)
    for name in (f"us/files/{parts[0]}", link) * 2:
        downloads.discard(name)
    assert stored(tmp_path / "models") == 0
    assert 90_000 < stored(cache_folder()) < 110_000
    Downloads(store, tmp_path / "models").discard("us/files/other.gguf")
    assert stored(cache_folder()) == 0


def test_additional_chat_templates_are_downloaded_and_used(hub):
    folder = random_transformer(hub.root / "model")
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("with tools")
    tools = [{"type": "function", "function": {"name": "clock"}}]
    with load_model("us/model", cpu=True) as model:
        assert model.tokenizer.render_chat([{"role": "user", "content": "a"}], tools=tools) == "with tools"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "from-the-future"}, "does not recognize this architecture"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "a BertModel, not a causal"),
        ({"model_type": "vit", "architectures": None}, "a vit, not a causal"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "pip install"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_downloaded(hub, downloads, config, cause):
    path = random_transformer(hub.root / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert cause in ended(downloads, "us/model").error
    with pytest.raises(ModelError, match=cause):
        load_model("us/model", cpu=True)
    assert (hub.weights_from, stored(cache_folder())) == ([], 0)


def test_a_model_without_a_tokenizer_or_beyond_all_memory_is_not_downloaded(hub, downloads):
    folder = random_transformer(hub.root / "model")
    hub.claimed_size = 10**14
    assert "takes at least 30,000.0 GB of memory" in ended(downloads, "us/model").error
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer files are missing" in ended(downloads, "us/model").error
    assert hub.weights_from == []


def test_a_cache_that_cannot_be_written_is_named(hub, downloads, tmp_path):
    link = publish(hub, "m.gguf")
    for blocked, text in [(cache_folder(), "us/files/m.gguf"), (tmp_path / "models", link)]:
        blocked.touch()
        error = ended(downloads, text).error
        assert str(blocked) in error
        assert error.endswith("cannot be written: Not a directory.")


def test_deleting_a_model_keeps_its_repositorys_checkpoints(hub, downloads, tmp_path):
    random_rwkv(random_transformer(hub.root / "model") / "goose.pth", "7")
    assert [ended(downloads, name).state for name in ("us/model", "us/model/goose.pth")] == ["done"] * 2
    (catalogue := Catalogue.under(tmp_path)).delete("us/model")
    assert names(catalogue.models()) == ["us/model/goose.pth"]
