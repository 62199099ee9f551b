"""The tuned forwards on a GPU, beside transformers and the `rwkv` package: python -m benchmarks.gpu FOLDER [SHAPE ...]

The weights are random, of real shapes, and are written to FOLDER. So it needs no network, and speculation is off.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.against_rwkv import Package
from benchmarks.common import Side, print_header, print_row
from benchmarks.random_models import LLAMAS, llama_checkpoint, rwkv_checkpoint
from modules.loader import load_model
from modules.text_generation import generate_reply
from modules.weights.checkpoints.sizes import size_on_disk

ROUNDS, PROMPT, TOKENS = 3, 512, 128
SHAPES = (*LLAMAS, "2.9B")

Prompts = list[list[int]]
Speeds = tuple[float, float]


class Ours:
    def __init__(self, path: Path, weights: str) -> None:
        self._model = load_model(path, no_speculation=True, weights=weights, cache_size=6)
        if "forward on the GPU" not in self._model.description:
            raise SystemExit(self._model.description)

    def speeds(self, prompts: Prompts, tokens: int) -> Speeds:
        """Return the prefill speed, and the decode speed from when every request has its first token."""
        start = time.perf_counter()
        counts: dict[int, int] = {}
        for reply in generate_reply(self._model, prompts, max_new_tokens=tokens, temperature=0.7, ban_eos_token=True):
            if reply.index not in counts:
                prefilled, early = time.perf_counter(), sum(counts.values()) + reply.completion_tokens
            counts[reply.index] = reply.completion_tokens
        decoded = sum(counts.values()) - early
        return sum(map(len, prompts)) / (prefilled - start), decoded / (time.perf_counter() - prefilled)


class Transformers:
    def __init__(self, path: Path, device: str) -> None:
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(path, device_map=device, use_kernels=False)

    def speeds(self, prompts: Prompts, tokens: int) -> Speeds:
        seconds, ids = [], torch.tensor(prompts, device=self._model.device)
        for count in (1, tokens + 1):
            start = time.perf_counter()
            self._model.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False).tolist()
            seconds.append(time.perf_counter() - start)
        return ids.numel() / seconds[0], tokens / (seconds[1] - seconds[0])


def bandwidth() -> float:
    """Return the memory's bytes a second, by the card's data sheet."""
    card = torch.cuda.get_device_properties(0)
    return float(2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8)


def measure(sides: Sequence[tuple[Side, int]]) -> list[list[float]]:
    """Time each side with its number of requests. The first two rounds compile kernels and record graphs."""
    random, rounds = np.random.default_rng(0), []
    for _ in range(2 + ROUNDS):
        prompts = ((side, random.integers(3, 250, (count, PROMPT)).tolist()) for side, count in sides)
        rounds.append([side.call("speeds", own, TOKENS) for side, own in prompts])
    return [[median(kind) for kind in zip(*side, strict=True)] for side in zip(*rounds[2:], strict=True)]


def compare(folder: Path, shape: str) -> None:
    path = (llama_checkpoint if shape in LLAMAS else rwkv_checkpoint)(folder, shape)
    ours = Side(Ours, path, "exact")
    sides: dict[str, Any] = {"ours": (ours, 1)}
    if shape in LLAMAS:
        sides["transformers"] = (Side(Transformers, path, "cuda"), 1)
        sides |= {"ours, int8": (Side(Ours, path, "int8"), 1), "ours, 32 requests": (ours, 32)}
    else:
        sides["rwkv package"] = (Side(Package, path, "cuda fp16"), 1)
    speeds = measure(list(sides.values()))
    for name, own in zip(sides, speeds, strict=True):
        print_row(
            [shape, name, *(f"{each:.0f} ({each / base:.2f}×)" for each, base in zip(own, speeds[0], strict=True))]
        )
    if shape == "8B":
        read = size_on_disk(path) - 2 * 128256 * LLAMAS[shape][0]  # of the embedding, only one row is read
        print_row([shape, "share of the memory's bandwidth", "", f"{speeds[0][1] * read / bandwidth():.0%}"])
    for side, _ in sides.values():
        side.close()


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}\n")
    print_header("Shape", "Side", "Prefill, tokens/s", "Decode, tokens/s")
    for name in sys.argv[2:] or SHAPES:
        compare(Path(sys.argv[1]), name)
