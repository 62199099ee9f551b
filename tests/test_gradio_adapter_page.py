"""What modules/ui/gradio_adapter/ assumes about Gradio's internals. Each failure names the file to bring up to date."""

import inspect
import re
from importlib.metadata import version
from types import SimpleNamespace

import gradio as gr
import pytest
from playwright.sync_api import expect

from modules.ui import page as layout
from modules.ui.assets import SCRIPTS, UI, read_asset
from modules.ui.gradio_adapter.components import add_component
from tests.browsing import browser, page, tab, unfold  # noqa: F401
from tests.clients import call_textgen
from tests.scripted import scripted
from tests.servers import serving

ADAPTER = UI / "gradio_adapter"
# Returns each selector of a style sheet that matches no element now.
UNMATCHED = """(css) => {
    const sheet = new CSSStyleSheet();
    sheet.replaceSync(css);
    const selectors = (rules) => [...rules].flatMap((rule) => rule.selectorText ?? selectors(rule.cssRules));
    return selectors(sheet.cssRules).filter((each) => !document.querySelector(each.replace(/::\\w+$/, "")));
}"""


def changed(what, file):
    return f"Gradio {version('gradio')} has changed {what}. Update modules/ui/gradio_adapter/{file}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With an extension's tab, and a component whose server function returns its argument."""

    def echo(argument):
        return {"got": argument}

    def fail(argument):
        raise RuntimeError("on purpose")

    def add_probe():
        add_component({"module": "probe", "markup": "<p>Probe</p>", "id": "", "value": [1]}, [echo, fail], "probe")

    extension = SimpleNamespace(params={"is_tab": True, "display_name": "Mine"}, ui=add_probe)
    with scripted("ok") as model, serving(model, tmp_path_factory.mktemp("data"), [extension]) as server:
        yield server


@pytest.fixture
def shown(page, server):
    probe = "export const start = (widget, value) => Object.assign(window, { widget, value })"
    page.route("**/probe.js", lambda route: route.fulfill(body=probe, content_type="text/javascript"))
    page.goto(server.url)
    expect(page.locator("body[data-chat]"), changed("how it runs gr.HTML", "components.py")).to_be_attached()
    expect(page.locator("#settings.open"), changed("how a script opens a sidebar", "layout.js")).to_be_attached()
    return page


def test_the_queue_has_the_tables_and_knobs_that_are_used():
    blocks = gr.Blocks()
    used = {
        "cancelling.py": ["event_ids_to_events", "send_message", "clean_events"],
        "mounting.py": ["sleep_when_free", "progress_update_sleep_when_free"],
        "textgen_endpoint.py": ["pending_event_ids_session", "pending_messages_per_session"],
    }
    for file, names in used.items():
        for name in names:
            assert hasattr(getattr(blocks, "_queue", None), name), changed(f"Blocks._queue.{name}", file)
    assert "event_id" in inspect.signature(blocks._queue.clean_events).parameters, changed(
        "clean_events", "cancelling.py"
    )
    assert hasattr(blocks, "state_session_capacity"), changed("Blocks.state_session_capacity", "mounting.py")
    for name in re.findall(r"GRADIO_\w+", read_asset("gradio_adapter/mounting.py")):
        assert name in inspect.getsource(inspect.getmodule(blocks._queue)), changed(name, "mounting.py")


def test_the_queues_tables_are_keyed_by_client(server):
    queue = server.app.routes[-1].app.get_blocks()._queue
    for _ in range(3):
        queue.pending_messages_per_session.clear()  # as Gradio does to the oldest, when it has many
        assert call_textgen(server.url, "a") == ["ok"]
    assert len(queue.pending_event_ids_session) == 1, changed("how it keeps clients' events", "textgen_endpoint.py")


def test_arguments_still_pass_through_preprocess_data():
    parameters = list(inspect.signature(gr.Blocks.preprocess_data).parameters)
    assert parameters[:3] == ["self", "block_fn", "inputs"], changed("Blocks.preprocess_data", "fence.py")


def test_a_server_function_gets_one_object_and_a_failure_is_no_answer(shown):
    tab(shown, "Mine")
    expect(shown.locator("#probe"), changed("how it runs gr.HTML", "components.py")).to_have_text("Probe")
    problem = changed("how server_functions are called", "server_functions.js")
    assert shown.evaluate("[Object.keys(widget.server), value]") == [["echo", "fail"], [1]], problem
    assert shown.evaluate("widget.server.echo({ a: [null, 'é'] })")["got"]["a"] == [None, "é"], problem
    assert "does not answer" in shown.evaluate("widget.server.fail()")["error"], problem


def test_tabs_and_sidebars_can_be_controlled(shown):
    def call(expression):
        url = SCRIPTS.url("gradio_adapter/layout.js")
        shown.evaluate(f"import(new URL('{url}', location)).then((layout) => layout.{expression})")

    problem = changed("the markup of its tabs or sidebars", "layout.js")
    expect(shown.get_by_role("button", name="Settings", exact=True), problem).to_be_visible()
    shown.set_viewport_size({"width": 320, "height": 800})
    call("selectTab('model')")
    expect(shown.locator("#models .current"), problem).to_be_visible()
    expect(shown.locator("#chats.open, #settings.open"), problem).to_have_count(0)
    call("openSidebar('chats')")
    expect(shown.locator("#chats.open"), problem).to_be_attached()


def test_every_style_rule_finds_its_element(shown):
    css = read_asset("gradio_adapter/gradio.css")
    unmatched = set(shown.evaluate(UNMATCHED, css))
    shown.emulate_media(color_scheme="dark")
    tab(shown, "Notebook")
    expect(shown.locator("body[data-kind]")).to_be_attached()
    unmatched &= set(shown.evaluate(UNMATCHED, css))
    tab(shown, "Mine")
    tab(shown, "Model")
    unfold(shown, "Constraints")
    shown.locator("#regex textarea").fill("a")
    shown.get_by_role("button", name="Chats", exact=True).click()
    expect(shown.locator("#chats.open")).to_have_count(0)
    unmatched &= set(shown.evaluate(UNMATCHED, css))
    assert not unmatched, changed(f"its markup, so that nothing matches {unmatched}", "gradio.css")


def test_the_theme_has_the_variables_that_the_styles_use(shown):
    css = "".join(map(read_asset, layout._STYLES))
    set_by_scripts = {"--hue", "--p", "--depth", "--columns", "--reading"}
    for name in set(re.findall(r"var\((--[\w-]+)", css)) - set(re.findall(r"(--[\w-]+):", css)) - set_by_scripts:
        value = shown.locator("#chat").evaluate("(chat, name) => getComputedStyle(chat).getPropertyValue(name)", name)
        assert value, changed(f"its theme, which has no {name}", "gradio.css to define it")


def test_the_leftover_timer_is_still_there_to_be_stopped(page, server):
    """test_page.py checks that an idle page requests no frames."""
    disabled = "export function stopLeftoverTimer() {}"
    page.route("**/leftover_timer.js", lambda route: route.fulfill(body=disabled, content_type="text/javascript"))
    page.goto(server.url)
    expect(page.locator("body[data-chat]")).to_be_attached()
    callers = page.evaluate("""async () => {
        const [now, stacks] = [performance.now.bind(performance), []];
        performance.now = () => (stacks.push(new Error().stack), now());
        for (let frame = 0; frame < 5; frame++) await new Promise(requestAnimationFrame);
        return stacks.join();
    }""")
    assert "statustracker" in callers, changed("or removed its leftover timer", "leftover_timer.js, or delete it")


def test_nothing_outside_the_adapter_uses_gradios_internals():
    internals = re.compile(
        r"\._queue\b|server_functions=|js_on_load|__type__|statustracker|data-tab-id|body\.dark|\.sidebar\b"
        r"|gradio-container|gr-accordion|html-container|label-wrap|tab-wrapper|tabitem|toggle-button"
    )
    for path in (path for suffix in ("py", "js", "css", "html") for path in UI.parent.rglob(f"*.{suffix}")):
        if path.parent != ADAPTER and (path.is_relative_to(UI) or path.parent.name == "app"):
            assert not internals.findall(path.read_text(encoding="utf-8")), path
