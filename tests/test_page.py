import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import gradio as gr
import pytest
from playwright.sync_api import expect

from modules.errors import ModelError
from modules.extensions import Extension, load_extension
from modules.importing.transcript import export_json
from modules.weights.download.progress import Progress
from tests.browsing import box, browser, button, choose, last_reply, page, send, tab, unfold, visit  # noqa: F401
from tests.scripted import eventually, scripted
from tests.servers import serving, stored_text


def test_a_real_model_writes_and_stops_in_all_three_modes(page, smol_server):
    visit(page, smol_server.url)
    choose(page, "Preset", "Greedy")
    expect(page.locator("#temperature input[type=number]")).to_have_value("0")
    box(page, "Stopping strings").fill('"aris", " 5"')
    send(page, "What is the capital of France?")
    expect(last_reply(page).locator(".ending")).to_contain_text('Stopped at "aris"')
    expect(last_reply(page).locator(".body")).to_have_text("The capital of France is P")
    expect(box(page, "Message")).to_have_value("")

    tab(page, "Notebook")
    box(page, "Notebook").fill("Counting: 0, 1, 2,")
    button(page, "Generate").click()
    expect(page.locator("#notebook .ending")).to_contain_text('Stopped at " 5"')
    expect(box(page, "Notebook")).to_have_value("Counting: 0, 1, 2, 3, 4,")

    tab(page, "Default")
    box(page, "Input").fill("Counting: 0, 1, 2,")
    box(page, "Input").press("Shift+Enter")
    expect(page.locator("#default .ending")).to_contain_text('Stopped at " 5"')
    expect(box(page, "Output")).to_have_value(" 3, 4,")
    expect(box(page, "Input")).to_have_value("Counting: 0, 1, 2,")

    page.reload()
    expect(box(page, "Stopping strings")).to_have_value('"aris", " 5"')
    assert "Traceback" not in smol_server.log


def test_a_preset_applies_when_it_is_picked_and_only_then(page, tmp_path):
    with scripted() as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        temperature, preset = page.locator("#temperature input[type=number]"), page.get_by_label("Preset", exact=True)
        temperature.fill("1.5")
        preset.focus()
        box(page, "Message").focus()
        page.wait_for_timeout(500)
        expect(temperature).to_have_value("1.5")
        preset.focus()
        for key in ("ArrowDown", "ArrowDown", "Enter"):
            preset.press(key)
        expect(preset).not_to_have_value("Balanced")
        expect(temperature).not_to_have_value("1.5")


def test_the_page_shows_progress_and_an_early_message_waits(page, tmp_path):
    loaded = threading.Event()

    def load(report):
        report(Progress("downloading", 250_000_000, 1_000_000_000))
        return loaded.wait() and model

    with scripted("Hello") as model, serving(load, tmp_path) as server:
        visit(page, server.url)
        expect(page.locator("#header")).to_contain_text("downloading, 250 of 1,000 MB")
        send(page, "Early")
        expect(page.get_by_text("will be sent when the model is ready")).to_be_visible()
        page.reload()
        expect(box(page, "Message")).to_have_value("Early")
        loaded.set()
        expect(last_reply(page).locator(".body")).to_have_text("Hello")
        expect(box(page, "Message")).to_have_value("")
        expect(page.locator("#header .state")).to_have_text("ready")


def test_streaming_stop_regenerate_and_versions(page, tmp_path):
    with scripted("Yes.", "\nMi", gate := threading.Event(), *["x"] * 400, delay=0.02) as model:
        with serving(model, tmp_path) as server:
            visit(page, server.url)
            box(page, "Stopping strings").fill(r"\nMira:")
            send(page, "Hi")
            expect(last_reply(page).locator(".body")).to_have_text("Yes.")
            expect(button(page, "Send")).to_be_hidden()
            gate.set()
            expect(last_reply(page)).to_contain_text("Mixx")
            button(page, "Stop").click()
            expect(last_reply(page).locator(".ending")).to_contain_text("Stopped by you")
            first = last_reply(page).locator(".body").inner_text()

            model.backend.steps[:] = list(b"Again")
            button(page, "Regenerate").click()
            expect(last_reply(page).locator(".place")).to_have_text("2/2")
            expect(last_reply(page).locator(".body")).to_have_text("Again")
            button(page, "Previous version").click()
            expect(last_reply(page).locator(".body")).to_have_text(first)


@pytest.mark.parametrize(
    ("mode", "name", "keys"), [("chat", "Message", "Enter"), ("notebook", "Notebook", "Shift+Enter")]
)
def test_a_reply_outlives_its_tab(page, tmp_path, mode, name, keys):
    def shows(text):
        if mode == "chat":
            return expect(last_reply(page).locator(".body")).to_have_text(text)
        return expect(box(page, name)).to_have_value(f"Go:{text}")

    gates = threading.Event(), threading.Event()
    with scripted("one", gates[0], " two", gates[1], "!") as model, serving(model, tmp_path, tab=mode) as server:
        visit(page, server.url)
        box(page, name).fill("Go:")
        box(page, name).press(keys)
        shows("one")
        page.goto("about:blank")
        gates[0].set()
        page.goto(server.url)
        shows("one two")
        expect(button(page, "Stop")).to_be_visible()
        gates[1].set()
        shows("one two!")


def test_a_reply_lands_in_its_own_chat(page, tmp_path):
    with scripted("one", gate := threading.Event(), " two") as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        send(page, "First chat")
        expect(last_reply(page)).to_contain_text("one")
        tab(page, "Characters")
        button(page, "Chat with Ferrywoman").click()
        expect(last_reply(page)).to_contain_text("Where are you bound?")
        other, first = (chat.id for chat in server.store.conversations("chat"))
        before = export_json(server.store, other)
        gate.set()
        eventually(lambda: not server.writer.writing(first))
        assert export_json(server.store, other) == before
        expect(button(page, "Send")).to_be_visible()
        expect(page.locator("article")).to_have_count(1)
        page.locator("#chat-list").get_by_text("First chat").click()
        expect(last_reply(page).locator(".body")).to_have_text("one two")


def test_bad_input_gets_one_message_and_the_text_stays(page, tmp_path):
    with scripted("ok", context_size=300) as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        for mode, name, keys in [("Chat", "Message", "Enter"), ("Notebook", "Notebook", "Shift+Enter")]:
            tab(page, mode)
            for stops, length, text, cause in [
                ('"open', "9", "mine", "Stopping strings (custom_stopping_strings): the quote at character 1"),
                ("", "4.5", "mine", "(max_new_tokens) should be a valid integer"),
                *[("", "9", "long " * 99, "context of 300")] * (mode == "Chat"),
            ]:
                box(page, "Stopping strings").fill(stops)
                page.get_by_label("Reply length").fill(length)
                box(page, name).fill(text)
                box(page, name).press(keys)
                expect(page.locator(f"#{mode.lower()}").get_by_role("alert")).to_contain_text(cause)
                expect(box(page, name)).to_have_value(text)
        assert page.locator("article").count() == 0
        box(page, "Stopping strings").fill('"<b>*a*')
        expect(page.locator("#custom_stopping_strings.invalid")).to_contain_text("never closed")
        box(page, "Stopping strings").fill('"a"')
        expect(page.locator("#custom_stopping_strings.invalid")).to_have_count(0)


def test_a_model_that_failed_to_load_is_explained(page, tmp_path):
    def load(report):
        raise ModelError("Cannot load <b>it</b>: the file is damaged.")

    with serving(load, tmp_path) as server:
        visit(page, server.url)
        expect(page.locator("#header").get_by_role("alert")).to_have_text("Cannot load <b>it</b>: the file is damaged.")
        send(page, "mine")
        expect(page.locator("#chat").get_by_role("alert")).to_contain_text("damaged")
        expect(box(page, "Message")).to_have_value("mine")


def test_text_from_models_and_users_stays_text(page, tmp_path):
    code = "</div> ${1+1} {{x}} __init__"
    script = ["List<int> a && b <img src=x onerror=alert(1)> ![a](/x.png) [b](javascript:x)", f"\n```\n{code}"]
    with scripted(*script) as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        send(page, typed := r"<script>throw 1</script> a*b*c __init__ \\share")
        expect(last_reply(page).locator("pre")).to_have_text(code)
        expect(last_reply(page)).to_contain_text("List<int> a && b <img src=x")
        expect(page.locator("article.user .body")).to_have_text(typed)
        assert page.locator("article :is(img, script, a[href^=javascript])").count() == 0


def test_typed_text_and_chats_survive_a_restart(page, tmp_path):
    with scripted("ok") as model:
        with serving(model, tmp_path) as server:
            visit(page, server.url)
            send(page, "Before")
            expect(last_reply(page).locator(".ending")).to_contain_text("Finished")
            tab(page, "Notebook")
            box(page, "Notebook").fill("Only typed")
            eventually(lambda: stored_text(server) == "Only typed")
        box(page, "Notebook").fill("Only typed, also while it was down")
        expect(page.locator("#notebook").get_by_role("alert")).to_contain_text("Not saved yet")
        with serving(model, tmp_path, port=urlsplit(server.url).port):
            expect(page.locator("#notebook").get_by_role("alert")).to_be_hidden()
            tab(page, "Chat")
            send(page, "After")
            expect(page.locator("article .body")).to_have_text(["Before", "ok", "After", "ok"])
            page.reload()
            tab(page, "Notebook")
            expect(box(page, "Notebook")).to_have_value("Only typed, also while it was down")


def test_extensions_add_controls_styles_and_scripts_and_may_fail(page, tmp_path):
    decorated = SimpleNamespace(
        params={"is_tab": True, "display_name": "Mine"},
        ui=lambda: gr.Markdown("My own tab"),
        custom_css=lambda: "h1 { letter-spacing: 3px }",
        custom_js=lambda: "function mine() { return 7 }; document.body.dataset.mine = 'ran'",
    )
    faulty = SimpleNamespace(ui=lambda: 1 / 0, input_modifier=lambda text: text if text != "boom" else 1 / 0)
    extensions = [decorated, Extension(faulty, "faulty"), load_extension("regex_replace")]
    with scripted("a c", "at sat") as model, serving(model, tmp_path, extensions) as server:
        visit(page, server.url)
        expect(page.locator("h1")).to_have_css("letter-spacing", "3px")
        expect(page.locator("body")).to_have_attribute("data-mine", "ran")
        assert page.evaluate("mine()") == 7
        send(page, "boom")
        expect(page.locator("#chat").get_by_role("alert")).to_contain_text("extension faulty failed in input_modifier")
        unfold(page, "Regex replacement")
        page.get_by_label("Rules").fill("cat => good dog")
        box(page, "Stopping strings").fill("dog")
        eventually(lambda: extensions[2].params["rules"])
        send(page, "Hi")
        expect(last_reply(page).locator(".ending")).to_contain_text('Stopped at "dog"')
        expect(last_reply(page).locator(".body")).to_have_text("a good")
        tab(page, "Mine")
        expect(page.get_by_text("My own tab")).to_be_visible()


def test_a_message_right_after_another_event_or_a_double_click_gets_its_reply(page, tmp_path):
    with scripted(*"ok", delay=0.1) as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        for turn in range(8):
            box(page, "Message").fill("Hi")
            page.locator("#temperature input[type=number]").fill(f"0.{turn}")
            page.wait_for_timeout(10 * turn)
            box(page, "Message").press("Enter") if turn else button(page, "Send").dblclick()
            expect(page.locator(".ending", has_text="Finished")).to_have_count(turn + 1)


def test_two_tabs_never_undo_each_others_settings(page, browser, tmp_path):
    with scripted() as model, serving(model, tmp_path, tab="notebook") as server, browser.new_page() as other:
        visit(page, server.url)
        visit(other, server.url)
        box(page, "Stopping strings").fill('"kept"')
        other.get_by_label("Reply length").fill("7")
        eventually(lambda: server.store.preference("settings.Balanced.max_new_tokens") == 7)
        page.reload()
        expect(box(page, "Stopping strings")).to_have_value('"kept"')
        expect(page.get_by_label("Reply length")).to_have_value("7")


def test_a_presets_settings_apply_even_without_a_control(page, tmp_path):
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets" / "Curt.yaml").write_text("stop: [b]\nseed: 12345678901234567")
    with scripted(*"abc") as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        choose(page, "Preset", "Curt")
        expect(page.locator("#temperature input[type=number]")).to_have_value("1")
        send(page, "Hi")
        expect(last_reply(page).locator(".ending")).to_contain_text('Stopped at "b"')
        expect(last_reply(page).locator(".ending")).to_contain_text("seed 12345678901234567")


def test_the_api_docs_work_without_another_host(page, tmp_path):
    with scripted(" there was a test") as model, serving(model, tmp_path, tab=None) as server:
        page.goto(f"{server.url}/docs")
        page.get_by_text("/v1/completions", exact=True).click()
        button(page, "Try it out").click()
        button(page, "Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("there was a test")


def test_a_phone_shows_the_text_and_folds_the_sidebars(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 760})
    with scripted("ok") as model, serving(model, tmp_path, tab="default") as server:
        page.goto(server.url)
        expect(button(page, "Generate")).to_be_in_viewport(ratio=1)
        expect(box(page, "Stopping strings")).not_to_be_in_viewport()
        button(page, "Settings").click()
        expect(box(page, "Stopping strings")).to_be_in_viewport()
        button(page, "Settings").click()
        tab(page, "Chat")
        for name, reached in (("New chat with another character", "Chat with Tutor"), ("New chat", "Send")):
            button(page, "Chats").click()
            button(page, name).click()
            expect(button(page, reached)).to_be_visible()
        expect(page.locator("#chat .empty")).to_contain_text("Assistant")


def test_the_header_opens_the_model_tab_where_the_tabs_do_not_fit(page, tmp_path):
    page.set_viewport_size({"width": 320, "height": 640})
    extension = SimpleNamespace(params={"is_tab": True, "display_name": "Mine"}, ui=lambda: gr.Markdown("My own tab"))
    with scripted() as model, serving(model, tmp_path, [extension]) as server:
        page.goto(server.url)
        button(page, "test-model").click()
        expect(page.locator("#models .current")).to_be_visible()


def test_an_idle_page_draws_no_frames(page, tmp_path):
    asked_in_a_moment = """async () => {
        const first = requestAnimationFrame(() => {});
        await new Promise((resolve) => setTimeout(resolve, 300));
        return requestAnimationFrame(() => {}) - first - 1;
    }"""
    with scripted("Hi") as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        eventually(lambda: page.evaluate(asked_in_a_moment) == 0)
