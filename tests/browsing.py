"""A real browser, and what the page's tests do in it."""

import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """Every test also checks that no script fails or breaks the content policy, and that no other host is called."""
    page = browser.new_page(viewport={"width": 1366, "height": 900}, permissions=["clipboard-read", "clipboard-write"])
    page.set_default_timeout(15_000)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda sent: urlsplit(sent.url).hostname in ("127.0.0.1", None) or problems.append(sent.url))
    yield page
    page.close()
    assert problems == []


def box(page, name):
    return page.get_by_role("textbox", name=name, exact=name != "Stopping strings")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def visit(page, url):
    page.goto(url)
    expect(page.locator("body[data-chat], .document .text:read-write, .document.busy").first).to_be_attached()
    expect(page.locator("#settings")).to_have_class(re.compile("open"))


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def unfold(page, title):
    page.locator(".gr-accordion").get_by_role("button", name=title).click()


def send(page, text):
    box(page, "Message").fill(text)
    box(page, "Message").press("Enter")


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option).click()


def pick(page, opener, item):
    """From one of our menus."""
    opener.click()
    page.get_by_role("menuitem", name=item).click()


def last_reply(page):
    return page.locator("article.assistant").last
