"""What does not shrink with faster memory: a token of a model with almost no width, serial work, and loading.

python -m benchmarks.fixed_costs LLAMA_CPP WORK_FOLDER
"""

import sys
import time
from pathlib import Path
from statistics import median
from timeit import repeat
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.against_llama_cpp import CHATML
from benchmarks.clients import complete, decode_speed
from benchmarks.common import MODELS, print_header, print_row, server, server_peaks
from benchmarks.peer import Peer
from modules.app.bench import PROSE_TASKS, processor
from modules.backends.contract import BatchItem
from modules.backends.gguf_loading import load_gguf
from modules.core.load_options import LoadOptions
from modules.kernels.cpu import steps, tape
from modules.kernels.cpu.matmul import PanelMatrix

THIN = {"num_hidden_layers": 32, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}


def thin_token(peer: Peer, folder: Path) -> list[str]:
    """Time a token through HTTP, with SmolLM2's vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained(MODELS["135M"])
    tokenizer.save_pretrained(folder / "thin")
    LlamaForCausalLM(LlamaConfig.from_dict(THIN | {"vocab_size": len(tokenizer)})).save_pretrained(folder / "thin")
    with (
        server(str(peer.gguf("thin", "Q4_0")), {}, "--nowebui", "--no-speculation") as ours,
        peer.server("thin", "Q4_0") as theirs,
    ):
        rounds = [[1e3 / decode_speed(url, [f"Round {turn}"], 128) for url in (ours, theirs)] for turn in range(15)]
    return [f"{median(side):.2f} ms" for side in zip(*rounds, strict=True)]


def serial_share(path: Path) -> float:
    """Return the share of a decode pass that is spent outside its parallel region."""
    backend, _ = load_gguf(path, LoadOptions(cpu=True, no_speculation=True))
    cache, shares, parallel, run_steps = backend.open(), [], [], steps.run_steps

    def timed(*arguments: object) -> object:
        start, result = time.perf_counter(), run_steps(*arguments)
        parallel.append(time.perf_counter() - start)
        return result

    with patch.object(tape, "run_steps", timed):
        for token in range(1000, 1100):
            start = time.perf_counter()
            backend.forward([BatchItem(cache, [token], logit_rows=1)])
            shares.append(1 - parallel[-1] / (time.perf_counter() - start))
    return median(shares)


def first_answer(peer: Peer, kind: str) -> list[str]:
    """Time the first token, with the page and the default draft model, from the second start on."""
    path = str(peer.gguf("1.7B", kind))
    rounds: list[list[float]] = [[] for _ in range(4)]
    for seconds in rounds:
        for starting in (server(path, {}), peer.server("1.7B", kind)):
            start = time.perf_counter()
            with starting as url:
                seconds.append(complete(url, "Hello", 2).first - start)
    return [f"{median(side):.1f} s" for side in zip(*rounds[1:], strict=True)]


def extra_memory(path: Path) -> int:
    """Return the peak memory of a server with the page and the draft model, beyond the file, after a short reply."""
    with server(str(path), {}) as url:
        complete(url, "Once upon a time", 48)
        return server_peaks()[0] - path.stat().st_size


def share_of_memory_limit(path: Path) -> float:
    """Return how fast decoding without speculation reads the file through HTTP, over how fast memory can be read."""
    table, row, shares = PanelMatrix.of([torch.ones(1 << 16, 1 << 12)]), np.ones((1, 1 << 12), np.float32), []
    with server(str(path), {}, "--nowebui", "--no-speculation") as url:
        for task in PROSE_TASKS:
            limit = table.panels.nbytes / median(repeat(lambda: table.multiply(row), number=1, repeat=15))
            shares.append(decode_speed(url, [CHATML.format(task)], 32) * path.stat().st_size / limit)
    return median(shares)


def main(source: Path, folder: Path) -> None:
    peer = Peer(source, folder)
    path = peer.gguf("1.7B", "Q4_K_M")
    rows = [
        ["A token of 32 layers of width 64", *thin_token(peer, folder)],
        ["From the command to the first token, 1.7B Q8_0 (1.8 GB)", *first_answer(peer, "Q8_0")],
        ["Peak memory beyond the 1.7B Q4_K_M file, with the draft model", f"{extra_memory(path) / 1e9:.2f} GB", ""],
        ["Share of its pass that runs on one thread", f"{serial_share(path):.1%}", ""],
    ]
    for kind in ("Q4_K_M", "Q8_0", "F16"):
        share = share_of_memory_limit(peer.gguf("1.7B", kind))
        rows.append([f"Share of the memory limit without speculation, 1.7B {kind}", f"{share:.0%}", ""])
    print(f"{processor()}\n")
    print_header("Measure", "Ours", "llama.cpp")
    for row in rows:
        print_row(row)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
