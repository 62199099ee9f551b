"""How the browser gets the page's modules."""

from urllib.parse import urlsplit

import httpx2
from hatchling.builders.wheel import WheelBuilder
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from modules.app import server as wiring
from modules.ui.assets import SCRIPTS, UI, Scripts
from tests.browsing import box, browser, button, last_reply, page, pick, send, tab, visit  # noqa: F401
from tests.cards import picture
from tests.scripted import eventually, scripted
from tests.servers import ROOT, serving

MODULES = {SCRIPTS.url(path.relative_to(UI).as_posix()) for path in UI.rglob("*.js")}


def fetched_modules(page):
    """The bytes that came over the network for each module."""
    sizes = page.evaluate("performance.getEntriesByType('resource').map((each) => [each.name, each.transferSize])")
    return {urlsplit(url).path[1:]: size for url, size in sizes if "/page/scripts/" in url}


def test_every_module_is_preloaded_and_a_second_visit_fetches_none(page, tmp_path):
    page.add_init_script("performance.setResourceTimingBufferSize(10000)")
    with scripted() as model, serving(model, tmp_path) as server:
        for is_cached in (False, True):
            visit(page, server.url)
            eventually(lambda: fetched_modules(page).keys() == MODULES)
            assert {url: size == 0 for url, size in fetched_modules(page).items()} == dict.fromkeys(MODULES, is_cached)


def test_a_change_to_one_module_changes_the_url_of_all(tmp_path):
    (tmp_path / "a.js").write_text("import './b.js'")
    urls = []
    for text in ("old", "old", "new"):
        (tmp_path / "b.js").write_text(text)
        urls.append(Scripts(tmp_path).url("a.js"))
    assert urls[0] == urls[1] != urls[2]


def test_only_this_versions_scripts_are_served(tmp_path):
    with scripted() as model, serving(model, tmp_path) as server, httpx2.Client(base_url=server.url) as http:
        assert http.get(SCRIPTS.url("page.js")).content == (UI / "page.js").read_bytes()
        for url in (SCRIPTS.url("page.py"), SCRIPTS.url("%2e%2e/loader.py"), "page/scripts/0123456789abcdef/page.js"):
            assert http.get(url).status_code == 404


def test_the_page_works_behind_a_login(browser, tmp_path):
    with (
        scripted("ok") as model,
        serving(model, tmp_path, logins=[("me", "secret")]) as server,
        browser.new_page(http_credentials={"username": "me", "password": "secret"}) as page,
    ):
        assert httpx2.get(f"{server.url}/{SCRIPTS.url('page.js')}").status_code == 401
        visit(page, server.url)
        send(page, "Hi")
        expect(last_reply(page).locator(".body")).to_have_text("ok")


def test_modules_uploads_pictures_and_downloads_work_under_a_sub_path(page, tmp_path, monkeypatch):
    build_app = wiring.build_app

    def under_sub_path(*arguments):
        app = build_app(*arguments)
        return Starlette(routes=[Mount("/sub/path", app)], lifespan=lambda _: app.router.lifespan_context(app))

    monkeypatch.setattr(wiring, "build_app", under_sub_path)
    (tmp_path / "characters").mkdir()
    (tmp_path / "characters" / "Assistant.yaml").write_text("name: Assistant")
    (tmp_path / "characters" / "Assistant.png").write_bytes(picture())
    with scripted("ok") as model, serving(model, tmp_path) as server:
        visit(page, f"{server.url}/sub/path/")
        page.locator("#chat [type=file]").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"A"})
        expect(button(page, "Remove a.txt")).to_be_visible()
        send(page, "Hi")
        expect(last_reply(page).locator(".body")).to_have_text("ok")
        page.wait_for_function("document.querySelector('article.assistant img')?.naturalWidth")
        with page.expect_download():
            pick(page, button(page, "Chat actions"), "Export as JSON")


def test_the_wheel_has_every_file_of_the_page():
    packed = {file.path for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    assert {str(path) for suffix in ("js", "html", "css", "svg") for path in UI.rglob(f"*.{suffix}")} <= packed
