"""The same reply through Python, the Gradio API and the page: python -m benchmarks.interfaces [SIZE]

The server, the client and the browser share the machine, as they do for a user. It needs the test tools.
"""

import re
import shutil
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from gradio_client import Client
from playwright.sync_api import sync_playwright

from benchmarks.common import MODELS, median_ratio, print_header, print_row, server
from modules.app.bench import processor, prose
from modules.loader import load_model
from modules.text_generation import generate_reply

ROUNDS = 5
TOKENS = 128
SETTINGS: dict[str, Any] = {"temperature": 0.7, "max_new_tokens": TOKENS, "ban_eos_token": True}


def seconds(write: Callable[[str], object], prompt: str) -> float:
    start = time.perf_counter()
    write(prompt)
    return time.perf_counter() - start


def main(name: str) -> None:
    print(f"{processor()}. {name}.")
    # Without speculation, so that speed does not depend on the text.
    with (
        server(name, SETTINGS, "--no-speculation") as url,
        load_model(name, cpu=True, no_speculation=True) as model,
        sync_playwright() as playwright,
    ):
        client = Client(url, verbose=False, analytics_enabled=False)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)

        def on_page(prompt: str) -> None:
            page.get_by_role("textbox", name="Input").fill(prompt)
            page.keyboard.press("Shift+Enter")
            page.wait_for_function("document.querySelector('#default .busy')", polling=20)
            page.wait_for_function("!document.querySelector('#default .busy')", polling=20)

        ways: dict[str, Callable[[str], object]] = {
            "Python": lambda prompt: generate_reply(model, prompt, **SETTINGS).result(),
            "Gradio API": lambda prompt: client.predict(prompt, SETTINGS, api_name="/textgen"),
            "Page": on_page,
        }
        print_header(f"Seconds for {TOKENS} tokens after", *ways)
        starts = iter(range(99))
        for characters in (100, 2000):
            rounds = [[seconds(way, prose(next(starts), characters)) for way in ways.values()] for _ in range(ROUNDS)]
            times = [median(side) for side in zip(*rounds, strict=True)]
            print_row([f"{characters:,} characters", *(f"{each:.1f} ({times[0] / each:.0%})" for each in times)])

        def in_chat(prompt: str) -> float:
            page.get_by_role("textbox", name="Message").fill(prompt)
            page.keyboard.press("Enter")
            page.wait_for_function("document.querySelector('article.assistant:not(.live)')", polling=200)
            speed = float(re.findall(r"([\d.]+) tokens/s", page.locator("article.assistant").inner_text())[-1])
            page.get_by_role("button", name="New chat", exact=True).click()
            page.locator("#chat .empty").wait_for()
            time.sleep(1)  # the new chat is prefilled ahead
            return speed

        page.get_by_role("tab", name="Chat", exact=True).click()
        prompts = [prose(next(starts), 100) for _ in range(ROUNDS)]
        pairs = [
            (generate_reply(model, each, **SETTINGS).result().tokens_per_second, in_chat(each)) for each in prompts
        ]
        print(f"\nTokens a second in Chat, over Python's: {median_ratio(pair[::-1] for pair in pairs)}")


if __name__ == "__main__":
    main(MODELS[sys.argv[1] if len(sys.argv) > 1 else "360M"])
