"""Prefill and decode speed beside llama.cpp's server, both through HTTP.

python -m benchmarks.against_llama_cpp LLAMA_CPP_PROGRAMS WORK_FOLDER [CASE ...]
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.clients import complete, decode_speed, prefill_speed
from benchmarks.common import MODELS, median_ratio, print_header, print_row, server, server_peaks
from benchmarks.peer import Peer
from modules.app.bench import CODE_TASKS, PROSE_TASKS, processor, prose
from tests.servers import busy_program

ROUNDS = 5
TOKENS = 96
DRAFTING = ("--spec-draft-n-max", 2)  # faster here than 3, 4, or 6 with a threshold
PLAIN = ("--no-speculation",)


class Case(NamedTuple):
    size: str
    ours: dict[str, tuple[str, ...]]
    kind: str = "F16"
    draft: str | None = None
    requests: int = 1
    context: int = 0
    is_core_taken: bool = False


CASES = {
    "default": Case("1.7B", {"1.7B": (), "1.7B, speculation off": PLAIN}),
    "draft": Case("1.7B", {"1.7B, the 135M as draft": ("--draft-model", MODELS["135M"])}, draft="135M"),
    "360M": Case("360M", {"360M": (), "360M, speculation off": PLAIN}),
    "135M": Case("135M", {"135M": (), "135M, speculation off": PLAIN}),
    "int8": Case("1.7B", {"1.7B int8, speculation off": ("--weights", "int8", *PLAIN)}, "Q8_0"),
    "int4": Case("1.7B", {"1.7B int4, speculation off": ("--weights", "int4", *PLAIN)}, "Q4_0"),
    "batch": Case("360M", {"360M, 8 requests at once": ()}, requests=8),
    "long": Case("1.7B", {"1.7B at 4,000 tokens": ()}, context=17_000),
    "busy": Case("360M", {"360M, a core taken": (), "360M, a core taken, speculation off": PLAIN}, is_core_taken=True),
}


def chat(task: str, context: str = "") -> str:
    return f"<|im_start|>user\n{context}{task}<|im_end|>\n<|im_start|>assistant\n"


def in_turns(urls: Sequence[str], measure: Callable[[str, int], float]) -> list[list[float]]:
    return [[measure(url, turn) for url in urls] for turn in range(ROUNDS)]


def long_prefill_speeds(urls: Sequence[str], context: str) -> list[list[float]]:
    """Time the prefill of one long prompt, in instalments that the sides take turns at."""
    texts = [chat("", context[: len(context) * (turn + 1) // ROUNDS]) for turn in range(ROUNDS)]
    sides = zip(*([complete(url, text, 1) for url in urls] for text in texts), strict=True)
    return [[side[-1].prompt_tokens / sum(each.last - each.start for each in side) for side in sides]]


def compare(peer: Peer, case: Case) -> None:
    count, context = case.requests, f"{prose(20, case.context)}\n\n" if case.context else ""
    flags = ["--parallel", count, "--flash-attn", "on"]
    if case.draft:
        flags += ["--spec-type", "draft-simple", "--model-draft", peer.gguf(case.draft, "Q8_0"), *DRAFTING]

    def prefill(url: str, turn: int) -> float:
        return prefill_speed(url, [prose(turn * count + index, 1000 if count == 1 else 400) for index in range(count)])

    def decoder(tasks: Sequence[str]) -> Callable[[str, int], float]:
        def decode(url: str, turn: int) -> float:
            asked = (tasks[(turn + index) % len(tasks)] for index in range(count))
            return decode_speed(url, [chat(task, context) for task in asked], TOKENS)

        return decode

    with ExitStack() as servers:
        urls = [servers.enter_context(server(MODELS[case.size], {}, "--nowebui", *own)) for own in case.ours.values()]
        urls.append(servers.enter_context(peer.server(case.size, case.kind, *flags)))
        for url in urls:
            complete(url, "Warm up", 4)
        with busy_program() if case.is_core_taken else nullcontext():
            columns = [long_prefill_speeds(urls, context) if context else in_turns(urls, prefill)]
            columns += [in_turns(urls, decoder(tasks)) for tasks in (PROSE_TASKS, CODE_TASKS)]
        for index, (name, peak) in enumerate(zip(case.ours, server_peaks(), strict=True)):
            cells = (median_ratio([(each[index], each[-1]) for each in rounds]) for rounds in columns)
            print_row([name, case.kind, *cells, f"{peak / 1e9:.2f} GB"])


if __name__ == "__main__":
    print(f"{processor()}\n")
    print_header("SmolLM2", "llama.cpp", "Prefill", "Prose", "Code", "Our peak memory")
    for name in sys.argv[3:] or CASES:
        compare(Peer(Path(sys.argv[1]), Path(sys.argv[2])), CASES[name])
