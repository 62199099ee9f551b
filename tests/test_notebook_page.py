import json
import re
import subprocess
import threading
from random import Random
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.browsing import box, browser, button, choose, last_reply, page, pick, send, tab, visit  # noqa: F401
from tests.scripted import eventually, scripted
from tests.servers import ServerProcess, serving, stored_text
from tests.small_models import SMOL

COUNTING = "Counting: 0, 1, 2,"


@pytest.fixture(scope="module")
def shared(smol, tmp_path_factory):
    with serving(smol, tmp_path_factory.mktemp("data"), tab="notebook") as server:
        yield server


@pytest.fixture
def server(shared, page):
    """A new document, and short replies that are always the same."""
    shared.documents.open("notebook", shared.documents.create("notebook"))
    for name, value in {"max_new_tokens": 6, "temperature": 0, "truncation_length": 0, "preset": "Plain"}.items():
        shared.store.prefer(f"settings.Balanced.{name}", value)
    visit(page, shared.url)
    return shared


def holds(page, text, name="Notebook"):
    expect(box(page, name)).to_have_value(text)
    expect(page.locator(".mode.busy")).to_have_count(0)


def saved(page, server, text):
    eventually(lambda: page.wait_for_timeout(20) or stored_text(server) == text)


def put_caret(page, position):
    box(page, "Notebook").evaluate("(box, at) => { box.focus(); box.setSelectionRange(at, at) }", position)


def test_writing_by_keyboard_with_undo_redo_and_the_cursor(page, server):
    press, tinted = page.keyboard.press, page.locator("#notebook .generated")
    box(page, "Notebook").fill(COUNTING)
    expect(page.locator("#notebook .count")).to_have_text("12 tokens of 8,192")
    press("Shift+Enter")
    holds(page, f"{COUNTING} 3, 4,")
    expect(tinted).to_have_text([" 3, 4,"])
    expect(page.locator("#notebook .count")).to_have_text("18 tokens of 8,192")
    put_caret(page, 0)
    page.keyboard.type("🦉 a, b, c,\n")
    press("ArrowLeft")
    press("Shift+Enter")
    holds(page, both := f"🦉 a, b, c, d, e, f,\n{COUNTING} 3, 4,")
    expect(tinted).to_have_text([" d, e, f,", " 3, 4,"])
    press("Alt+Enter")
    holds(page, f"{both} 5, 6,")
    press("Control+Enter")
    expect(page.locator("#notebook .place")).to_have_text("2/2")
    press("Control+z")
    expect(page.locator("#notebook .place")).to_have_text("1/2")
    press("Control+z")
    holds(page, both)
    button(page, "Undo").click()
    holds(page, f"🦉 a, b, c,\n{COUNTING} 3, 4,")
    press("Control+Shift+z")
    holds(page, both)
    page.reload()
    holds(page, both)
    expect(tinted).to_have_count(2)


def test_the_loom_branches_weaves_and_walks_its_tree(page, server):
    box(page, "Notebook").fill("# Capitals\n\n<b>The</b> capital of France is Pa")
    button(page, "Generate").click()
    expect(page.locator("#notebook .ending")).to_contain_text("6 tokens")
    first = box(page, "Notebook").input_value()
    assert "is Paris" in first
    button(page, "Markdown").click()
    expect(page.locator("#notebook .rich h1")).to_have_text("Capitals")
    expect(page.locator("#notebook .rich")).to_contain_text("<b>The</b>")
    button(page, "Tokens").click()
    tokens = page.locator("#notebook [data-token]")
    expect(tokens).to_have_count(6)
    assert len({token.evaluate("token => getComputedStyle(token).backgroundColor") for token in tokens.all()}) > 2
    tokens.nth(1).click()
    expect(page.get_by_role("menuitemradio", checked=True)).to_contain_text(re.compile(r"\d%"))
    page.get_by_role("menuitemradio").nth(3).click()
    expect(tokens).to_have_count(8)
    expect(page.locator("#notebook .ending")).to_contain_text("reused")
    branched = stored_text(server)

    button(page, "Weave").click()
    expect(page.locator("#notebook").get_by_role("alert")).to_contain_text("would be the same")
    page.locator("#temperature input[type=number]").fill("1")
    page.get_by_text("Weaving and healing").click()
    page.get_by_label("Tokens in each").fill("5")
    eventually(
        lambda: (
            page.wait_for_timeout(20) or server.documents.options(server.documents.open("notebook")).weave_length == 5
        )
    )
    button(page, "Raw").click()
    button(page, "Weave").click()
    strands = page.get_by_role("group", name="Continuations").locator(".strands button")
    expect(strands).to_have_count(4)
    expect(button(page, "Generate")).to_be_visible()
    page.keyboard.press("Alt+3")
    expect(strands.nth(2)).to_have_attribute("aria-pressed", "true")
    woven = server.last_reply(server.documents.open("notebook"))
    assert woven.id == woven.details["strands"][2]
    holds(page, branched + woven.text)

    button(page, "Tree").click()
    rows = page.get_by_role("navigation", name="Branches").get_by_role("button")
    expect(rows).to_have_count(8)
    rows.nth(2).click()
    holds(page, first)
    put_caret(page, len(first))
    page.keyboard.press("Control+.")
    expect(page.get_by_role("menuitemradio")).to_have_count(10)
    page.keyboard.press("Escape")
    expect(box(page, "Notebook")).to_be_focused()


def test_a_chat_reply_has_tokens_and_a_receipt(page, server):
    tab(page, "Chat")
    send(page, "What is the capital of France?")
    expect(last_reply(page).locator(".ending")).to_contain_text("6 tokens")
    button(page, "Tokens").click()
    expect(last_reply(page).locator(".tokens")).to_be_visible()
    last_reply(page).locator(".tokens").focus()
    for key in ("ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("menuitemradio", name="Paris").first).to_be_focused()
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(last_reply(page).locator(".place")).to_have_text("2/2")
    expect(last_reply(page).locator(".tokens")).to_contain_text(re.compile("The capital of France is(?! Paris)"))
    pick(page, last_reply(page).get_by_label("More"), "Receipt")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(f"{SMOL}Revision[0-9a-f]{{40}}"))
    button(page, "Replay").click()
    expect(page.get_by_role("dialog")).to_contain_text("The replay gives the same text.")
    button(page, "Copy as curl").click()
    answer = subprocess.run(["sh", "-c", page.evaluate("navigator.clipboard.readText()")], capture_output=True).stdout
    assert json.loads(answer)["choices"][0]["text"] == page.locator("#chat .same").text_content()


def test_default_generates_continues_and_has_receipts(page, server):
    tab(page, "Default")
    box(page, "Input").fill(COUNTING)
    button(page, "Generate").click()
    holds(page, " 3, 4,", "Output")
    button(page, "Continue").click()
    holds(page, " 3, 4, 5, 6,", "Output")
    button(page, "Undo").click()
    holds(page, " 3, 4,", "Output")
    button(page, "Receipt").click()
    expect(page.get_by_role("dialog").get_by_label("Its prompt")).to_have_text(COUNTING)


def test_documents_are_imported_named_found_and_exported_and_a_long_one_shows_its_cut(page, server):
    story = "".join(f"Day {day} was calm at sea.\n" for day in range(80))
    file = {"name": "Log <1>.txt", "mimeType": "text/plain", "buffer": f"\ufeff{story}".replace("\n", "\r\n").encode()}
    page.locator("#chat-list [type=file]").set_input_files(file)
    holds(page, story)
    page.locator("#settings").get_by_text("Prompt", exact=True).click()
    page.get_by_label("Truncation length").fill("120")
    pick(page, button(page, "Document actions"), "Memory, note and lore")
    box(page, "Memory").fill("A ship's log.")
    cut = page.locator("#notebook .backdrop .cut")
    expect(cut).to_be_attached()
    button(page, "Generate").click()
    expect(page.locator("#notebook .ending")).to_contain_text("left out to fit the context")
    button(page, "Receipt").click()
    seen = page.get_by_role("dialog").get_by_label("Its prompt").text_content()
    assert seen.startswith(f"A ship's log.\n\n{cut.locator('..').text_content()}") and seen.endswith(story[-50:])
    page.keyboard.press("Escape")

    text = box(page, "Notebook").input_value()
    with page.expect_download() as download:
        pick(page, button(page, "Options for Log <1>"), "Export as text")
    assert download.value.path().read_text() == text
    pick(page, button(page, "Options for Log <1>"), "Rename")
    page.keyboard.type("Voyage\n")
    expect(page.locator("#notebook .title")).to_have_text("Voyage")
    button(page, "New document").click()
    holds(page, "")
    page.get_by_label("Search documents").fill("calm 79")
    page.keyboard.press("Enter")
    holds(page, text)
    pick(page, button(page, "Options for Voyage"), "Delete")
    expect(box(page, "Notebook")).not_to_have_value(text)
    page.locator("#notices").get_by_role("button", name="Undo").click()
    holds(page, text)


def test_two_tabs_keep_each_others_typing(page, browser, server):
    box(page, "Notebook").fill(start := "First line.\n\n" + "A long way in between. " * 3 + "\n\nLast line.")
    saved(page, server, start)
    with browser.new_page() as other:  # in a context of its own, so that it hears nothing from the first
        visit(other, server.url)
        holds(other, start)
        put_caret(page, 5)
        page.keyboard.type(" good")
        saved(page, server, start := start.replace("First", "First good"))
        box(other, "Notebook").press("Control+End")
        other.keyboard.type(" Theirs.")
        holds(other, f"{start} Theirs.")
        page.keyboard.press("Control+End")
        page.keyboard.type(" Mine.")
        holds(page, f"{start} Theirs. Mine.")
        for typist, word in [(box(page, "Notebook"), "Worst"), (box(other, "Notebook"), "Fist")]:
            typist.evaluate("box => { box.focus(); box.setSelectionRange(0, 5) }")
            typist.page.keyboard.insert_text(word)
            eventually(lambda word=word: word in stored_text(server))
        assert stored_text(server).startswith("WorstFist good line.")


def test_any_typing_during_a_reply_is_kept_where_it_was_typed(page, tmp_path):
    chance, gate = Random(7), threading.Event()
    with scripted(*"x" * 250, gate, delay=0.01) as model, serving(model, tmp_path, tab="notebook") as server:
        visit(page, server.url)
        box(page, "Notebook").fill("Before|after")
        put_caret(page, 6)
        page.keyboard.press("Shift+Enter")
        expect(box(page, "Notebook")).to_have_value(re.compile("xx"))
        page.keyboard.type("<")
        left, right = list("Before"), list("<|after")
        for _ in range(40):
            side, typed = chance.choice([left, right]), chance.choice(["a", "\n", "🦉", "é", None, None])
            at = chance.randrange(1, len(side))
            units = len("".join(side[:at] if side is left else side[at:]).encode("utf-16-le")) // 2
            place = "at" if side is left else "box.value.length - at"
            box(page, "Notebook").evaluate(f"(box, at) => box.setSelectionRange({place}, {place})", units)
            if typed or len(side) < 4:
                page.keyboard.insert_text(typed := typed or "b")
                side.insert(at, typed)
            else:
                page.keyboard.press("Backspace")
                del side[at - 1]
            page.wait_for_timeout(chance.choice([0, 0, 0, 150]))
        expected = "".join([*left, "x" * 250, *right])
        saved(page, server, expected)
        gate.set()
        holds(page, expected)
        expect(page.locator("#notebook .generated")).to_have_text(["x" * 250])


def test_a_notebook_survives_a_killed_server_and_a_closed_page(page, smol, tmp_path):
    with ServerProcess(tmp_path / "data", "--notebook", "--model", SMOL, "--no-speculation") as killed:
        killed.wait_until_up()
        killed.wait_for("is ready")
        visit(page, killed.url)
        choose(page, "Preset", "Greedy")
        expect(page.locator("#temperature input[type=number]")).to_have_value("0")
        box(page, "Notebook").fill(COUNTING)
        page.keyboard.press("Shift+Enter")
        expect(box(page, "Notebook")).to_have_value(re.compile(" 5,"), timeout=120_000)
        put_caret(page, 0)
        page.keyboard.type("Saved. ")
        page.wait_for_timeout(1500)
        killed.process.kill()
    page.keyboard.type("Not yet. ")
    expect(page.locator("#notebook").get_by_role("alert")).to_be_visible()
    page.goto("about:blank")
    with serving(smol, tmp_path / "data", tab="notebook", port=urlsplit(killed.url).port) as server:
        assert stored_text(server).startswith(f"Saved. {COUNTING} 3, 4, 5,")
        visit(page, server.url)
        holds(page, re.compile(rf"Saved\. Not yet\. {COUNTING} 3, 4, 5,"))
        expect(page.locator("#notebook .generated")).to_contain_text(" 3, 4, 5,")
