"""`tokenloom bench`: how fast a model runs on this machine."""

import os
import platform
import re
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Final

from modules.core.load_options import load_options
from modules.loader import DRAFT_ADVICE, load_model
from modules.models.model import Model
from modules.text_generation import generate_reply

_PLAIN: Final = ", without speculation"
PROSE_TASKS: Final = (
    "Explain in detail how the tides work, and why there are two a day.",
    "Write a long story about a ferry pilot who finds a letter in the river.",
    "I am moving to a town where I know nobody. Give me thorough advice on making friends.",
    "Compare living in a city with living on a farm, in several paragraphs.",
    "Describe how bread is made, from the field to the table.",
    "Write a letter to a friend about a walk in the mountains that went wrong.",
    "Why did the Roman Empire fall? Discuss the main theories.",
    "Plan a week of cheap dinners for two, and say why you chose each.",
)
CODE_TASKS: Final = (
    "Write a Python function that parses CSV with quoted fields, without the csv module.",
    "Write a binary search tree in JavaScript, with insert, find and delete.",
    "Write a C program that counts the lines, words and bytes of a file.",
    "Write a Python class for a bank account, with transfers and a statement.",
    "Write a shell script that backs up a folder and keeps the last seven copies.",
    "Write Conway's Game of Life in Python.",
    "Write SQL tables for a library, and a query for overdue books.",
    "Write a Java class that finds the shortest path in a weighted graph.",
)


def prose(start: int, characters: int) -> str:
    """Return English text from Python's reference manual. Each `start` gives another, so the prefix cache misses."""
    return " ".join(" ".join(topics.values()).split())[start * 3001 :][:characters]


def processor() -> str:
    """Describe this machine's CPU."""
    from llvmlite.binding import get_host_cpu_name

    path = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", path.read_text() if path.exists() else "")
    return f"{name[1] if name else platform.processor()} ({get_host_cpu_name()}), {os.cpu_count()} cores"


def bench(flags: Namespace) -> None:
    """Print prefill and decode speeds, and then decode speeds without speculation if the model used it."""
    options = load_options(flags)
    print(f"{processor()}. Tokens a second at temperature 0.7, each the median of {flags.rounds}.", flush=True)
    with load_model(flags.model, **options) as model:
        print(f"\n{model.name}: {model.description}\n", flush=True)
        _print_row("Prompt", _median(partial(_prefill_speed, model), [prose(at, 1000) for at in range(flags.rounds)]))
        _print_decode_speeds(model, flags, _PLAIN if flags.no_speculation else "")
        speculates, draft = model.capabilities.speculation, model.suggested_draft
    if speculates:
        options["no_speculation"] = True
        with load_model(flags.model, **options) as model:
            _print_decode_speeds(model, flags, _PLAIN)
    if draft:
        print(f"\n{DRAFT_ADVICE.format(draft)}")


def _print_decode_speeds(model: Model, flags: Namespace, suffix: str) -> None:
    for kind, tasks in (("Prose", PROSE_TASKS), ("Code", CODE_TASKS)):
        _print_row(kind + suffix, _median(partial(_decode_speed, model, flags.tokens), tasks[: flags.rounds]))


def _print_row(title: str, speed: float) -> None:
    print(f"{title:40}{speed:8.1f}", flush=True)


def _median(measure: Callable[[str], float], texts: Sequence[str]) -> float:
    return median(map(measure, texts))


def _prefill_speed(model: Model, text: str) -> float:
    start = time.perf_counter()
    reply = generate_reply(model, text, max_new_tokens=1).result()
    return (reply.prompt_tokens - reply.cached_tokens) / (time.perf_counter() - start)


def _decode_speed(model: Model, tokens: int, task: str) -> float:
    chat = [{"role": "user", "content": task}]
    return generate_reply(model, chat, max_new_tokens=tokens, temperature=0.7, seed=0).result().tokens_per_second
