"""How far quantised weights move the next token's probabilities, beside llama.cpp's Q8_0 and Q4_0.

python -m benchmarks.quantisation LLAMA_CPP_PROGRAMS WORK_FOLDER [135M] [360M] [1.7B]
"""

import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.common import MODELS, print_header, print_row
from benchmarks.peer import Peer
from modules.app.bench import prose
from modules.backends.contract import BatchItem, Logits
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.engine.logprobs import log_softmax
from modules.weights.download.hub import fetch_model

WINDOW = 256  # as in llama-perplexity, the second half of each is scored
WINDOWS = {"135M": 12, "360M": 6, "1.7B": 4}
TEXT = prose(7, 30_000)


def our_logprobs(size: str, weights: Any) -> list[Logits]:
    options = LoadOptions(cpu=True, weights=weights, no_speculation=True)
    backend, tokenizer = load_transformers(fetch_model(MODELS[size], lambda _: None), options)
    windows = np.reshape(tokenizer.encode(TEXT)[: WINDOW * WINDOWS[size]], (-1, WINDOW)).tolist()
    results = (backend.forward([BatchItem(backend.open(), tokens, WINDOW // 2)])[0] for tokens in windows)
    return [log_softmax(row) for logits in results for row in logits[:-1]]


def ours(size: str) -> list[float]:
    exact = our_logprobs(size, "exact")
    pairs = (zip(exact, our_logprobs(size, weights), strict=True) for weights in ("int8", "int4"))
    return [float(np.mean([np.sum(np.exp(true) * (true - near)) for true, near in rows])) for rows in pairs]


def theirs(peer: Peer, size: str) -> list[float]:
    with TemporaryDirectory() as folder:
        (text := Path(folder) / "text").write_text(TEXT)
        flags = ["-c", WINDOW, "--chunks", WINDOWS[size], "--kl-divergence-base", Path(folder) / "logits"]
        peer.run("llama-perplexity", "-m", peer.gguf(size, "F16"), "-f", text, *flags)
        logs = [
            peer.run("llama-perplexity", "-m", peer.gguf(size, k), "--kl-divergence", *flags) for k in ("Q8_0", "Q4_0")
        ]
    return [float(re.findall(r"Mean\s+KLD:\s+(\S+)", log)[0]) for log in logs]


if __name__ == "__main__":
    peer = Peer(Path(sys.argv[1]), Path(sys.argv[2]))
    print_header("SmolLM2", "int8", "Q8_0", "int4", "Q4_0")
    for size in sys.argv[3:] or MODELS:
        print_row(
            [size, *(f"{loss:.4f}" for pair in zip(ours(size), theirs(peer, size), strict=True) for loss in pair)]
        )
