"""How much sooner the first token comes when a 4,000-token chat is regenerated, edited or resumed after a restart.

python -m benchmarks.prefix_reuse FILE [FLAG ...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.clients import FIRST_TOKENS, Timing, complete
from benchmarks.common import print_header, print_row, server
from modules.app.bench import processor, prose

TURNS = 8
QUESTION, ANSWER = 130, 2200  # characters


def chat(*texts: str) -> str:
    roles = ("user", "assistant") * len(texts)
    turns = (f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in zip(roles, texts, strict=False))
    return "".join(turns) + "<|im_start|>assistant\n"


def wait(timing: Timing) -> float:
    return timing.first - timing.start


def main(model: str, *flags: str) -> None:
    history = [prose(turn, ANSWER if turn % 2 else QUESTION) for turn in range(2 * TURNS)]
    asked, edited, answer, following = (prose(2 * TURNS + turn, QUESTION // 2) for turn in range(4))
    with TemporaryDirectory() as data:
        flags = ("--nowebui", "--keep-api-prompts", "--user-data-dir", data, *flags)
        with server(model, {}, *flags) as url:
            complete(url, "Warm up", FIRST_TOKENS)
            cold, *warm = (complete(url, chat(*history, text), FIRST_TOKENS) for text in (asked, asked, edited))
        with server(model, {}, *flags) as url:
            warm.append(complete(url, chat(*history, edited, answer, following), FIRST_TOKENS))
    print(f"{processor()}\n")
    print_header("Model", "Tokens", "Cold", "Regenerate", "Edit", "Next turn after a restart")
    cells = (f"{wait(each):.2f} s, {wait(cold) / wait(each):.0f}×" for each in warm)
    print_row([Path(model).stem, cold.prompt_tokens, f"{wait(cold):.1f} s", *cells])


if __name__ == "__main__":
    main(*sys.argv[1:])
