import json
import re
import shutil
import threading
from contextlib import contextmanager

from playwright.sync_api import expect

from modules.loader import load_model
from modules.ui.models import listing as model_list
from modules.ui.shared.field_names import name_fields
from modules.weights.checkpoints import sizes
from tests.browsing import box, browser, button, last_reply, page, pick, send, tab, visit  # noqa: F401
from tests.mock_hub import hub  # noqa: F401
from tests.mock_server import mock_server
from tests.scripted import eventually, scripted
from tests.servers import serving, serving_flags
from tests.small_models import SMOL, random_adapter, random_rwkv, random_transformer
from tests.stores import LARGE, gguf_without_template, home, pull, put, tiny_draft  # noqa: F401

SLOW = 120_000  # the first load compiles kernels


def shows(page, text):
    expect(page.get_by_role("region", name="The loaded model")).to_contain_text(text, timeout=SLOW)


def row(page, name):
    return page.locator("#models .rows li", has=page.get_by_text(name, exact=True)).first


def download(page, text):
    box(page, "Hub id or link").fill(text)
    box(page, "Hub id or link").press("Enter")
    expect(box(page, "Hub id or link")).to_have_value("")


def open_models(page, server, text):
    visit(page, server.url)
    tab(page, "Model")
    shows(page, text)


def delete(page, title):
    page.once("dialog", lambda question: question.accept())
    pick(page, button(page, f"More for {title}"), "Delete")


@contextmanager
def intercepting(page, functions, handle):
    """Have `handle` deal with the page's calls of these server functions."""

    def choose(route):
        handle(route) if route.request.post_data_json["fn_name"] in functions else route.fallback()

    page.route(pattern := re.compile("/component_server"), choose)
    yield
    page.unroute(pattern, choose)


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

    with serving_flags(tmp_path / "data", "--chat", "--model", "us/absent") as server:
        visit(page, server.url)
        expect(page.locator("#header").get_by_role("alert")).to_contain_text("no public model us/absent")
        button(page, "Choose a model").click()
        download(page, "us/locked")
        expect(row(page, "us/locked").get_by_role("alert")).to_contain_text("is gated")

        hub.flow.clear()
        download(page, "https://huggingface.co/us/tiny/tree/main")
        page.wait_for_function("document.querySelector('.downloads .running progress')?.position > 0.5")
        button(page, "Cancel the download us/tiny").click()
        expect(row(page, "us/tiny")).to_contain_text(re.compile(r"Cancelled · \d+ kB of \d+ kB"))
        hub.flow.set()
        button(page, "Resume the download us/tiny").click()
        button(page, "Load the download us/tiny").click()
        shows(page, "tuned Llama forward")
        assert hub.weights_from[1] > 0

        download(page, "us/tone")
        button(page, "Apply us/tone").click()
        shows(page, "with the LoRA tone")
        button(page, "Remove us/tone").click()
        expect(button(page, "Apply us/tone")).to_be_enabled()
        assert server.host.model.lora == ()

        download(page, "us/geese")
        page.get_by_role("button", name="goose.pth · ").click()
        button(page, "Load goose.pth").click()
        shows(page, "RWKV-7")
        expect(page.get_by_label("Preset", exact=True)).to_have_value("RWKV")
        delete(page, "tiny")
        expect(button(page, "Load tiny")).to_be_hidden()


def test_options_are_remembered_and_a_failure_is_one_click_from_the_last_model(page, tmp_path, monkeypatch):
    for name in ("first", "second", "own-code"):
        random_transformer(tmp_path / "models" / name)
    (tmp_path / "models" / "own-code" / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    random_transformer(tmp_path / "models" / "<b>large", hidden_size=256)
    monkeypatch.setattr(model_list, "room_for_weights", lambda on_cpu: 50_000)
    with serving_flags(tmp_path, "--chat", "--model", "first", "--draft-model", "second") as server:
        visit(page, server.url)
        tab(page, "Model")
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


def test_a_link_download_can_be_loaded_and_deleted(page, hub, tmp_path):
    (hub.root / "geese").mkdir()
    random_rwkv(hub.root / "geese" / "my goose.pth", "7")
    random_transformer(tmp_path / "models" / "own")
    (tmp_path / "models" / "page.gguf").write_text("<html>Sign in</html>")
    link = f"{hub.url}/us/geese/resolve/main/my%20goose.pth"
    with serving_flags(tmp_path, "--chat", "--model", "own") as server:
        open_models(page, server, "tuned Llama")
        expect(row(page, "page.gguf")).to_contain_text(re.compile("Damaged.*a web page"))
        download(page, link)
        button(page, f"Load the download {link}").click()
        shows(page, "RWKV-7")
        expect(row(page, link)).to_be_hidden()
        delete(page, "my goose.pth")
        expect(page.locator(".refusal")).to_contain_text("is in use")
        server.host.switch("own")
        expect(page.locator(".refusal")).to_be_hidden()
        delete(page, "my goose.pth")
        expect(row(page, "my goose.pth")).to_be_hidden()
        assert not (tmp_path / "models" / "my goose.pth").exists()
        button(page, "More for own").click()
        expect(page.get_by_role("menuitem")).to_have_text(["Options"])


def test_what_was_deleted_is_not_downloaded_again(page, hub, tmp_path):
    random_adapter(hub.root / "tone", random_transformer(hub.root / "large"), target_modules=["q_proj"])
    random_transformer(hub.root / "small")
    with serving_flags(tmp_path, "--chat", "--model", "us/large", "--draft-model", "us/small") as server:
        open_models(page, server, "small as its draft")
        download(page, "us/tone")
        button(page, "Apply us/tone").click()
        shows(page, "with the LoRA tone")
        delete(page, "small")
        expect(page.locator(".refusal")).to_contain_text("us/small is in use")
        button(page, "Unload").click()
        shows(page, "No model is loaded")
        for title in ("small", "us/tone"):
            delete(page, title)
            expect(button(page, f"More for {title}")).to_be_hidden()
        expect(page.locator(".downloads li")).to_have_count(0)
    hub.asked.clear()
    with serving_flags(tmp_path, "--chat") as server:
        open_models(page, server, "tuned Llama")
        button(page, "Unload").click()
        shows(page, "Go back to large")
        delete(page, "large")
        expect(page.locator("#models .back")).to_be_hidden()
    with serving_flags(tmp_path, "--chat") as server:
        open_models(page, server, "No model is loaded")
    assert hub.asked == []


def test_the_download_of_a_cancelled_load_is_listed_and_its_error_goes_once_it_is_whole(page, hub, tmp_path):
    random_transformer(hub.root / "tiny")
    hub.flow.clear()
    with serving_flags(tmp_path, "--chat", "--model", "us/tiny") as server:
        open_models(page, server, "downloading")
        button(page, "Cancel").click()
        expect(row(page, "us/tiny")).to_contain_text("Cancelled")
        hub.flow.set()
        shows(page, "was cancelled")
        button(page, "Resume the download us/tiny").click()
        expect(button(page, "Load the download us/tiny")).to_be_visible()
        expect(page.locator("#models .failure")).to_be_hidden()


def test_a_message_names_the_field_of_each_option_and_leaves_other_flags():
    assert name_fields("Use --weights int8 or --cache-type float16, and lower --ctx-size.") == (
        "Use the option “Weights” set to int8 or the option “KV cache type” set to float16, "
        "and lower the option “Context, in tokens”."
    )
    kept = "Raise --cache-size, or look in --lora-dir and models--us--lora."
    assert name_fields(kept) == kept


def test_errors_name_fields_and_go_with_their_cause(page, tmp_path, monkeypatch):
    size = sizes.size_on_disk(random_transformer(tmp_path / "models" / "large"))
    monkeypatch.setattr(sizes, "room_for_weights", lambda on_cpu: size * 0.6)
    with (
        scripted("ok") as model,
        serving(model, tmp_path / "remote", tab=None, key="secret") as remote,
        serving_flags(tmp_path, "--chat", "--model", "large") as server,
    ):
        visit(page, server.url)
        expect(page.locator("#header").get_by_role("alert")).to_contain_text("with the option “Weights” set to int8")
        tab(page, "Model")
        button(page, "Dismiss").click()
        shows(page, "No model is loaded")

        address = remote.url.replace("http://127.0.0.1", "localhost")
        box(page, "Hub id or link").fill(address)
        box(page, "Hub id or link").press("Enter")
        expect(page.locator(".refusal")).to_contain_text("choose “Connect to a server”")
        box(page, "Hub id or link").fill("")
        expect(page.locator(".refusal")).to_be_hidden()

        button(page, "Open a path").click()
        page.keyboard.type("absent\n")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_be_visible()
        page.get_by_label("Folder, .gguf or .pth").fill(address)
        expect(page.get_by_role("dialog").get_by_role("alert")).to_be_hidden()
        page.keyboard.press("Enter")
        shows(page, "Pass its key with the option “API key”")

        button(page, "Connect to a server").click()
        page.get_by_label("Server URL").fill(remote.url.removeprefix("http://"))
        page.get_by_label("API key").fill("secret")
        button(page, "Connect").click()
        shows(page, "remote Tokenloom server")

        button(page, "Open a path").click()
        monkeypatch.undo()
        page.keyboard.type(f'"{tmp_path / "models" / "large"}"\n')  # as Windows copies a path
        shows(page, "tuned Llama")


def test_an_action_that_arrives_twice_or_loses_its_answer_happens_once(page, tmp_path):
    for name in ("first", "second"):
        random_transformer(tmp_path / "models" / name)
    with serving_flags(tmp_path, "--chat", "--model", "first") as server:
        host = server.host

        def twice(route):
            route.fetch()
            eventually(lambda: host.model or host.error, 120)
            route.fulfill(response=route.fetch())

        def lose_answer(route):
            route.fetch()
            route.abort()

        open_models(page, server, "tuned Llama")
        with intercepting(page, ("load", "unload", "go_back"), twice):
            for action, function in [("Load second", "load"), ("Unload", "unload"), ("Go back to second", "go_back")]:
                with page.expect_response(lambda got, name=function: f'"{name}"' in (got.request.post_data or "")):
                    button(page, action).click()
            expect(button(page, "Unload second")).to_be_visible()
        assert (host.wait(threading.Event()).name, host.loads) == ("second", 3)

        with intercepting(page, ("load", "listing"), lose_answer):
            button(page, "Load first").click()
            expect(button(page, "Unload first")).to_be_visible()
            expect(page.locator(".refusal")).to_be_hidden()
            button(page, "Options").click()
            page.get_by_label("Context, in tokens").fill("300")
            page.keyboard.press("Enter")
            expect(page.locator("#models .context")).to_contain_text("300 tokens")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(row(page, "first")).to_contain_text("context 300")
        assert (host.wait(threading.Event()).context_size, host.loads) == (300, 5)

        with intercepting(page, ("unload",), lambda route: route.abort()):
            button(page, "Unload").click()
            expect(page.locator(".refusal")).to_contain_text("does not answer")


def test_the_second_click_of_a_double_click_does_nothing(page, tmp_path):
    for name in ("first", "second"):
        random_transformer(tmp_path / "models" / name)
    with serving_flags(tmp_path, "--chat", "--model", "first") as server:
        open_models(page, server, "tuned Llama")
        button(page, "Load second").click()
        button(page, "Unload second").hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        button(page, "Options").click()
        expect(page.get_by_role("dialog")).to_be_visible()
        assert server.host.model.name == "second"


def test_a_tab_that_is_behind_undoes_nothing_and_catches_up(page, browser, hub, tmp_path):
    for name in ("first", "second"):
        random_transformer(tmp_path / "models" / name)
    random_transformer(hub.root / "spare")
    with serving_flags(tmp_path, "--chat", "--model", "first") as server, browser.new_page() as other:
        for each in (page, other):
            open_models(each, server, "tuned Llama")
        download(other, "us/spare")
        button(other, "Dismiss us/spare").click()
        expect(row(page, "spare")).to_be_visible()
        expect(page.locator(".downloads li")).to_have_count(0)
        delete(other, "spare")
        expect(row(page, "spare")).to_be_hidden()

        with intercepting(page, ("status",), lambda route: route.abort()):
            shows(page, "does not answer")
            button(other, "Load second").click()
            expect(button(other, "Unload second")).to_be_visible()
            button(page, "Unload first").click()
            expect(page.locator(".refusal")).to_contain_text("has just switched the model")
        assert server.host.model.name == "second"
        expect(button(page, "Unload second")).to_be_visible()


def test_a_draft_is_offered_and_downloaded_with_one_click(page, hub, tiny_draft, tmp_path):
    random_transformer(tmp_path / "models" / "large", **LARGE)
    with serving_flags(tmp_path, "--chat", "--model", "large") as server:
        open_models(page, server, "Download us/small as this model's draft model")
        assert hub.asked == []
        switches = server.host.switches
        button(page, "Use it as a draft").click()
        shows(page, "with small as its draft")
        assert server.host.switches == switches, "the model stays loaded"
        expect(button(page, "Use it as a draft")).to_be_hidden()


def test_a_draft_that_cannot_be_downloaded_leaves_the_model_running(page, hub, tiny_draft, tmp_path):
    random_transformer(tmp_path / "models" / "large", **LARGE)
    shutil.rmtree(tiny_draft)
    with serving_flags(tmp_path, "--chat", "--model", "large") as server:
        open_models(page, server, "Download us/small as this model's draft model")
        button(page, "Use it as a draft").click()
        expect(page.locator("#models .downloads")).to_contain_text("Cannot download us/small")
        assert server.host.model and not server.host.error


def test_other_programs_models_load_in_place_and_cannot_be_deleted(page, tmp_path, monkeypatch):
    weights, stores = gguf_without_template(tmp_path / "source"), tmp_path / "stores"
    for variable in ("OLLAMA_MODELS", "LMSTUDIO_HOME"):
        monkeypatch.setenv(variable, str(stores))
    pull(stores, "hf.co/us/tiny/Q4", model=weights, template=b"<start_of_turn>user\n{{ .Prompt }}<end_of_turn>")
    put(stores / "models" / "ann" / "tiny" / "studio.gguf", weights)
    before = {path: path.stat().st_mtime_ns for path in stores.rglob("*")}
    with serving_flags(tmp_path, "--chat", "--model", "ann/tiny", "--loader", "tokenloom") as server:
        open_models(page, server, "tuned Llama")
        expect(row(page, "studio.gguf")).to_contain_text(re.compile("Loaded.*GGUF · LM Studio · ann/tiny"))
        button(page, "More for studio.gguf").click()
        expect(page.get_by_role("menuitem")).to_have_text(["Options"])
        page.keyboard.press("Escape")
        button(page, "Load hf.co/us/tiny:Q4").click()
        expect(row(page, "hf.co/us/tiny:Q4")).to_contain_text(re.compile("Loaded.*Ollama"), timeout=SLOW)
        assert server.store.preference("model") == "hf.co/us/tiny:Q4"
    with load_model("us/tiny:q4", loader="tokenloom") as model:
        assert "<start_of_turn>" in model.tokenizer.chat_template
    assert {path: path.stat().st_mtime_ns for path in stores.rglob("*")} == before
