"""What the OpenAI API costs beside the Python API, and 64 clients at once: python -m benchmarks.over_http [SIZE]"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from benchmarks.common import MODELS, print_header, print_row, server
from modules.app.bench import processor, prose
from modules.loader import load_model
from modules.text_generation import generate_reply

ROUNDS = 15
TOKENS = 96
CLIENTS = 64
SETTINGS: dict[str, Any] = {"temperature": 0.7, "seed": 0, "ban_eos_token": True}

Stream = Callable[[str, int], Iterable[str]]


def over_http(url: str, prompt: str, tokens: int) -> Iterator[str]:
    """Stream a completion. The client is light, because it shares the cores with the model."""
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        body = json.dumps({"prompt": prompt, "max_tokens": tokens, "stream": True} | SETTINGS).encode()
        connection.request("POST", "/v1/completions", body)
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])["choices"][0]["text"]


def measure(stream: Stream, prompt: str) -> tuple[float, float]:
    """Return the milliseconds to the first token, and tokens a second after it."""
    time.sleep(0.2)  # the other side's threads spin for a moment after their work
    start = time.perf_counter()
    first, *_, last = (time.perf_counter() for _ in stream(prompt, TOKENS))
    return (first - start) * 1000, (TOKENS - 1) / (last - first)


def main(name: str) -> None:
    print(f"{processor()}. {name}.")
    with server(name, {}, "--no-speculation") as url, load_model(name, cpu=True, no_speculation=True) as model:
        http = partial(over_http, url)

        def python(prompt: str, tokens: int) -> Iterator[str]:
            return (reply.delta for reply in generate_reply(model, prompt, max_new_tokens=tokens, **SETTINGS))

        rounds = [(*measure(http, prose(turn, 40)), *measure(python, prose(turn, 40))) for turn in range(ROUNDS)]
        http_first, http_speed, first, speed = map(median, zip(*rounds, strict=True))
        added, kept = median(r[0] - r[2] for r in rounds), median(r[1] / r[3] for r in rounds)
        print_header("Measure", "HTTP, streamed", "Python", "Difference")
        print_row(["Decode", f"{http_speed:.1f} tokens/s", f"{speed:.1f} tokens/s", f"{kept:.1%}"])
        print_row(["First token", f"{http_first:.1f} ms", f"{first:.1f} ms", f"{added:+.1f} ms"])

        prompts = [prose(ROUNDS + client, 60) for client in range(CLIENTS)]
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = list(clients.map(lambda prompt: "".join(http(prompt, 24)), prompts))
        middle = time.perf_counter()
        right = sum(answer == "".join(python(prompt, 24)) for prompt, answer in zip(prompts, answers, strict=True))
        times = (f"{middle - start:.1f} s", f"{time.perf_counter() - middle:.1f} s one by one")
        print_row([f"{CLIENTS} clients at once", *times, f"{right} of {CLIENTS} answers equal"])


if __name__ == "__main__":
    main(MODELS[sys.argv[1] if len(sys.argv) > 1 else "135M"])
