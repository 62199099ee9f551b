"""Prefill and decode speed beside llama.cpp's server, on the same file, both through HTTP.

python -m benchmarks.against_llama_cpp LLAMA_CPP WORK_FOLDER [CASE ...]
"""

import calendar
import colorsys
import inspect
import shutil
import statistics
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.clients import FIRST_TOKENS, complete, decode_speed, prefill_speed
from benchmarks.common import MODELS, median_ratio, print_header, print_row, server, server_peaks
from benchmarks.peer import Peer
from modules.app.bench import CODE_TASKS, PROSE_TASKS, processor, prose
from modules.weights.download.hub import fetch_model
from tests.servers import busy_program

TOKENS = 96
# The peer's fastest settings of those that were tried.
DRAFTING_F16 = ("--spec-draft-n-max", 2)
DRAFTING_Q4 = ("--spec-draft-n-max", 7, "--spec-draft-p-min", 0.75)
LONG_CONTEXT = ("--flash-attn", "off")
CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
GRANITE = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
PLAIN = ("--no-speculation",)
EDITS = (
    (colorsys.rgb_to_hsv, "rename maxc to highest"),
    (shutil.copyfileobj, "rename buf to chunk"),
    (statistics.median, "rename data to values"),
    (calendar.timegm, "add a comment to each step"),
    (textwrap.indent, "add type annotations"),
)
EDITING_TASKS = tuple(
    f"```python\n{inspect.getsource(function)}```\nIn this code, {change}. Write out all of it."
    for function, change in EDITS
)


class Case(NamedTuple):
    size: str
    kind: str
    ours: dict[str, tuple[str, ...]]
    """Our flags, by what the row's name ends in."""
    peer_drafts: bool = False
    peer_flags: tuple[object, ...] = ()
    requests: int = 1
    context: int = 0
    """In characters."""
    is_core_taken: bool = False
    rounds: int = 3
    turn: str = CHATML


BOTH = {"": (), ", speculation off": PLAIN}
BOTH_PATHS = {"": (), ", general path": ("--general-path",)}
BOTH_PATHS_PLAIN = {f", random{name}": (*flags, *PLAIN) for name, flags in BOTH_PATHS.items()}
CASES = {
    "default": Case("1.7B", "Q4_K_M", {"": (), ", no draft model": ("--draft-model", "none")} | BOTH, rounds=5),
    "draft": Case("1.7B", "Q4_K_M", {", llama.cpp with the draft too": ()}, peer_drafts=True, peer_flags=DRAFTING_Q4),
    **{kind: Case("1.7B", kind, {", speculation off": PLAIN}) for kind in ("Q4_0", "Q6_K", "Q8_0")},
    "batch": Case("1.7B", "Q4_K_M", {", 8 requests at once": ()}, requests=8),
    "long": Case("1.7B", "Q4_K_M", {" at 7,800 tokens": ()}, context=33_000, peer_flags=LONG_CONTEXT),
    "busy": Case("1.7B", "Q4_K_M", {", a core taken": ()}, is_core_taken=True),
    "small": Case("360M", "Q8_0", {"": ()}),
    "F16": Case("1.7B", "F16", BOTH),
    "F16-draft": Case("1.7B", "F16", {", llama.cpp with the draft too": ()}, peer_drafts=True, peer_flags=DRAFTING_F16),
    "F16-135M": Case("135M", "F16", BOTH),
    "SmolLM3": Case("SmolLM3-3B", "Q4_K_M", BOTH_PATHS, turn=f"{CHATML}<think>\n\n</think>\n"),
    "Granite": Case("Granite-MoE", "Q4_K_M", BOTH_PATHS, turn=GRANITE),
    "Qwen3.5": Case("Qwen3.5-4B", "Q4_K_M", BOTH_PATHS_PLAIN),
    "Gemma4": Case("Gemma4-E2B", "Q4_K_M", BOTH_PATHS_PLAIN),
}


def long_prefill_speeds(urls: Sequence[str], context: str) -> list[list[float]]:
    """Time the prefill of one long prompt, in instalments that the sides take turns at."""
    texts = [CHATML.format(context[: len(context) * (turn + 1) // 5]) for turn in range(5)]
    sides = zip(*([complete(url, text, FIRST_TOKENS) for url in urls] for text in texts), strict=True)
    return [[side[-1].prompt_tokens / sum(each.first - each.start for each in side) for side in sides]]


def compare(peer: Peer, case: Case) -> None:
    count, context = case.requests, f"{prose(20, case.context)}\n\n" if case.context else ""
    flags: list[object] = ["--parallel", count] if count > 1 else []
    if case.peer_drafts:
        flags += ["--spec-type", "draft-simple", "--model-draft", peer.gguf("135M", "Q8_0")]

    def prefill(url: str, turn: int) -> float:
        return prefill_speed(url, [prose(turn * count + index, 1000 if count == 1 else 400) for index in range(count)])

    def decoder(tasks: Sequence[str]) -> Callable[[str, int], float]:
        def decode(url: str, turn: int) -> float:
            asked = (tasks[(turn + index) % len(tasks)] for index in range(count))
            return decode_speed(url, [case.turn.format(context + task) for task in asked], TOKENS)

        return decode

    def in_turns(measure: Callable[[str, int], float]) -> list[list[float]]:
        return [[measure(url, turn) for url in urls] for turn in range(case.rounds)]

    with ExitStack() as servers:
        path = str(peer.gguf(case.size, case.kind))
        urls = [servers.enter_context(server(path, {}, "--nowebui", *own)) for own in case.ours.values()]
        urls.append(servers.enter_context(peer.server(case.size, case.kind, *flags, *case.peer_flags)))
        for url in urls:
            complete(url, "Warm up", 4)
        with busy_program() if case.is_core_taken else nullcontext():
            columns = [long_prefill_speeds(urls, context) if context else in_turns(prefill)]
            columns += [in_turns(decoder(tasks)) for tasks in (PROSE_TASKS, CODE_TASKS, EDITING_TASKS)]
        for index, (name, peak) in enumerate(zip(case.ours, server_peaks(), strict=True)):
            cells = (median_ratio([(each[index], each[-1]) for each in rounds]) for rounds in columns)
            print_row([f"{case.size} {case.kind}{name}", *cells, f"{peak / 1e9:.2f} GB"])


if __name__ == "__main__":
    fetch_model(MODELS["135M"], lambda _: None)  # the default draft model, which a download from the Hub brings along
    print(f"{processor()}\n")
    print_header("Model", "Prefill", "Prose", "Code", "Editing", "Our peak memory")
    for name in sys.argv[3:] or CASES:
        compare(Peer(Path(sys.argv[1]), Path(sys.argv[2])), CASES[name])
