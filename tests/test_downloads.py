import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.checkpoints.hub import cache_folder, hub_name
from modules.checkpoints.sizes import size_on_disk
from modules.errors import InputError
from modules.loader import load_model
from modules.management.catalogue import Catalogue
from modules.management.downloads import Downloads
from modules.management.host import ModelHost
from modules.store import open_store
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
def test_a_cancelled_download_goes_on_from_its_last_byte_after_a_restart(hub, store, downloads, fault, tmp_path):
    size = (random_transformer(hub.root / "model") / "model.safetensors").stat().st_size
    hub.flow.clear()
    downloads.start("https://huggingface.co/us/model")
    [job] = downloads.all()
    eventually(lambda: job.total and job.total - job.done == size - size // 2)
    downloads.cancel("us/model")
    assert Catalogue.under(tmp_path).models() == []
    [partial] = cache_folder().glob("*/blobs/*.unfinished")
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


def test_a_dropped_connection_is_taken_up_and_a_garbled_file_is_not_kept(hub, downloads):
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
    for name in ("us/geese/6.pth", "us/model", "us/lora"):
        catalogue.delete(name)
    with pytest.raises(InputError, match="not downloaded"):
        catalogue.delete("7.pth")
    assert names(catalogue.models() + catalogue.adapters()) == ["7.pth", "us/geese/7.pth"]
    assert len(list(cache_folder().glob("models--*/blobs/[!.]*"))) == 1


def test_a_gguf_in_parts_is_one_model(hub, downloads, tmp_path):
    (hub.root / "big").mkdir()
    for part in (1, 2):
        (hub.root / "big" / f"q4-0000{part}-of-00002.gguf").write_bytes(b"GGUF" * part)
    assert ended(downloads, "us/big").choices == {"q4-00001-of-00002.gguf": 12}
    name = "us/big/q4-00001-of-00002.gguf"
    assert ended(downloads, name).state == "done"
    [entry] = (catalogue := Catalogue.under(tmp_path)).models()
    assert (entry.name, size_on_disk(entry.path)) == (name, 12)
    catalogue.delete(name)
    assert not any(cache_folder().glob("models--*/blobs/[!.]*"))
