"""Each kind of model through the page: in Chat, and in the loom."""

import re
from contextlib import contextmanager, nullcontext

import pytest
from playwright.sync_api import expect

from modules.loader import load_model
from tests.browsing import box, browser, button, choose, last_reply, page, pick, send, tab, visit  # noqa: F401
from tests.mock_server import delta, mock_server
from tests.scripted import last_prompt
from tests.servers import serving, stored_text
from tests.test_gguf import SMALL, gguf_file, needs_llama_cpp  # noqa: F401
from tests.test_openai_chat import THINKER, templated


@pytest.fixture(params=["rwkv", "remote", pytest.param("gguf", marks=needs_llama_cpp)])
def model(request):
    if request.param == "rwkv":
        opened = nullcontext(request.getfixturevalue("rwkv"))
    elif request.param == "remote":
        opened = load_model(f"{request.getfixturevalue('smol_server').url}/v1")
    else:
        opened = load_model(request.getfixturevalue("gguf_file"), **SMALL | {"ctx_size": 1024})
    with opened as model:
        yield model


def ended(page, place):
    expect(place.locator(".ending")).to_contain_text(re.compile(r"\d tokens?"), timeout=60_000)
    expect(page.locator(".mode.busy")).to_have_count(0)
    expect(page.locator(".mode .problem:visible")).to_have_count(0)


def test_a_model_chats_continues_and_branches(page, model, tmp_path):
    with serving(model, tmp_path) as server:
        visit(page, server.url)
        choose(page, "Preset", "Greedy")
        page.get_by_label("Reply length").fill("5")
        send(page, "Tell me about rivers.")
        ended(page, last_reply(page))
        chat, first = server.store.preference("chat"), last_reply(page).locator(".body").text_content()
        button(page, "Continue").click()
        expect(last_reply(page).locator(".body")).not_to_have_text(first, timeout=60_000)
        ended(page, last_reply(page))
        whole = server.last_reply(chat).text
        button(page, "Tokens").click()
        last_reply(page).locator("[data-token]").nth(2).click()
        page.locator("#chat [role=menuitemradio][aria-checked=false]:enabled").first.click()
        expect(last_reply(page).locator(".place")).to_have_text("2/2", timeout=60_000)
        ended(page, last_reply(page))
        assert whole != server.last_reply(chat).text and whole[:2] == server.last_reply(chat).text[:2]

        tab(page, "Notebook")
        box(page, "Notebook").fill("The river ran")
        button(page, "Generate").click()
        ended(page, notebook := page.locator("#notebook"))
        written = stored_text(server)
        notebook.get_by_role("button", name="Tokens", exact=True).click()
        notebook.locator("[data-token]").nth(1).click()
        notebook.locator("[role=menuitemradio][aria-checked=false]:enabled").first.click()
        expect(notebook.locator(".place")).to_have_text("2/2", timeout=60_000)
        ended(page, notebook)
        assert stored_text(server) != written
        button(page, "Undo").click()
        expect(notebook.locator("textarea")).to_have_value(written)


@contextmanager
def reasoner(kind, thought, answer):
    """Yields the model, and a function that gives its last prompt."""
    if kind == "local":
        with templated(THINKER, f"{thought}\n</think>\n\n{answer}") as model:
            yield model, lambda: last_prompt(model)
    else:
        with mock_server() as remote, load_model(remote.url) as model:
            remote.script = [delta(reasoning_content=thought), delta(content=answer), delta("stop")]
            yield model, lambda: str(remote.requests[-1]["messages"])


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_a_reasoning_model_folds_its_thinking_and_stops_only_in_its_answer(page, kind, tmp_path):
    with reasoner(kind, "Problem: add.", "Six. Problem: next") as (model, prompt), serving(model, tmp_path) as server:
        visit(page, server.url)
        choose(page, "Preset", "Greedy")
        box(page, "Stopping strings").fill('"Problem:"')
        for turn in (1, 2):
            send(page, "Three and three?")
            expect(page.locator(".ending", has_text='Stopped at "Problem:"')).to_have_count(turn)
            expect(last_reply(page).locator(".body")).to_have_text("Six.")
            expect(button(page, "Send")).to_be_visible()
        expect(thinking := last_reply(page).locator(".thinking .rich")).to_be_hidden()
        last_reply(page).locator(".thinking summary").click()
        expect(thinking).to_have_text("Problem: add.")
        assert "Six." in prompt() and "add." not in prompt()
