"""Time any server's /v1/completions as a user waits for it. The client is light, because it shares the cores."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlsplit

FIRST_TOKENS = 2  # asked for when the first is timed, because a reply of one token needs no draft model


class Timing(NamedTuple):
    start: float
    first: float
    last: float
    prompt_tokens: int
    completion_tokens: int


def complete(url: str, prompt: str, tokens: int) -> Timing:
    """Time one completion. Each server keeps its other defaults: llama.cpp's top-k and min-p only make it faster."""
    settings = {"max_tokens": tokens, "temperature": 0.7, "seed": 1, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        start = time.perf_counter()
        body = json.dumps({"prompt": prompt, "stream": True} | settings).encode()
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        events = [(time.perf_counter(), line) for line in connection.getresponse() if line.startswith(b"data: {")]
    usage = json.loads(events[-1][1][6:])["usage"]
    return Timing(start, events[0][0], events[-1][0], usage["prompt_tokens"], usage["completion_tokens"])


def at_once(url: str, prompts: Sequence[str], tokens: int) -> list[Timing]:
    time.sleep(0.2)  # the other side's threads spin for a moment after their work
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: complete(url, prompt, tokens), prompts))


def prefill_speed(url: str, prompts: Sequence[str]) -> float:
    timings = at_once(url, prompts, FIRST_TOKENS)
    return sum(each.prompt_tokens for each in timings) / (max(each.first for each in timings) - timings[0].start)


def decode_speed(url: str, prompts: Sequence[str], tokens: int) -> float:
    if len(prompts) > 1:  # prefill first, so that the timed run only decodes
        at_once(url, prompts, FIRST_TOKENS)
    timings = at_once(url, prompts, tokens)
    seconds = max(each.last for each in timings) - min(each.first for each in timings)
    return sum(each.completion_tokens - 1 for each in timings) / seconds
