"""How fast the page is with long chats and notebooks, search with many, and what the loom costs.

python -m benchmarks.page [chats] [notebooks] [search] [loom]

The page's model is scripted, at 200 tokens a second, with SmolLM2's tokenizer, template and context. It needs the test
tools.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import IO, Any

from playwright.sync_api import Page, sync_playwright

from benchmarks.common import MODELS, print_header, print_row
from modules.app.bench import processor, prose
from modules.core.files import File
from modules.core.paths import SHIPPED
from modules.core.settings import Settings
from modules.loader import load_model
from modules.model_manager.host import ModelHost
from modules.models.model import Model
from modules.notebook.documents import import_document
from modules.replies.tokens import alternatives_for
from modules.replies.writer import Writing
from modules.storage.content import Content
from modules.storage.database import Store, open_store
from modules.storage.database.search import search
from modules.text_generation import generate_reply
from modules.workspace.workspace import Workspace

ROUNDS, MODEL_ROUNDS = 9, 5
PAIRS = 30  # of short replies, so that a machine's changing speed falls on both sides alike
LENGTHS = (400, 4000)
JOINTS = {"In paragraphs": "\n\n", "As one paragraph": "  "}
QUERIES = ("the", "a", "th", "exception handler", '"the value of"', "zebra", "水獭")
WATCH = """(condition) => {
  const check = new Function(`return ${condition}`);
  const now = () => performance.timeOrigin + performance.now();
  let start = now();
  for (const name of ["keydown", "click"]) addEventListener(name, (event) => {
    start = performance.timeOrigin + event.timeStamp;
  }, { once: true, capture: true });
  (window.watched ??= []).push(new Promise((resolve, reject) => {
    setTimeout(() => reject(new Error(`Never: ${condition}`)), 15000);
    const painted = () => requestAnimationFrame(() => setTimeout(() => resolve([start, now()])));
    const observer = new MutationObserver(() => check() && (observer.disconnect(), painted()));
    if (condition) observer.observe(document.body, { subtree: true, childList: true, attributes: true });
    else addEventListener("input", painted, { once: true });
  }));
}"""


def fill(store: Store, title: str, messages: int, text: str) -> None:
    with store.transaction():
        chat, parent = store.create("chat", "Assistant"), None
        store.set_title(chat, title)
        for number in range(messages):
            start, length = (chat * 9973 + number * 613) % (len(text) - 600), 500 if number % 2 else 120
            parent = store.add(
                chat, parent, "assistant" if number % 2 else "user", "Name", text[start : start + length]
            )


def fill_notebook(store: Store, title: str, joint: str) -> None:
    notebook, parent = store.create("notebook"), None
    store.set_title(notebook, title)
    text = prose(0, 50_000)
    for part in range(100):
        parent = store.add(notebook, parent, "assistant" if part % 2 else "user", "", text[500 * part :][:498] + joint)


def watch(page: Page, act: Callable[[], object], *conditions: str) -> list[list[float]]:
    """For each condition, the times in ms of the key or click, and of the first paint after it holds."""
    for condition in conditions:
        page.evaluate(WATCH, condition)
    act()
    return list(page.evaluate("Promise.all(window.watched.splice(0))"))


def time_chat(page: Page, title: str, endings: IO[str]) -> list[float]:
    page.get_by_role("button", name="Short").first.click()
    page.wait_for_timeout(300)
    opened = "document.querySelectorAll('article').length > 9"
    [(clicked, drawn)] = watch(page, page.get_by_role("button", name=title).first.click, opened)
    page.get_by_role("textbox", name="Message").fill("And then?")
    page.wait_for_timeout(1500)
    first = "(window.begun ||= document.querySelector('.live .body p'))"
    over = "window.begun && !document.querySelector('#chat .busy') && !(window.begun = null)"
    (pressed, shown), (_, finished) = watch(page, lambda: page.keyboard.press("Enter"), first, over)
    return [shown - pressed, finished - 1000 * float(endings.readline()), drawn - clicked]


@contextmanager
def scripted_page(folder: Path) -> Iterator[tuple[Page, IO[str]]]:
    """With the times at which the model ends each reply."""
    command = [sys.executable, "-m", "tests.scripted_server", str(folder), "0", "400", "200", MODELS["135M"]]
    with (
        subprocess.Popen(command, cwd=SHIPPED, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        assert server.stdout
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.stdout.readline())
        yield page, server.stdout


def time_chats(folder: Path) -> None:
    with closing(open_store(folder)) as store:
        for title, length in [*((f"Of {length} messages", length) for length in LENGTHS), ("Short", 2)]:
            fill(store, title, length, prose(0, 400_000))
    with scripted_page(folder) as (page, endings):
        print_header("Milliseconds", "First token shown", "Page finishes after the model", "Opening the chat")
        for length in LENGTHS:
            rounds = [time_chat(page, f"Of {length} messages", endings) for _ in range(ROUNDS)]
            print_row([f"{length:,} messages", *(f"{median(each):.0f}" for each in zip(*rounds, strict=True))])


def time_notebooks(folder: Path) -> None:
    with closing(open_store(folder)) as store:
        for title, joint in JOINTS.items():
            fill_notebook(store, title, joint)
    with scripted_page(folder) as (page, _):
        page.get_by_role("tab", name="Notebook").click()
        print_header("A keystroke in 50,000 characters, half of them tinted", "At the end, ms", "In the middle, ms")
        for title in JOINTS:
            page.get_by_role("button", name=title).first.click()
            print_row([title, *(f"{time_keystrokes(page, place):.0f}" for place in (60_000, 25_000))])


def time_keystrokes(page: Page, place: int) -> float:
    page.wait_for_timeout(1500)
    page.get_by_role("textbox", name="Notebook").evaluate(
        "(box, at) => (box.focus(), box.setSelectionRange(at, at))", place
    )
    assert len(page.get_by_role("textbox", name="Notebook").input_value()) >= 50_000
    strokes = [watch(page, lambda: page.keyboard.press("a"), "")[0] for _ in range(20)]
    return median(end - start for start, end in strokes)


def time_loom(folder: Path) -> None:
    print_header(
        "Real models", "Tokens a second", "With probabilities", "Cost", "One continuation, s", "Four, s", "Ratio"
    )
    for size in ("135M", "360M"):
        with load_model(MODELS[size], cpu=True, no_speculation=True) as model:
            time_model(size, model, folder / size)


def time_model(name: str, model: Model, folder: Path) -> None:
    """A weave is timed as the page asks for it: from the request until its continuations are stored."""
    host, settings = ModelHost(name, lambda *_: model), Settings(max_new_tokens=40, ban_eos_token=True, temperature=0.8)
    host.switch(name)

    def speed(logprobs: int | None) -> float:
        chosen: dict[str, Any] = settings.model_dump() | {"logprobs": logprobs, "seed": 0, "max_new_tokens": 9}
        return generate_reply(model, prose(0, 400), **chosen).result().tokens_per_second

    def seconds(ask: Callable[..., Writing]) -> float:
        start = time.perf_counter()
        ask(document, None, settings).join()
        taken = time.perf_counter() - start
        workspace.documents.undo(document)
        return taken

    with closing(Workspace(Content(folder), open_store(folder), host)) as workspace:
        document = import_document(workspace.store, "notebook", File("Prose.txt", prose(0, 2000).encode()))
        asks = workspace.continuations.generate, workspace.continuations.weave
        weaves = [list(map(seconds, asks)) for _ in range(MODEL_ROUNDS + 1)][1:]
        speeds = [(speed(None), speed(alternatives_for(model))) for _ in range(PAIRS)]
    (plain, kept), (one, four) = (map(median, zip(*rounds, strict=True)) for rounds in (speeds, weaves))
    cost = median(1 - with_them / without for without, with_them in speeds)
    print_row([name, f"{plain:.1f}", f"{kept:.1f}", f"{cost:.1%}", f"{one:.2f}", f"{four:.2f}", f"{four / one:.2f}"])


def time_search(folder: Path) -> None:
    def milliseconds(query: str) -> float:
        start = time.perf_counter()
        search(store, query)
        return 1000 * (time.perf_counter() - start)

    with closing(open_store(folder)) as store:
        text = prose(0, 400_000)
        for number in range(1000):
            fill(store, f"Chat {number}", 100, text)
        print_header("Search in 100,000 messages", "Milliseconds")
        for query in QUERIES:
            print_row([f"`{query}`", f"{median(milliseconds(query) for _ in range(ROUNDS)):.0f}"])


if __name__ == "__main__":
    print(f"{processor()}. Medians.")
    parts = {"chats": time_chats, "notebooks": time_notebooks, "search": time_search, "loom": time_loom}
    for part in sys.argv[1:] or parts:
        with TemporaryDirectory() as temporary:
            print()
            parts[part](Path(temporary))
