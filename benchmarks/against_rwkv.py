"""RWKV-7 through HTTP, beside the `rwkv` package's bare forward: python -m benchmarks.against_rwkv FOLDER [0.4B] [1.5B]

The weights are random, so speculation is off. Squared ReLU zeroes half of their rows, fewer than in a trained model.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.clients import complete, decode_speed
from benchmarks.common import Side, print_header, print_row, server, server_peaks
from modules.bench import processor, prose

ROUNDS = 3
TOKENS = 32
SHAPES = {"0.4B": (1024, (64, 64, 32, 128)), "1.5B": (2048, (96, 96, 64, 256))}  # width, and the four low ranks


class Package:
    def __init__(self, path: Path) -> None:
        os.environ["RWKV_V7_ON"] = "1"
        from rwkv.model import RWKV  # type: ignore[import-untyped]

        self._model = RWKV(str(path.with_suffix("")), "cpu fp32")

    def speeds(self, prompt_tokens: int, tokens: int) -> tuple[float, float]:
        start = time.perf_counter()
        logits, state = self._model.forward(list(range(1, prompt_tokens + 1)), None)
        first = time.perf_counter()
        for _ in range(tokens):
            logits, state = self._model.forward([int(logits.argmax())], state)
        return prompt_tokens / (first - start), tokens / (time.perf_counter() - first)


def checkpoint(folder: Path, size: str) -> Path:
    from tests.small_models import random_rwkv

    path, (width, ranks) = folder / f"rwkv7-{size}.pth", SHAPES[size]
    if not path.exists():
        random_rwkv(path, "7", 65536, width, layers=24, heads=width // 64, inner=4, ranks=ranks, spread=width**-0.5)  # type: ignore[no-untyped-call]
    return path


def compare(path: Path) -> None:
    peer, rounds = Side(Package, path), []
    for _ in range(3):  # TorchScript profiles before it optimises
        peer.call("speeds", 4, 2)
    with server(str(path), {}, "--nowebui", "--no-speculation") as url:
        for turn in range(ROUNDS):
            read = complete(url, prose(turn, 800), 1)
            ours = read.prompt_tokens / (read.last - read.start), decode_speed(url, [prose(turn, 9)], TOKENS)
            rounds.append((*ours, *peer.call("speeds", read.prompt_tokens, TOKENS)))
        [peak] = server_peaks()
    peer.close()
    speeds = [median(column) for column in zip(*rounds, strict=True)]
    cells = (f"{our:.1f} / {their:.1f} = {our / their:.2f}×" for our, their in (speeds[::2], speeds[1::2]))
    print_row([path.stem, *cells, f"{peak / 1e9:.2f} GB"])


if __name__ == "__main__":
    print(f"{processor()}\n")
    print_header("Shape", "Prompt", "Decode", "Our peak memory")
    for size in sys.argv[2:] or SHAPES:
        compare(checkpoint(Path(sys.argv[1]), size))
