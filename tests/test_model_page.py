import json
import re

from playwright.sync_api import expect

from modules.loader import load_model
from modules.management import drafts
from modules.ui import model_list
from tests.browsing import box, browser, button, last_reply, page, pick, send, tab, visit  # noqa: F401
from tests.mock_hub import hub  # noqa: F401
from tests.mock_server import mock_server
from tests.servers import serving, serving_flags
from tests.small_models import SMOL, random_adapter, random_rwkv, random_transformer

SLOW = 120_000  # the first load compiles kernels


def shows(page, text):
    expect(page.get_by_role("region", name="The loaded model")).to_contain_text(text, timeout=SLOW)


def row(page, name):
    return page.locator("#models .rows li", has=page.get_by_text(name, exact=True)).first


def test_the_header_tells_when_a_remote_server_has_died(page, tmp_path):
    with mock_server() as remote, load_model(remote.url) as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        expect(page.locator("#header .state")).to_have_text("ready")
        remote.shutdown()
        remote.server_close()
        expect(page.locator("#header .state")).to_have_text("unreachable", timeout=15_000)


def test_download_cancel_resume_load_and_delete(page, hub, tmp_path):
    random_adapter(hub.root / "tone", random_transformer(hub.root / "tiny"), target_modules=["q_proj"])
    random_transformer(hub.root / "locked")
    (hub.root / "geese").mkdir()
    random_rwkv(hub.root / "geese" / "goose.pth", "7")
    hub.gated.add("locked")

    def download(text):
        box(page, "Hub id or link").fill(text)
        box(page, "Hub id or link").press("Enter")
        expect(box(page, "Hub id or link")).to_have_value("")

    with serving_flags(tmp_path / "data", "--chat", "--model", "us/absent") as server:
        visit(page, server.url)
        expect(page.locator("#header").get_by_role("alert")).to_contain_text("no public model us/absent")
        button(page, "Choose a model").click()
        download("us/locked")
        expect(row(page, "us/locked").get_by_role("alert")).to_contain_text("is gated")

        hub.flow.clear()
        download("https://huggingface.co/us/tiny/tree/main")
        page.wait_for_function("document.querySelector('.downloads .running progress')?.position > 0.5")
        button(page, "Cancel the download us/tiny").click()
        expect(row(page, "us/tiny")).to_contain_text(re.compile(r"Cancelled · \d+ kB of \d+ kB"))
        hub.flow.set()
        button(page, "Resume the download us/tiny").click()
        button(page, "Load the download us/tiny").click()
        shows(page, "tuned Llama forward")
        assert hub.weights_from[1] > 0

        download("us/tone")
        button(page, "Apply us/tone").click()
        shows(page, "with the LoRA tone")
        button(page, "Remove us/tone").click()
        expect(button(page, "Apply us/tone")).to_be_enabled()
        assert server.host.model.lora == ()

        download("us/geese")
        page.get_by_role("button", name="goose.pth · ").click()
        button(page, "Load goose.pth").click()
        shows(page, "RWKV-7")
        expect(page.get_by_label("Preset", exact=True)).to_have_value("RWKV")
        page.once("dialog", lambda question: question.accept())
        pick(page, button(page, "More for tiny"), "Delete")
        expect(button(page, "Load tiny")).to_be_hidden()


def test_options_are_remembered_and_a_failure_is_one_click_from_the_last_model(page, tmp_path, monkeypatch):
    for name in ("first", "second", "own-code"):
        random_transformer(tmp_path / "models" / name)
    (tmp_path / "models" / "own-code" / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    random_transformer(tmp_path / "models" / "<b>large", hidden_size=256)
    monkeypatch.setattr(model_list, "room_for_weights", lambda on_cpu: 50_000)
    monkeypatch.setattr(drafts, "_FAMILIES", {"first": "second"})
    with serving_flags(tmp_path, "--chat", "--model", "first") as server:
        visit(page, server.url)
        tab(page, "Model")
        button(page, "Use it as a draft").click(timeout=SLOW)
        shows(page, "with second as its draft")
        expect(row(page, "second")).to_contain_text(re.compile(r"Fits\d+ kB"))
        expect(row(page, "<b>large")).to_contain_text("Too large")
        button(page, "Options").click()
        page.get_by_label("Context, in tokens").fill("300")
        page.get_by_label("Context, in tokens").press("Enter")
        shows(page, "300 tokens")

        button(page, "Open a path").click()
        page.get_by_label("Folder, .gguf or .pth").fill("frist")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_have_text("There is no file or folder frist.")
        page.keyboard.press("Escape")
        button(page, "Load own-code").click()
        shows(page, "needs to run Python code of its own")
        tab(page, "Chat")
        button(page, "Go back to first").click()
        expect(page.locator("#header .state")).to_have_text("ready")
        tab(page, "Model")
        shows(page, "300 tokens")
        button(page, "Load second").click()
        shows(page, "1,024 tokens")
        button(page, "Unload").click()
        shows(page, "No model is loaded")
    with serving_flags(tmp_path, "--chat") as server:
        visit(page, server.url)
        tab(page, "Model")
        shows(page, "1,024 tokens")
        button(page, "Load first").click()
        shows(page, re.compile("with second as its draft.*300 tokens", re.DOTALL))


def test_a_switch_to_a_server_ends_the_reply_and_keeps_its_text(page, smol, tmp_path):
    with (
        serving(smol, tmp_path / "remote", tab=None, key="secret") as remote,
        serving_flags(tmp_path / "data", "--chat", "--model", SMOL, "--no-speculation") as server,
    ):
        visit(page, server.url)
        page.get_by_label("Reply length").fill("4000")
        page.get_by_role("button", name="Bans").click()
        page.get_by_label("Never end by itself").check()
        send(page, "Tell a story.")
        expect(last_reply(page).locator(".body")).to_contain_text(re.compile(r"(\w+ ){4}"), timeout=SLOW)
        begun = last_reply(page).locator(".body").inner_text()[:12]
        tab(page, "Model")
        shows(page, re.compile(r"Memory\s*[\d.]+ [MG]B.*\d tokens/s\s*now", re.DOTALL))

        for key, outcome in (("wrong", "Go back to SmolLM2"), ("secret", "remote")):
            button(page, "Connect to a server").click()
            page.get_by_label("Server URL").fill(f"{remote.url}/v1")
            page.get_by_label("API key").fill(key)
            button(page, "Connect").click()
            shows(page, outcome)
        expect(page.get_by_label("Preset", exact=True)).to_have_value("Plain")
        tab(page, "Chat")
        expect(last_reply(page).locator(".ending")).to_contain_text("unloaded")
        expect(last_reply(page).locator(".body")).to_contain_text(begun)
        page.get_by_label("Reply length").fill("2")
        send(page, "Go on.")
        expect(last_reply(page).locator(".ending")).to_contain_text("2 tokens")
