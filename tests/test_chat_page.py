"""The Chat and Characters tabs in a real browser. The tests share a server, and each begins a chat of its own."""

import json
import re
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from random import Random
from urllib.parse import urlsplit

import httpx2
import pytest
from playwright.sync_api import expect

from modules.core.files import File
from modules.storage.database import open_store
from modules.storage.library.card_files import read_card
from tests.browsing import box, browser, button, last_reply, page, pick, send, tab, visit  # noqa: F401
from tests.cards import as_bytes, pdf, picture, png_card, v2
from tests.scripted import eventually, last_prompt, scripted
from tests.servers import ROOT, serving, stored_text
from tests.test_importing import TAVERN


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with scripted(context_size=4000) as model, serving(model, tmp_path_factory.mktemp("data")) as server:
        server.model = model
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.store.prefer("chat_options", {})
    shared_server.chat = shared_server.chats.create("Assistant")
    shared_server.store.prefer("chat", shared_server.chat)
    will_say(shared_server, "ok")
    return shared_server


def will_say(server, *script):
    steps = ([*step.encode()] if isinstance(step, str) else [step] for step in script)
    server.model.backend.steps[:] = [step for each in steps for step in each]


def has_said(server, *texts, chat=None):
    chat = chat or server.chat
    for number, text in enumerate(texts):
        server.store.add(chat, server.store.conversation(chat).head, ("user", "assistant")[number % 2], "Name", text)
    server.store.set_title(chat, texts[0])


def shows(page, *texts):
    expect(page.locator("article .body")).to_have_text(list(texts))
    expect(button(page, "Send")).to_be_visible()


def action(page, index, name):
    return page.locator("article").nth(index).get_by_role("button", name=name, exact=True)


def give(place, **files):
    given = [{"name": name.replace("_", "."), "mimeType": "", "buffer": as_bytes(data)} for name, data in files.items()]
    place.locator("input[type=file]").first.set_input_files(given)


def downloaded(page, opener, item):
    with page.expect_download() as download:
        pick(page, opener, item)
    return File(download.value.suggested_filename, download.value.path().read_bytes())


def test_editing_inserting_hiding_and_deleting(page, server):
    has_said(server, "3 hens", "Fine. And th")
    visit(page, server.url)
    pick(page, action(page, 1, "More"), "Trim")
    shows(page, "3 hens", "Fine.")
    for text, choice, reply in (("4 hens", "Save", "Fine."), ("5 hens", "Save and send", "ok")):
        action(page, 0, "Edit").click()
        box(page, "Edit message").fill(text)
        button(page, choice).click()
        shows(page, text, reply)
    expect(box(page, "Message")).to_have_value("")
    action(page, 0, "Previous version").click()
    shows(page, "4 hens", "Fine.")
    expect(page.locator("article .place")).to_have_text(["2/3", "2/2"])

    pick(page, action(page, 0, "More"), "Insert")
    box(page, "New message").fill("Aside")
    button(page, "Save").click()
    shows(page, "4 hens", "Aside", "Fine.")
    pick(page, action(page, 1, "More"), "Hide")
    expect(page.locator("article.muted")).to_contain_text("Aside")
    will_say(server, " Good.")
    action(page, 2, "Continue").click()
    shows(page, "4 hens", "Aside", "Fine. Good.")
    assert "Aside" not in last_prompt(server.model)
    pick(page, action(page, 1, "More"), "Delete")
    shows(page, "4 hens", "Fine. Good.")
    button(page, "Undo").click()
    shows(page, "4 hens", "Aside", "Fine. Good.")


def test_the_composer_impersonates_attaches_opens_replies_and_shows_the_prompt(page, server):
    visit(page, server.url)
    pick(page, button(page, "Chat actions"), "Impersonate")
    expect(box(page, "Message")).to_have_value("ok")
    shows(page)
    give(page.locator("#chat"), a_pdf=pdf("Paper"), b_png=picture())
    expect(page.locator("#chat").get_by_role("alert")).to_contain_text("b.png is not text")
    pick(page, button(page, "Chat actions"), "Start reply with")
    page.keyboard.type("Bo")
    page.get_by_text("System prompt and notes").click()
    box(page, "Author's note").fill("It rains.")
    page.get_by_label("Messages after the note").fill("-1")
    expect(page.locator("#chat-options").get_by_role("alert")).to_contain_text("depth should be greater")

    page.reload()
    expect(page.locator(".composer .files")).to_have_text("a.pdf")
    button(page, "Show prompt").click()
    expect(page.locator(".preview .legend")).to_contain_text("Attachments")
    previewed = page.get_by_label("Prompt text").text_content()
    page.keyboard.press("Escape")
    button(page, "Send").click()
    shows(page, "ok", "Book")
    assert previewed == last_prompt(server.model) and "It rains." in previewed and "Paper" in previewed
    expect(page.locator(".composer .files li")).to_have_count(0)

    before = len(server.model.backend.prompts)
    box(page, "Message").press_sequentially("Typing without a pause", delay=30)
    assert len(server.model.backend.prompts) == before + 1
    assert last_prompt(server.model).endswith("Book\nYou: ")


def test_a_reply_renders_as_it_streams_and_copies_as_it_was_written(page, server):
    gates, code = [threading.Event() for _ in range(2)], r"</div> \(x\) __init__"
    start = f"List<int> a && b, $x^2$\n\n| a |\n| - |\n| b |\n\n```python\nreturn '{code}'"
    will_say(server, "<think>hmm", gates[0], f"</think>{start}", gates[1], "\n```\nDone.")
    visit(page, server.url)
    send(page, "Hi")
    thinking, body = last_reply(page).locator(".thinking .rich"), last_reply(page).locator(".body")
    expect(thinking).to_be_visible()
    gates[0].set()
    expect(body.locator("pre")).to_have_text(f"return '{code}'")
    expect(thinking).to_be_hidden()
    expect(body).to_contain_text("List<int> a && b")
    expect(body.locator("math msup, td, .token-k")).to_have_text(["x2", "b", "return"])
    body.locator("td").select_text()
    gates[1].set()
    expect(last_reply(page).locator(".ending")).to_contain_text("tokens/s")
    assert page.evaluate("getSelection().toString()").strip() == "b"
    for name, copied in (("Copy code", f"return '{code}'"), ("Copy", f"{start}\n```\nDone.")):
        action(page, 1, name).click()
        assert page.evaluate("navigator.clipboard.readText()") == copied


def test_the_sidebar_searches_renames_pins_exports_and_deletes(page, server):
    long = server.chats.create("Assistant")
    has_said(server, "Long one", "an <i>otter</i>", *map(str, range(98)), chat=long)
    has_said(server, "Short one")
    visit(page, server.url)
    box(page, "Message").fill("My draft")
    rows = page.locator("#chat-list .rows .open")
    page.get_by_label("Search chats").fill("OTT")
    expect(rows).to_have_text(["Long onean <i>otter</i>"])
    rows.click()
    expect(page.locator("article", has_text="otter")).to_be_in_viewport()
    expect(box(page, "Message")).to_have_value("")
    expect(page.locator("article")).to_have_count(21)
    page.locator("article").last.scroll_into_view_if_needed()
    expect(page.locator("article")).to_have_count(61)
    button(page, "Go to the newest message").click()
    expect(page.locator("article", has_text="97")).to_be_in_viewport()

    page.reload()
    expect(page.locator("article")).to_have_count(40)
    page.get_by_role("log").evaluate("log => log.scrollTop = 0")
    expect(page.locator("article")).to_have_count(80)
    expect(page.locator("article").nth(40)).to_be_in_viewport()

    def options(title):
        page.locator("#chat-list .rows").get_by_text(title).hover()
        return button(page, f"Options for {title}")

    pick(page, options("Long one"), "Rename")
    box(page, "Chat name").fill(title := '<b>"é/')
    page.keyboard.press("Enter")
    pick(page, options(title), "Pin")
    expect(rows.first).to_contain_text(title)
    exported = downloaded(page, options(title), "Export as JSON")
    assert (exported.name, len(exported.mapping()["messages"])) == ("b é.json", 100)
    pick(page, options(title), "Delete")
    shows(page, "Short one")
    expect(box(page, "Message")).to_have_value("My draft")
    button(page, "Undo").click()
    expect(page.locator("#chat-list [aria-current]")).to_contain_text(title)


def test_a_stale_tab_adds_to_the_chat_and_keeps_an_edit_that_it_cannot_save(page, server):
    has_said(server, "One", "Two")
    visit(page, server.url)
    has_said(server, "Three", "Four")  # as another tab would
    send(page, "Five")
    shows(page, "One", "Two", "Three", "Four", "Five", "ok")
    action(page, 3, "Edit").click()
    box(page, "Edit message").fill("Much work")
    server.editor.delete(server.chat, server.store.branch(server.chat)[3].id)
    button(page, "Save").click()
    expect(page.locator("#chat").get_by_role("alert")).to_contain_text("deleted in another tab")
    expect(box(page, "Message")).to_have_value("Much work")


def test_importing_editing_and_exporting_a_character(page, server):
    visit(page, server.url)
    tab(page, "Characters")
    card = v2(name="", first_mes="Hi {{user}}", creator_notes="<img src=x> ${1}", scenario=None, extensions={"n": ""})
    give(page.locator("#library"), Odo_png=png_card(chara=card), Plain_png=picture(), Walk_jsonl=TAVERN)
    report = ["Added the character “Odo”", "Plain.png holds no character card", "Added the chat “Walk”"]
    expect(page.locator(".report li")).to_contain_text(report)
    page.keyboard.press("Escape")
    expect(button(page, "Chat with Odo")).to_contain_text("<img src=x> ${1}")
    expect(button(page, "Chat with Odo").locator("img")).to_have_js_property("naturalWidth", 400)

    pick(page, button(page, "Options for Odo"), "Edit")
    button(page, "Add another greeting").click()
    page.keyboard.type("Ho")
    page.locator("summary", has_text="Lorebook").click()
    button(page, "Add an entry").click()
    page.keyboard.type("lamp")
    page.get_by_label("Content").fill("It is brass.")
    button(page, "Save").click()
    expect(page.get_by_text("Saved Odo.")).to_be_visible()
    exported = read_card(downloaded(page, button(page, "Options for Odo"), "CHARX"))
    assert (exported.data["extensions"], exported.data["alternate_greetings"]) == ({"n": ""}, ["Ho"])

    button(page, "Chat with Odo").click()
    shows(page, "Hi You")
    button(page, "Next version").click()
    shows(page, "Ho")
    send(page, "A lamp")
    shows(page, "Ho", "A lamp", "ok")
    assert last_prompt(server.model) == "It is brass.\nOdo: Ho\nYou: A lamp\nOdo:"

    server.store.prefer("chat", server.chat)
    visit(page, server.url)
    tab(page, "Characters")
    pick(page, button(page, "Options for Odo"), "Edit")
    page.locator("#library").get_by_label("Name", exact=True).fill("Odette")
    button(page, "Save").click()
    rows = page.locator("#chat-list .rows .open")
    expect(rows.filter(has_text="A lamp")).to_contain_text("Odette")
    page.get_by_label("Search chats").fill("odette")
    expect(rows).to_have_text(["A lampOdette", "WalkOdette"])


def test_personas_prompts_and_templates_are_made_and_used(page, server):
    visit(page, server.url)
    tab(page, "Characters")
    editor = page.locator(".editor")
    for kind, name, label, text in (
        ("Personas", "Pia", "Description", "Tall."),
        ("Prompts", "Curt", "Text", "Be curt."),
    ):
        page.locator(".kinds").get_by_text(kind).click()
        button(page, "New").click()
        editor.get_by_label("Name").fill(name)
        editor.get_by_label(label).fill(text)
        button(page, "Save").click()
        expect(button(page, f"Edit {name}")).to_contain_text(text)
    for fold in page.locator("#chat-options summary").all():
        fold.click()
    page.get_by_role("combobox", name="Persona").select_option("Pia")
    pick(page, button(page, "Use a saved prompt"), "Curt")
    expect(box(page, "System prompt")).to_have_value("Be curt.")
    button(page, "Edit template").click()
    editor.get_by_label("Name").fill("Mine")
    editor.get_by_label("Jinja").fill("{% for %}")
    button(page, "Save").click()
    expect(editor.get_by_role("alert")).to_contain_text("mistake on line 1")
    editor.get_by_label("Jinja").fill("{% for m in messages %}<{{ m.content }}>{% endfor %}")
    button(page, "Save").click()
    expect(page.get_by_label("Template for this model")).to_have_value("Mine")
    tab(page, "Chat")
    send(page, "Hi")
    shows(page, "Hi", "ok")
    server.setups.pick_template("")
    assert last_prompt(server.model).startswith("<Be curt.") and last_prompt(server.model).endswith("Pia: Tall.><Hi>")
    tab(page, "Notebook")
    pick(page, button(page, "Document actions"), "Insert a saved prompt")
    page.get_by_role("menuitem", name="Curt").click()
    eventually(lambda: page.wait_for_timeout(20) or stored_text(server) == "Be curt.")


def test_it_works_by_keyboard_alone_at_phone_width(page, server):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    def reach(name, key="Shift+Tab"):
        for _ in range(25):
            press(key)
            if page.evaluate("document.activeElement.ariaLabel") == name:
                expect(page.locator(":focus")).to_be_in_viewport()
                return
        raise AssertionError(f"{key} never reaches {name}")

    has_said(server, "Elsewhere, a heron", chat=server.chats.create("Assistant"))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    expect(page.locator("#chat .empty")).to_be_visible()
    expect(box(page, "Message")).to_be_focused()
    press("a", "Enter")
    shows(page, "a", "ok")
    will_say(server, "w" * 200)
    press("ArrowUp", "b", "Control+Enter")
    shows(page, "ab", "w" * 200)
    assert page.get_by_role("log").evaluate("log => log.scrollWidth == log.clientWidth")
    reach("More")
    press("Enter", "End", "Enter")
    shows(page, "ab")
    expect(button(page, "Undo")).to_be_in_viewport(ratio=1)
    press("Control+z")
    shows(page, "ab", "w" * 200)
    reach("Previous version")
    press("Enter")
    shows(page, "a", "ok")
    press("Control+k")
    expect(page.get_by_label("Search chats")).to_be_focused()
    press(*"heron", "Enter")
    shows(page, "Elsewhere, a heron")
    expect(page.get_by_label("Search chats")).to_be_hidden()


def test_the_pages_own_routes_keep_to_their_folders_and_limits(server):
    (server.content.data_dir / "marker.json").write_text(json.dumps(v2(description="secret")))
    for path, query in [
        ("card", {"name": "../marker", "suffix": ".json"}),
        ("file", {"name": "../marker", "kind": "lorebook"}),
        ("picture", {"character": "../marker"}),
    ]:
        assert "There is no" in httpx2.get(f"{server.url}/page/{path}", params=query).json()["error"]["message"]
    upload = {"url": f"{server.url}/page/import?name=../../Far.json", "content": json.dumps(v2(description="x"))}
    assert httpx2.post(**upload, headers={"Origin": "http://other.test"}).status_code == 403
    assert httpx2.post(**upload).json()["name"] == "Far"
    too_much = httpx2.post(f"{server.url}/page/attachment?name=a.txt", content=bytes(65 * 2**20))
    assert "limit of 64 MB" in too_much.text


@contextmanager
def process(folder, port):
    command = [sys.executable, "-m", "tests.scripted_server", folder, str(port), "500", "50"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def test_an_open_tab_carries_on_after_the_server_is_killed_mid_reply(page, tmp_path):
    port, chance = 0, Random(2)
    for turn in range(2):
        with process(tmp_path, port) as url:
            if port:
                expect(last_reply(page).locator(".ending")).to_contain_text("Interrupted")
                expect(button(page, "Send")).to_be_visible()
            else:
                visit(page, url)
            send(page, f"Turn {turn}")
            expect(page.locator("article.live .body")).to_contain_text("x" * chance.randrange(60, 120))
            port, seen = urlsplit(url).port, last_reply(page).locator(".body").inner_text()
        with closing(open_store(tmp_path)) as store:
            texts = [message.text for message in store.branch(store.preference("chat"))]
        assert texts[::2] == ["Turn 0", "Turn 1"][: turn + 1]
        assert len(texts[-1]) >= len(seen)


def test_a_long_prefill_shows_its_progress_even_if_it_began_while_typing(page, server, monkeypatch):
    backend, permits = server.model.backend, threading.Semaphore(1)
    forward, passes = backend.forward, backend.passes
    monkeypatch.setattr(backend, "forward", lambda items: (permits.acquire(timeout=30), forward(items))[1])
    visit(page, server.url)
    box(page, "Message").fill("word " * 300)
    eventually(lambda: backend.passes > passes)
    button(page, "Send").click()
    label = "() => getComputedStyle(document.querySelector('.live .body') ?? document.body, '::after').content"
    eventually(lambda: (writing := server.writer.latest(server.chat)) and writing.prefilled_share is not None)
    permits.release(3)
    eventually(lambda: re.fullmatch(r'"Reading… [34]\d%"', page.evaluate(label)))
    permits.release(100)
    expect(last_reply(page).locator(".body")).to_have_text("ok")
