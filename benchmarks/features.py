"""Each feature through Python, HTTP and the Gradio API, on a small and a large input: python -m benchmarks.features"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import httpx2
from gradio_client import Client

from benchmarks.common import MODELS, print_header, print_row, server
from modules.app.bench import processor, prose
from modules.loader import load_model
from modules.text_generation import generate_reply

ROUNDS = 3
PROMPT = "Here is the record:\n"
COMMON = {"temperature": 0.7, "max_new_tokens": 32, "ban_eos_token": True, "seed": 0}


def phrases(count: int) -> list[str]:
    return [f"{prose(7, 12 * count)[12 * index :][:12]}#{index}" for index in range(count)]


def schema(count: int) -> dict[str, Any]:
    fields = {f"field{index}": {"type": "string", "minLength": 200} for index in range(count)}
    return {"type": "object", "properties": fields, "required": list(fields)}


FEATURES: dict[str, dict[str, Any]] = {
    "Nothing": {},
    **{f"{count} stops": {"custom_stopping_strings": phrases(count)} for count in (10, 200)},
    **{f"{count} banned phrases": {"banned_strings": phrases(count)} for count in (10, 200)},
    **{f"A schema of {count} fields": {"json_schema": schema(count)} for count in (5, 200)},
    **{f"{count:,} choices": {"choices": [each * 20 for each in phrases(count)]} for count in (10, 1000)},
    **{f"{count} log-probabilities": {"logprobs": count} for count in (2, 20)},
    **{f"{count} beams": {"num_beams": count, "do_sample": False} for count in (2, 8)},
}


def main(name: str) -> None:
    print(f"{processor()}. {name}.")
    # Without speculation, so that speed does not depend on the text.
    with (
        server(name, {}, "--no-speculation") as url,
        load_model(name, cpu=True, no_speculation=True) as model,
        httpx2.Client(base_url=url, timeout=60) as http,
    ):
        client = Client(url, verbose=False, analytics_enabled=False)
        ways: dict[str, Callable[[dict[str, Any]], object]] = {
            "Python": lambda settings: generate_reply(model, PROMPT, **settings).result(),
            "HTTP": lambda settings: http.post(
                "/v1/completions", json=settings | {"prompt": PROMPT}
            ).raise_for_status(),
            "Gradio API": lambda settings: client.predict(PROMPT, settings, api_name="/textgen"),
        }

        def seconds(write: Callable[[dict[str, Any]], object], settings: dict[str, Any]) -> float:
            start = time.perf_counter()
            write(COMMON | settings)
            return time.perf_counter() - start

        print_header("Seconds for up to 32 tokens with", *ways)
        for feature, settings in FEATURES.items():
            rounds = [[seconds(way, settings) for way in ways.values()] for _ in range(ROUNDS)]
            print_row([feature, *(f"{median(side):.2f}" for side in zip(*rounds, strict=True))])


if __name__ == "__main__":
    main(MODELS["135M"])
