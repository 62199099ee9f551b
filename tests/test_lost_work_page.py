"""What the page does when an answer is lost, in a second tab, and straight after typing."""

import re
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from modules.notebook.edits import Edit
from modules.ui import transfers
from tests.browsing import box, browser, button, choose, last_reply, page, pick, send, tab, unfold, visit  # noqa: F401
from tests.cards import lay_out
from tests.scripted import eventually, job_count, last_prompt, scripted
from tests.servers import serving, stored_text
from tests.test_chat_page import give, has_said, server, shared_server, shows, will_say  # noqa: F401
from tests.test_notebook_page import holds

CALLS = "**/component_server*/**"


class Network:
    """While it is down, one server function's requests arrive and lose their answers, and no other arrives."""

    def __init__(self, page, losing, arrives=True):
        self.is_down, self._losing, self._arrives = True, losing, arrives
        page.route(CALLS, self._carry)

    def _carry(self, route):
        name = route.request.post_data_json["fn_name"]
        if not self.is_down or name == "status":
            return route.continue_()
        if name == self._losing and self._arrives:
            route.fetch()
        return route.abort()


@pytest.fixture
def notebook(page, server):
    server.document = server.documents.open("notebook", server.documents.create("notebook"))
    visit(page, server.url)
    tab(page, "Notebook")
    return server


def alert(page, mode="chat"):
    return page.locator(f"#{mode}").get_by_role("alert")


def texts(server):
    return [message.text for message in server.store.below(server.chat, None)]


@pytest.mark.parametrize("then", ["wait", "reload"])
def test_a_send_whose_answer_is_lost_is_stored_once(page, server, then):
    visit(page, server.url)
    network = Network(page, "generate")
    for _ in range(3):
        send(page, "Once")
        expect(alert(page)).to_contain_text("does not answer")
    network.is_down = False
    if then == "reload":
        page.reload()
    shows(page, "Once", "ok")
    expect(box(page, "Message")).to_have_value("")
    expect(alert(page)).to_be_hidden()
    assert texts(server) == ["Once", "ok"]
    send(page, "Once")
    shows(page, "Once", "ok", "Once", "ok")


def test_a_send_that_never_arrived_says_so_and_can_be_sent_again(page, server):
    visit(page, server.url)
    network = Network(page, "generate", arrives=False)
    send(page, "Again")
    expect(alert(page)).to_contain_text("does not answer")
    network.is_down = False
    expect(alert(page)).to_contain_text("did not reach the server")
    box(page, "Message").press("Enter")
    shows(page, "Again", "ok")


def test_an_edit_and_an_undo_whose_answers_are_lost_happen_once(page, notebook):
    box(page, "Notebook").fill("Go ")
    for count in (1, 2):
        button(page, "Generate").click()
        holds(page, "Go " + "ok" * count)
    network = Network(page, "walk")
    for _ in range(2):
        with page.expect_event("requestfailed", lambda request: '"walk"' in request.post_data):
            button(page, "Undo").click()
    network.is_down = False
    holds(page, "Go ok")
    button(page, "Undo").click()
    holds(page, "Go ")


def test_each_tab_keeps_its_own_unsent_message(browser, server):
    with browser.new_context() as context:
        first, second = context.new_page(), context.new_page()
        for each in (first, second):
            visit(each, server.url)
        box(first, "Message").fill("From the first")
        send(second, "Sent")
        shows(second, "Sent", "ok")
        box(second, "Message").fill("From the second")
        for each, text in ((first, "From the first"), (second, "From the second")):
            each.reload()
            expect(box(each, "Message")).to_have_value(text)
        first.close(), second.close()
        visit(third := context.new_page(), server.url)
        expect(box(third, "Message")).to_have_value("From the second")


def test_unsent_text_stays_with_its_data_folder(page, tmp_path):
    with scripted("ok") as model:
        with serving(model, tmp_path / "one") as one:
            visit(page, one.url)
            box(page, "Message").fill("Private")
        port = urlsplit(one.url).port
        with serving(model, tmp_path / "two", port=port) as two:
            two.chats.create("Assistant")
            box(page, "Message").press("Enter")
            expect(alert(page)).to_contain_text("another data folder")
            visit(page, two.url)
            expect(page.locator("#chat .empty")).to_be_visible()
            expect(box(page, "Message")).to_have_value("")
        with serving(model, tmp_path / "one", port=port):
            visit(page, one.url)
            expect(box(page, "Message")).to_have_value("Private")


def test_an_attachment_stays_with_the_chat_that_was_left_while_it_was_read(page, server, monkeypatch):
    gate, read = threading.Event(), transfers.read_attachment
    monkeypatch.setattr(transfers, "read_attachment", lambda file: gate.wait() and read(file))
    has_said(server, "Home", "Yes")
    visit(page, server.url)
    give(page.locator("#chat"), slow_txt=b"Words")
    button(page, "New chat").click()
    shows(page)
    with page.expect_response(lambda response: "attachment" in response.url):
        gate.set()
    expect(page.locator(".composer .files li")).to_have_count(0)
    page.locator("#chat-list").get_by_text("Home").click()
    expect(page.locator(".composer .files")).to_have_text("slow.txt")


def test_a_second_tab_is_told_that_its_document_was_deleted_and_typing_brings_it_back(page, notebook):
    box(page, "Notebook").fill("Kept")
    eventually(lambda: page.wait_for_timeout(20) or stored_text(notebook) == "Kept")
    notebook.store.set_deleted(notebook.document, True)
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    expect(note := page.get_by_text("This document was deleted")).to_be_visible()
    page.keyboard.type("!")
    expect(note).to_be_hidden()
    expect(page.locator("#chat-list .rows")).to_contain_text("Kept!")


def test_saving_goes_on_after_a_script_has_failed(browser, server):
    with browser.new_page() as page:
        server.documents.open("notebook", server.documents.create("notebook"))
        visit(page, server.url)
        tab(page, "Notebook")
        expect(box(page, "Notebook")).to_be_editable()
        page.evaluate("""() => {
            const post = BroadcastChannel.prototype.postMessage;
            BroadcastChannel.prototype.postMessage = () => {
                BroadcastChannel.prototype.postMessage = post;
                throw new Error("once");
            };
        }""")
        with page.expect_event("pageerror"):
            box(page, "Notebook").fill("One")
        page.keyboard.type(" two")
        eventually(lambda: page.wait_for_timeout(20) or stored_text(server) == "One two")


def test_an_action_waits_for_what_was_just_typed_or_picked(page, notebook):
    def slowly(route):
        if route.request.post_data_json["fn_name"] in ("choose", "use"):
            page.wait_for_timeout(400)
        route.continue_()

    box(page, "Notebook").fill("Go")
    pick(page, button(page, "Document actions"), "Memory, note and lore")
    page.route(CALLS, slowly)
    box(page, "Memory").fill("Remember")
    box(page, "Notebook").press("Shift+Enter")
    holds(page, "Gook")
    assert last_prompt(notebook.model) == "Remember\n\nGo"
    choose(page, "Preset", "Greedy")
    button(page, "Weave").click()
    expect(alert(page, "notebook")).to_contain_text("would be the same")
    choose(page, "Preset", "Balanced")
    expect(alert(page, "notebook")).to_be_hidden()


def test_shortcuts_belong_to_the_editor_that_has_the_focus(page, server):
    has_said(server, "One", "Two")
    visit(page, server.url)
    page.get_by_text("System prompt and notes").click()
    box(page, "System prompt").press("Control+Enter")
    tab(page, "Notebook")
    unfold(page, "Constraints")
    before = len(server.model.backend.prompts)
    for label in ("Grammar", "JSON schema"):
        for key in ("a", "Enter", "b", "Shift+Enter"):
            page.get_by_label(label).press(key)
        expect(page.get_by_label(label)).to_have_value("a\nb\n")
        page.get_by_label(label).fill("")
        expect(page.locator(".invalid")).to_have_count(0)
    assert (texts(server), len(server.model.backend.prompts)) == (["One", "Two"], before)


def test_typing_goes_on_in_the_text_after_a_weave_card_is_clicked(page, notebook):
    box(page, "Notebook").fill("Go ")
    button(page, "Weave").click()
    holds(page, "Go ok")
    page.locator("#notebook .strands button").nth(2).click()
    page.keyboard.type(" and on")
    eventually(lambda: page.wait_for_timeout(20) or stored_text(notebook) == "Go ok and on")
    holds(page, "Go ok and on")


def test_deleting_a_chat_stops_its_reply(page, server):
    will_say(server, "Endless", gate := threading.Event(), "x" * 400)
    visit(page, server.url)
    send(page, "Doomed")
    expect(last_reply(page)).to_contain_text("Endless")
    pick(page, button(page, "Options for Doomed"), "Delete")
    eventually(lambda: page.wait_for_timeout(20) or server.writer.latest(server.chat)._cancelled.is_set())
    gate.set()
    expect(page.get_by_text("Chat deleted.")).to_be_visible()
    assert not job_count(server.model)
    assert server.store.branch(server.chat)[-1].details["finish_reason"] == "cancelled"


def test_search_goes_on_past_its_first_hundred_hits(page, server):
    for number in range(104):
        has_said(server, f"A wombat, number {number}", chat=server.store.create("chat", "Assistant"))
    visit(page, server.url)
    page.get_by_label("Search chats").fill("wombat")
    button(page, "Show more results").click()
    expect(page.locator("#chat-list .rows .excerpt")).to_have_count(104)


def test_a_preset_keeps_the_other_settings_only_when_asked_and_then_restores_empty_ones(page, tmp_path):
    def save(name, everything):
        button(page, "Save preset").click()
        page.locator("#preset-tools").get_by_label("Name", exact=True).fill(name)
        page.get_by_label("Also keep stops").set_checked(everything)
        page.keyboard.press("Enter")
        expect(preset).to_have_value(name)

    with scripted() as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        preset, choices = page.get_by_label("Preset", exact=True), page.get_by_label("Choices")
        unfold(page, "Constraints")
        choices.fill('"yes"')
        save("Listed", True)
        save("Bare", False)
        assert "choices" not in (tmp_path / "presets" / "Bare.yaml").read_text()
        choices.fill("")
        page.get_by_label("Regular expression").fill("no")
        save("Matched", True)
        for name, reply in (("Listed", "yes"), ("Matched", "no")):
            choose(page, "Preset", name)
            send(page, "Well?")
            expect(last_reply(page).locator(".body")).to_have_text(reply)
            expect(button(page, "Send")).to_be_visible()
        choices.fill('"changed"')
        preset.press("Enter")
        preset.press("Enter")
        expect(choices).to_have_value("")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_active_tab_can_be_read_and_a_phones_buttons_can_be_hit(page, server, scheme):
    def luminance(selector, name):
        colour = page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{name}")
        shares = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        linear = [share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 390, "height": 760})
    page.goto(server.url)
    expect(page.locator("#chat .empty")).to_be_visible()
    pair = luminance("[role=tab][aria-selected=true]", "color"), luminance("gradio-app", "backgroundColor")
    assert max(pair) / min(pair) >= 4.5
    sizes = [each.bounding_box() for each in page.locator(".composer .tools button:visible").all()]
    assert len(sizes) == 4 and min(min(size["width"], size["height"]) for size in sizes) >= 44


def test_two_tabs_tick_lorebooks_without_unticking_each_others(page, server):
    for name in ("Hills", "Sea"):
        server.content.add("lorebook", name, ".json", b'{"entries": []}')
    visit(page, server.url)
    page.get_by_text("System prompt and notes").click()
    expect(page.get_by_label("Sea", exact=True)).to_be_enabled()
    server.chats.set_options(server.chat, {"lorebooks": ["Hills"]})
    page.get_by_label("Sea", exact=True).check()
    options = server.store.conversation
    eventually(lambda: page.wait_for_timeout(20) or options(server.chat).options["lorebooks"] == ["Hills", "Sea"])


def test_a_replys_error_names_the_pages_fields_and_goes_with_its_cause(page, tmp_path):
    with scripted(MemoryError()) as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        unfold(page, "Prompt")
        page.get_by_label("Truncation length").fill("5")
        send(page, "Too long")
        expect(alert(page)).to_contain_text("Raise Truncation length")
        page.get_by_label("Truncation length").fill("0")
        expect(alert(page)).to_be_hidden()
        box(page, "Message").press("Enter")
        expect(last_reply(page).locator(".problem")).to_contain_text("the option “Context, in tokens”")


def test_a_change_whose_answer_is_lost_ends_as_if_it_had_been_answered(page, server):
    def losing(function, act):
        network = Network(page, function)
        act()
        expect(alert(page)).to_contain_text("does not answer")
        network.is_down = False
        expect(alert(page)).to_be_hidden()

    has_said(server, "One", "Two")
    visit(page, server.url)
    more, chats = page.locator("article [data-do=more]"), len(server.store.conversations("chat"))
    pick(page, more.last, "Insert a message below")
    box(page, "New message").fill("Three")
    losing("change", lambda: box(page, "New message").press("Control+Enter"))
    expect(box(page, "New message")).to_have_count(0)
    losing("change", lambda: pick(page, more.last, "Delete"))
    button(page, "Undo").click()
    shows(page, "One", "Two", "Three")
    losing("open_chat", button(page, "New chat").click)
    expect(page.locator("article")).to_have_count(0)
    assert len(server.store.conversations("chat")) == chats + 1


def test_a_message_that_a_second_tab_showed_does_not_come_back_after_it_was_sent(browser, server):
    with browser.new_context() as context:
        visit(first := context.new_page(), server.url)
        box(first, "Message").fill("Book the ferry")
        visit(second := context.new_page(), server.url)
        expect(box(second, "Message")).to_have_value("Book the ferry")
        first.wait_for_timeout(200)  # for the tabs to hear of each other
        second.close()
        box(first, "Message").press("Enter")
        shows(first, "Book the ferry", "ok")
        expect(box(first, "Message")).to_have_value("")
        first.reload()
        shows(first, "Book the ferry", "ok")
        expect(box(first, "Message")).to_have_value("")


def test_typing_that_is_not_saved_yet_survives_a_pick_from_a_weave(page, notebook):
    box(page, "Notebook").fill("Go ")
    button(page, "Weave").click()
    holds(page, "Go ok")
    expect(button(page, "Weave")).to_be_enabled()
    page.evaluate("""() => {
        document.execCommand("insertText", false, " mine");
        document.querySelectorAll("#notebook .strands button")[1].click();
    }""")
    expect(page.get_by_text("You have typed since")).to_be_visible()
    assert stored_text(notebook) == "Go ok mine"
    holds(page, "Go ok mine")


def test_a_setting_and_a_preset_are_stored_once_the_server_is_back(page, tmp_path):
    with scripted() as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        unfold(page, "Constraints")
        network = Network(page, "use")
        choose(page, "Preset", "Greedy")
        expect(problem := page.locator("#preset-tools .picker .problem")).to_contain_text("does not answer")
        network.is_down = False
        expect(problem).to_be_hidden()
        expect(page.get_by_label("Preset", exact=True)).to_have_value("Greedy")
        network.is_down = True
        with page.expect_event("requestfailed"):
            page.get_by_label("Regular expression").fill("offline")
        network.is_down = False
        stored = "SELECT 1 FROM preferences WHERE value LIKE '%offline%'"
        eventually(lambda: page.wait_for_timeout(20) or server.store.query(stored))


def test_replacing_a_preset_keeps_its_stops_unless_the_box_is_unticked(page, tmp_path):
    lay_out(tmp_path, {"presets/Mine.yaml": "custom_stopping_strings: '\"ZZ\"'"})
    with scripted() as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        choose(page, "Preset", "Mine")
        button(page, "Save preset").click()
        expect(page.get_by_label("Also keep stops")).to_be_checked()


def test_an_error_about_an_attachment_goes_with_it(page, tmp_path):
    with scripted(context_size=300) as model, serving(model, tmp_path) as server:
        visit(page, server.url)
        give(page.locator("#chat"), big_txt="word " * 400)
        expect(button(page, "Remove big.txt")).to_be_visible()
        send(page, "Read")
        expect(alert(page)).to_contain_text("big.txt cannot fit")
        button(page, "Remove big.txt").click()
        expect(alert(page)).to_be_hidden()


def test_what_an_earlier_release_left_unsent_keeps_its_id(page, notebook):
    edit = {"start": 0, "before": "", "removed": "", "after": "", "text": "Once", "document": notebook.document}
    notebook.documents.edit(
        notebook.document, Edit(start=0, before="", removed="", after="", text="Once", request_id="0.5")
    )
    page.evaluate(
        "(edit) => (localStorage['tokenloom.edits.notebook.1'] = JSON.stringify([edit]))", edit | {"ticket": "0.5"}
    )
    with page.expect_response(lambda response: '"save"' in (response.request.post_data or "")):
        page.reload()
        tab(page, "Notebook")
    assert stored_text(notebook) == "Once"
