"""Nothing leaves the machine, and no route is a way around the guard."""

import os
import re
import signal
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import gradio as gr
import httpx2
import psutil
import pytest
from gradio_client import Client, handle_file
from playwright.sync_api import expect

from modules.storage.database import open_store
from tests.browsing import browser, last_reply, page, send, tab, visit  # noqa: F401
from tests.clients import call_textgen
from tests.mock_server import mock_server
from tests.scripted import scripted
from tests.servers import ROOT, ServerProcess, serving
from tests.small_models import SMOL


@contextmanager
def lookups():
    """The hosts that this process asks for meanwhile. Gradio looks a host up before it fetches from it."""
    hosts, is_on = [], [True]
    sys.addaudithook(lambda event, given: is_on and event == "socket.getaddrinfo" and hosts.append(given[0]))
    yield hosts
    is_on.clear()


def every_path(routes):
    for route in routes:
        if inner := getattr(route, "routes", None) or getattr(getattr(route, "original_router", None), "routes", None):
            yield from every_path(inner)
        else:
            yield re.sub(r"\{.*?\}", "x", route.path)


def test_a_whole_run_asks_no_other_host_and_ctrl_c_saves_the_reply(page, smol, tmp_path):  # noqa: F811
    """The environment has none of the switches that the tests set, so the program must set its own."""
    env = {name: value for name, value in os.environ.items() if not re.search("OFFLINE|TELEMETRY|ANALYTICS", name)}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests" / "auditing"), env.get("PYTHONPATH", "")])
    with closing(open_store(tmp_path / "data")) as store:  # so that the reply is still being written at the end
        store.prefer("settings.Balanced.ban_eos_token", True)
    with ServerProcess(tmp_path / "data", "--chat", "--model", SMOL, env=env) as server:
        server.wait_until_up()
        page.goto(f"{server.url}/docs")
        expect(page.get_by_text("/v1/chat/completions").first).to_be_visible()
        visit(page, server.url)
        for name, part in {
            "Notebook": "notebook",
            "Default": "default",
            "Characters": "library",
            "Model": "models",
        }.items():
            tab(page, name)
            expect(page.locator(f"#{part} button:visible").first).to_be_visible()
        server.wait_for("is ready")
        assert call_textgen(server.url, "The capital of France is", {"max_new_tokens": 1, "top_k": 1}) == [" Paris"]
        tab(page, "Chat")
        send(page, "Write a very long story about a river, in twenty chapters.")
        expect(last_reply(page).locator(".body")).to_have_text(re.compile(r"(\w+\W+){4}"), timeout=60_000)
        seen = last_reply(page).locator(".body").inner_text()
        peers = {each.raddr.ip for each in psutil.Process(server.process.pid).net_connections() if each.raddr}
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0
    assert peers == {"127.0.0.1"}  # native code is not audited
    assert "The network is watched" in server.log
    assert not re.search("Attempted|Traceback", server.log)
    with closing(open_store(tmp_path / "data")) as store:
        *_, reply = store.branch(store.conversations("chat")[0].id)
    assert reply.details["finish_reason"] == "cancelled"
    assert re.sub(r"\W", "", seen)[:12] in re.sub(r"\W", "", reply.text)


def test_markup_that_got_into_the_page_could_load_nothing(browser, tmp_path):  # noqa: F811
    with scripted() as model, serving(model, tmp_path) as server, mock_server() as other, browser.new_page() as shown:
        markup = '<img src="URL"><link rel="stylesheet" href="URL"><iframe src="URL"></iframe><video src="URL"></video>'
        visit(shown, server.url)
        shown.evaluate(
            """markup => {
                window.blocked = new Set();
                addEventListener("securitypolicyviolation", (event) => blocked.add(event.effectiveDirective));
                document.body.insertAdjacentHTML("beforeend", markup);
            }""",
            markup.replace("URL", other.url),
        )
        assert not shown.evaluate("url => fetch(url, {mode: 'no-cors'}).then(() => true, () => false)", other.url)
        shown.wait_for_function("blocked.size === 5")
        assert not hasattr(other, "headers")  # it had no request


def test_every_route_checks_host_origin_and_login(tmp_path):
    with scripted() as model, serving(model, tmp_path, key="secret") as server:
        paths = set(every_path(server.app.routes))
        assert {"/v1/completions", "/page/import", "/config", "/gradio_api/upload", "/gradio_api/file=x"} <= paths
        key = {"Authorization": "Bearer secret"}
        with httpx2.Client(base_url=server.url) as http:
            for path, method in ((path, method) for path in sorted(paths) for method in ("GET", "POST")):
                assert (http.request(method, path).status_code == 401) == (path != "/health"), path
                for stranger in ({"Host": "stranger.example"}, {"Origin": "http://stranger.example"}):
                    assert http.request(method, path, headers=key | stranger).status_code == 403, path


def test_gradio_takes_no_file_and_fetches_no_url(tmp_path):
    with scripted("ok") as model, serving(model, tmp_path) as server, mock_server() as other:
        url = other.url.replace("127.0.0.1", "localhost")
        with lookups() as hosts:
            refusal = call_textgen(server.url, "a", {"x": [{"path": url, "meta": {"_type": "gradio.FileData"}}]})
        assert (refusal["error"], "localhost" in hosts) == ("This server does not fetch URLs.", False)
        for route in ("upload", "process_recording", "vibe-edit"):
            assert httpx2.post(f"{server.url}/gradio_api/{route}", files={"files": b"x"}).status_code == 403
        assert httpx2.get(f"{server.url}/gradio_api/deep_link?session_hash=x").status_code == 403


def test_an_extensions_controls_take_uploads_and_still_reach_no_user_data(tmp_path):
    def ui():
        file = gr.File(type="binary")
        file.upload(lambda data: data.decode(), file, gr.Textbox(), api_name="read")

    (note := tmp_path / "note.txt").write_text("mine")
    with scripted() as model, serving(model, tmp_path / "data", [SimpleNamespace(ui=ui)]) as server:
        with closing(Client(server.url, verbose=False)) as client:
            assert client.predict(handle_file(note), api_name="/read") == "mine"
            with pytest.raises(Exception, match="does not fetch"):
                client.predict(handle_file(f"{server.url}/health"), api_name="/read")
        for path in (note, tmp_path / "data" / "tokenloom.sqlite3"):
            assert httpx2.get(f"{server.url}/gradio_api/file={path}").status_code == 403
