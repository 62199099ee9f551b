"""The settings sidebar's tools: the stop workbench, the sampler plot, presets and constraints."""

import json
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from modules.presets import load_preset
from tests.browsing import box, browser, button, choose, last_reply, page, pick, send, tab, unfold, visit  # noqa: F401
from tests.servers import serving

QUESTION = "What is the capital of France?"


@pytest.fixture
def server(page, smol, tmp_path):
    shouting = SimpleNamespace(output_modifier=lambda text: text.replace("France", "<b>FRANCE\n"))
    with serving(smol, tmp_path, [shouting]) as server:
        visit(page, server.url)
        yield server


def answered(page, text):
    count = page.locator("article.assistant .ending", has_text="token").count()
    send(page, text)
    expect(page.locator("article.assistant .ending", has_text="token")).to_have_count(count + 1, timeout=60_000)
    return last_reply(page).locator(".body").inner_text()


def slider(page, name):
    return page.locator(f"#{name} input[type=number]")


def test_the_workbench_shows_stops_mistakes_and_cuts(page, server):
    chips = page.get_by_role("list", name="Stops in effect")
    box(page, "Stopping strings").fill('"a b", "\\n\\t", "\\u200b🦉"')
    expect(chips.locator(".field")).to_have_text(["a␣b", "↵⇥", "‹U+200B›🦉"])
    box(page, "Stopping strings").fill('"🦉", "b" c')
    expect(page.locator("#stop-bench .mistake mark")).to_have_text("c")
    expect(page.locator("#custom_stopping_strings")).to_contain_text("a comma is missing at character 10")

    box(page, "Stopping strings").fill("")
    choose(page, "Preset", "Greedy")
    expect(slider(page, "temperature")).to_have_value("0")
    expect(chips.locator(".template", has_text="<|im_end|>")).to_be_visible()
    answered(page, QUESTION)
    box(page, "Stopping strings").fill('"Paris", "E\\n", "never"')
    page.get_by_text("Stops in the last reply").click()
    expect(page.locator("#stop-bench figcaption")).to_have_text(
        ['Raw text: would end at "Paris"', r'After extensions: would end at "E\n"']
    )
    expect(page.get_by_label("Raw text").locator("mark")).to_have_text(["Paris"])
    expect(page.get_by_label("After extensions").locator("mark")).to_have_text(["E↵", "Paris"])
    expect(page.get_by_label("After extensions")).to_contain_text("The capital of <b>FRANC")
    expect(chips.locator(".matched")).to_have_text(["Paris", "E↵"])


def test_the_plot_follows_the_sliders_the_text_and_constraints(page, server):
    tab(page, "Notebook")
    box(page, "Notebook").fill("My favourite colour is")
    page.get_by_text("Next token, sampler by sampler").click()
    expect(page.locator("#sampler-plot .context")).to_contain_text("colour␣is")
    rows = page.get_by_role("list", name="Candidates").get_by_role("listitem")
    expect(page.locator("#sampler-plot .removes th")).to_have_text(["Min-p"])
    unfold(page, "Sampling")
    page.get_by_label("Top-k").fill("2")
    expect(rows.locator("visible=true").filter(has_text="%")).to_have_count(2)
    expect(rows.nth(2)).to_contain_text("Top-k")
    picked = rows.nth(1).locator(".token").inner_text()
    rows.nth(1).get_by_role("button").press("Enter")
    expect(page.locator("#sampler-plot .context mark")).to_have_text(picked)
    button(page, "Step back a token").click()

    unfold(page, "Constraints")
    page.get_by_label("Regular expression").fill(" (mauve|[0-9])")
    expect(rows.first).to_contain_text("Constraints and bans")
    expect(box(page, "Notebook")).to_have_value("My favourite colour is")


def test_constraints_hold_and_a_mistake_in_one_is_named_and_kept(page, server):
    unfold(page, "Constraints")
    page.get_by_label("Choices").fill('"Lyon", "Nice"')
    assert answered(page, QUESTION) in ("Lyon", "Nice")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    page.get_by_label("JSON schema").fill(json.dumps(schema | {"additionalProperties": False}))
    send(page, "Again")
    expect(page.locator("#chat").get_by_role("alert")).to_contain_text("one constraint")
    page.get_by_label("Choices").fill("")
    assert json.loads(answered(page, "Again")).keys() == {"ok"}
    page.get_by_label("JSON schema").fill("")
    page.get_by_label("Grammar").fill('root ::= "No" "!"{3')
    expect(page.locator("#grammar_string.invalid")).to_be_visible()
    visit(page, server.url)
    unfold(page, "Constraints")
    expect(page.get_by_label("Grammar")).to_have_value('root ::= "No" "!"{3')
    page.get_by_label("Grammar").fill('root ::= "No" "!"{3}')
    page.locator("#constraints-settings > button").click()
    unfold(page, "Constraints")
    assert answered(page, "Again") == "No!!!"


def test_presets_are_saved_renamed_deleted_and_imported_without_a_reload(page, server, tmp_path):
    preset, name = (
        page.get_by_label("Preset", exact=True),
        page.locator("#preset-tools").get_by_label("Name", exact=True),
    )
    slider(page, "temperature").fill("1.3")
    box(page, "Stopping strings").fill('"mine"')
    button(page, "Save preset").click()
    name.fill("../Warm")
    name.press("Enter")
    expect(preset).to_have_value("Warm")
    assert load_preset("Warm", server.content) == load_preset("Balanced") | {"temperature": 1.3}

    pick(page, button(page, "Preset actions"), "Rename")
    name.fill("greedy")
    name.press("Enter")
    expect(page.locator("#preset-tools").get_by_role("alert")).to_contain_text("already a preset")
    name.fill("Hot")
    name.press("Enter")
    expect(preset).to_have_value("Hot")
    pick(page, button(page, "Preset actions"), "Delete")
    expect(preset).to_have_value("")
    page.locator("#notices").get_by_role("button", name="Undo").click()
    expect(preset).to_have_value("Hot")
    assert [path.name for path in (tmp_path / "presets").iterdir()] == ["Hot.yaml"]

    for file, text, temperature in [
        ("Old.txt", "\ufeffdo_sample=True,\r\ntemperature=0.35,\r\n", "0.35"),
        ("New.yaml", "Temperature: 1.45\nsampler_priority: |-\n  min_p\n  temperature\n", "1.45"),
    ]:
        upload = {"name": file, "mimeType": "text/plain", "buffer": text.encode()}
        page.locator("#preset-tools input[type=file]").set_input_files(upload)
        choose(page, "Preset", file[:3])
        expect(slider(page, "temperature")).to_have_value(temperature)
    expect(box(page, "Stopping strings")).to_have_value('"mine"')


def test_a_blind_comparison_names_its_sides_only_after_the_pick(page, server):
    page.get_by_label("Reply length").fill("12")
    button(page, "Compare presets").click()
    page.get_by_label("First preset").select_option("Greedy")
    page.get_by_label("Second preset").select_option("Inventive")
    page.get_by_label("Shared seed").fill("7")
    page.get_by_label("Prompt to compare on").fill("Invent a name for a cat.")
    sides = page.locator("#preset-tools .side")

    def texts():
        return dict(zip(sides.locator("h3").all_inner_texts(), sides.locator(".text").all_inner_texts(), strict=True))

    button(page, "Compare").click()
    expect(button(page, "Use this preset")).to_have_count(2, timeout=60_000)
    openly = texts()
    assert list(openly) == ["Greedy", "Inventive"]
    assert openly["Greedy"] != openly["Inventive"]

    page.get_by_label("Blind").check()
    button(page, "Compare").click()
    expect(button(page, "This is better")).to_have_count(2, timeout=60_000)
    assert list(texts()) == ["Reply A", "Reply B"]
    liked = sides.filter(has_text=openly["Inventive"])
    liked.get_by_role("button", name="This is better").click()
    expect(page.locator("#preset-tools .score")).to_contain_text(re.compile("Seed 7.*Inventive 1"))
    assert texts() == openly
    liked.get_by_role("button", name="Use this preset").click()
    expect(slider(page, "temperature")).to_have_value("1.1")
