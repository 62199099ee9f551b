"""How fast the page is with long chats, and search with many: python -m benchmarks.page

The model is scripted, at 200 tokens a second, with SmolLM2's tokenizer, template and context. It needs the test tools.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import IO

from playwright.sync_api import Page, sync_playwright

from benchmarks.common import MODELS, print_header, print_row
from modules.bench import processor, prose
from modules.content import SHIPPED
from modules.store import Store, open_store
from modules.store.search import search

ROUNDS = 9
LENGTHS = (400, 4000)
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


def time_page(folder: Path) -> None:
    with closing(open_store(folder)) as store:
        for title, length in [*((f"Of {length} messages", length) for length in LENGTHS), ("Short", 2)]:
            fill(store, title, length, prose(0, 400_000))
    command = [sys.executable, "-m", "tests.scripted_server", str(folder), "0", "400", "200", MODELS["135M"]]
    with (
        subprocess.Popen(command, cwd=SHIPPED, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        assert server.stdout
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.stdout.readline())
        print_header("Milliseconds", "First token shown", "Page finishes after the model", "Opening the chat")
        for length in LENGTHS:
            rounds = [time_chat(page, f"Of {length} messages", server.stdout) for _ in range(ROUNDS)]
            print_row([f"{length:,} messages", *(f"{median(each):.0f}" for each in zip(*rounds, strict=True))])
        page.get_by_role("tab", name="Notebook").click()
        print()
        print_header("A keystroke in 50,000 characters", "Milliseconds")
        for name, joint in (("In paragraphs", "\n\n"), ("As one paragraph", "  ")):
            page.get_by_role("textbox", name="Notebook").fill(joint.join(prose(part, 498) for part in range(100)))
            page.wait_for_timeout(1500)
            strokes = [watch(page, lambda: page.keyboard.press("a"), "")[0] for _ in range(20)]
            print_row([name, f"{median(end - start for start, end in strokes):.0f}"])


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
    print(f"{processor()}. Medians of {ROUNDS}.")
    for measure in (time_page, time_search):
        with TemporaryDirectory() as temporary:
            print()
            measure(Path(temporary))
