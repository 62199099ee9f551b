"""The Characters tab and the comparison dialog in a real browser, with double clicks and second tabs."""

import re

import pytest
from playwright.sync_api import expect

from modules.core.files import File
from modules.importing.importer import Importer
from modules.storage.library.forms import read_form, save_form
from tests.browsing import browser, button, page, pick, tab, visit  # noqa: F401
from tests.cards import lay_out, v2, world
from tests.scripted import scripted
from tests.servers import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted("ok", context_size=4000) as model, serving(model, tmp_path_factory.mktemp("data")) as server:
        yield server


def show(page, server, kind):
    visit(page, server.url)
    tab(page, "Characters")
    page.locator("#library .kinds").get_by_role("button", name=kind).click()
    expect(page.locator("#library .tiles")).to_have_attribute("data-of", kind.lower().removesuffix("s"))


def field(page, label):
    return page.locator("#library .editor").get_by_label(label, exact=True)


def save(page):
    button(page, "Save").click()
    expect(page.locator("#library .editor")).to_be_hidden()


def requests_to(page, function):
    sent = []
    page.on("request", lambda request: f'"fn_name":"{function}"' in (request.post_data or "") and sent.append(request))
    return sent


def test_a_double_click_or_two_enters_make_one_character(page, server):
    show(page, server, "Characters")
    saves = requests_to(page, "save")
    for name, submit in [
        ("Twin", lambda: button(page, "Save").dblclick()),
        (
            "Echo",
            lambda: page.locator(".editor form").evaluate("form => { form.requestSubmit(); form.requestSubmit() }"),
        ),
    ]:
        button(page, "New").dblclick()
        field(page, "Name").fill(name)
        submit()
        expect(button(page, f"Chat with {name}")).to_be_visible()
    assert len(saves) == 2
    assert [name for name in server.content.listing("character") if name[:4] in ("Twin", "Echo")] == ["Echo", "Twin"]


def test_a_second_tab_keeps_the_first_ones_entry_and_asks_about_a_clash(page, server):
    book = {"entries": [{"keys": ["/a{1,2}/", "Smith, John"], "content": "Old"}]}
    lay_out(server.content.data_dir, {"lorebooks/Town.json": book})
    show(page, server, "Lorebooks")

    def entries():
        return [(each["keys"], each["content"]) for each in read_form(server.content, "lorebook", "Town")["entries"]]

    button(page, "Edit Town").click()
    page.locator("#library .entry summary").click()
    expect(field(page, "Whole words")).not_to_be_checked()
    save_form(server.content, "lorebook", "Town", {"entries": [{"index": 0}, {"keys": "first", "content": "1"}]})
    field(page, "Keys").fill(field(page, "Keys").input_value() + ", more")
    field(page, "Whole words").check()
    button(page, "Add an entry").click()
    page.keyboard.type("second")
    expect(field(page, "Whole words").last).to_be_checked()
    save(page)
    assert entries() == [(["/a{1,2}/", "Smith, John", "more"], "Old"), (["first"], "1"), (["second"], "")]
    assert all(each["whole_words"] for each in read_form(server.content, "lorebook", "Town")["entries"])

    button(page, "Edit Town").click()
    page.locator("#library .entry summary").nth(1).click()
    save_form(server.content, "lorebook", "Town", {"entries": [{"index": 1, "content": "Theirs"}]})
    field(page, "Content").fill("Mine")
    page.once("dialog", lambda question: question.dismiss())
    button(page, "Save").click()
    expect(page.locator("#library .editor").get_by_role("alert")).to_contain_text("Not saved")
    page.once("dialog", lambda question: question.accept())
    save(page)
    assert entries() == [(["first"], "Theirs"), (["first"], "Mine")]


def test_the_editor_shows_a_cards_link_and_which_entries_it_replaces(page, server):
    copy = {"name": "Harbour", "entries": [{"id": 0, "keys": ["pier"], "content": "Old"}]}
    card = v2(name="Pilot", extensions={"world": "Harbour"}, character_book=copy)
    lay_out(server.content.data_dir, {"characters/Pilot.json": card, "lorebooks/Harbour.json": world(pier="New")})
    show(page, server, "Characters")
    pick(page, button(page, "Options for Pilot"), "Edit")
    page.locator("#library summary", has_text="Lorebook").click()
    page.locator("#library .entry summary").click()
    link = page.get_by_label("Linked lorebook")
    expect(link).to_have_value("Harbour")
    expect(field(page, "Content")).to_be_disabled()
    link.select_option("")
    expect(field(page, "Content")).to_be_editable()
    save(page)
    assert read_form(server.content, "character", "Pilot")["world"] == ""


def test_renamed_characters_and_personas_go_by_their_new_names(page, server):
    files = {"characters/Odo the Owl.json": v2(name="Odo the Owl"), "personas/Annabel.json": {"name": "Annabel"}}
    lay_out(server.content.data_dir, files)
    show(page, server, "Characters")
    pick(page, button(page, "Options for Odo the Owl"), "Edit")
    field(page, "Name").fill("Odo")
    save(page)
    expect(button(page, "Chat with Odo").locator(".title")).to_have_text("Odo")

    show(page, server, "Personas")
    with page.expect_download() as download:
        pick(page, button(page, "Options for Annabel"), "Export")
    exported = File(download.value.suggested_filename, download.value.path().read_bytes())
    button(page, "Edit Annabel").click()
    field(page, "Name").fill("Ann")
    save(page)
    expect(button(page, "Edit Ann").locator(".title")).to_have_text("Ann")
    expect(page.locator("#chat-options [name=persona] option[value=Annabel]")).to_have_text("Ann")
    assert Importer(server.store, server.content).anything(exported).kind == "persona"


def test_a_double_click_starts_one_comparison_and_counts_one_pick(page, server):
    visit(page, server.url)
    stops = requests_to(page, "stop")
    button(page, "Compare presets").click()
    page.get_by_label("First preset").select_option("Greedy")
    page.get_by_label("Second preset").select_option("Inventive")
    page.get_by_label("Prompt to compare on").fill("Hi")
    page.get_by_label("Blind").check()
    prefer, score = button(page, "This is better").first, page.locator(".comparison .score")
    for picks, vote in enumerate([prefer.dblclick, lambda: prefer.evaluate("it => { it.click(); it.click() }")], 1):
        button(page, "Compare").dblclick()
        expect(prefer).to_be_visible()
        vote()
        expect(prefer).to_be_hidden()
        expect(button(page, "Compare")).to_be_focused()
        assert sum(map(int, re.findall(r"[a-z] (\d)\b", score.inner_text().partition("picks")[2]))) == picks
    assert not stops
