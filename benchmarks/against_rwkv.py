"""RWKV-7 through HTTP, beside the `rwkv` package's bare forward: python -m benchmarks.against_rwkv FOLDER [0.4B] [1.5B]

The weights are random, so speculation is off. Squared ReLU zeroes half of their rows, fewer than in a trained model.
"""

import os
import sys
import time
from pathlib import Path

from benchmarks.clients import complete, decode_speed
from benchmarks.common import Side, median_ratio, print_header, print_row, server, server_peaks
from benchmarks.random_models import rwkv_checkpoint
from modules.app.bench import processor, prose

ROUNDS = 3
TOKENS = 32
SHAPES = ("0.4B", "1.5B")


class Package:
    def __init__(self, path: Path, strategy: str) -> None:
        os.environ["RWKV_V7_ON"] = "1"
        from rwkv.model import RWKV  # type: ignore[import-untyped]

        self._model = RWKV(str(path.with_suffix("")), strategy)

    def speeds(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        times, new_tokens, state = [time.perf_counter()], prompts[0], None
        for _ in range(tokens + 1):
            logits, state = self._model.forward(new_tokens, state)
            new_tokens = [int(logits.argmax())]
            times.append(time.perf_counter())
        return len(prompts[0]) / (times[1] - times[0]), tokens / (times[-1] - times[1])


def compare(path: Path) -> None:
    peer, rounds = Side(Package, path, "cpu fp32"), []
    for _ in range(3):  # TorchScript profiles before it optimises
        peer.call("speeds", [[1, 2, 3, 4]], 2)
    with server(str(path), {}, "--nowebui", "--no-speculation") as url:
        for turn in range(ROUNDS):
            prefill = complete(url, prose(turn, 800), 1)
            ours = prefill.prompt_tokens / (prefill.last - prefill.start), decode_speed(url, [prose(turn, 9)], TOKENS)
            rounds.append((*ours, *peer.call("speeds", [list(range(1, prefill.prompt_tokens + 1))], TOKENS)))
        [peak] = server_peaks()
    peer.close()
    cells = (median_ratio((each[column], each[column + 2]) for each in rounds) for column in (0, 1))
    print_row([path.stem, *cells, f"{peak / 1e9:.2f} GB"])


if __name__ == "__main__":
    print(f"{processor()}\n")
    print_header("Shape", "Prefill", "Decode", "Our peak memory")
    for size in sys.argv[2:] or SHAPES:
        compare(rwkv_checkpoint(Path(sys.argv[1]), size))
