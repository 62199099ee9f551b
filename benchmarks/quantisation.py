"""How far our next-token probabilities and llama.cpp's are from exact ones, as the mean KL divergence.

python -m benchmarks.quantisation LLAMA_CPP WORK_FOLDER [SIZE:TYPE ...]

A block type is compared with the same file, unpacked to float32. `--weights` is compared with the 16-bit model.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from benchmarks.common import print_header, print_row
from benchmarks.peer import Peer
from modules.app.bench import prose
from modules.backends.architectures.decoder import Decoder
from modules.backends.architectures.registry import FAMILIES
from modules.backends.contract import Backend, BatchItem, Logits
from modules.backends.gguf_loading import load_gguf
from modules.backends.packer import Packer
from modules.backends.tuned import TunedBackend
from modules.core.load_options import LoadOptions
from modules.engine.logprobs import log_softmax
from modules.kernels.cpu.ops import CpuOps
from modules.kernels.formats.blocks import Part, dense
from modules.kernels.formats.registry import BLOCK_FORMATS
from modules.weights.gguf.checkpoint import GgufCheckpoint
from modules.weights.gguf.file import GgufFile

WINDOW: Final = 256  # llama-perplexity scores the second half of each
WINDOWS: Final = {"135M": 12, "360M": 12, "1.7B": 6}
LEAST_LOGPROB: Final = -14  # llama-perplexity saves nothing that is 16 below the highest
PEERS_OF_WEIGHTS: Final = {"int8": "Q8_0", "int5": "Q5_0", "int4": "Q4_0"}
INT8_CACHE: Final = "int8-cache"
CASES: Final = [
    # Only the 1.7B's width is a multiple of 256.
    *(f"{'1.7B' if each.block_columns == 256 else '360M'}:Q8_0+{each.name}" for each in BLOCK_FORMATS.values()),
    "1.7B:Q4_K_M",
    *(f"360M:{kind}" for kind in ("F16", "BF16", *PEERS_OF_WEIGHTS)),
    *(f"{size}:{INT8_CACHE}" for size in ("360M", "1.7B")),
]


class Unpacked(GgufCheckpoint):
    def _read(self, name: str) -> Part:
        return dense(super()._read(name)).float()


def theirs(peer: Peer, path: Path, windows: int, *flags: str) -> tuple[list[list[int]], Logits]:
    """Return the windows of tokens that llama.cpp scored, and its log-probabilities."""
    with TemporaryDirectory() as folder:
        (text := Path(folder) / "text").write_text(prose(7, 30_000))
        saved = Path(folder) / "logits"
        peer.run(
            "llama-perplexity",
            "-m",
            path,
            "-f",
            text,
            "-c",
            WINDOW,
            "--chunks",
            windows,
            "--save-all-logits",
            saved,
            *flags,
        )
        words = np.fromfile(saved, np.int32, offset=len("_logits_"))
    tokens, rows = np.split(words[3:], [windows * WINDOW])
    rows = rows.reshape(windows * (WINDOW // 2 - 1), -1)
    scales, floors = rows[:, :2].view(np.float32).T[..., None]
    return tokens.reshape(windows, -1).tolist(), rows[:, 2:].view(np.uint16)[:, : words[1]] * scales + floors


def logprobs(backend: Backend, windows: list[list[int]]) -> Logits:
    results = (backend.forward([BatchItem(backend.open(), tokens, WINDOW // 2)])[0] for tokens in windows)
    return np.array([log_softmax(row) for logits in results for row in logits[:-1]])


def unpacked(path: Path) -> Backend:
    checkpoint = Unpacked(GgufFile(path))
    network = Decoder(FAMILIES[checkpoint.config.model_type], checkpoint, Packer(CpuOps(), "exact", [path]))
    return TunedBackend(network, checkpoint.count, "float32", LoadOptions(cpu=True, no_speculation=True))


def divergence(true: Logits, near: Logits) -> float:
    """Return the mean KL divergence, in the form that also holds for a part of each distribution."""
    counted = true > LEAST_LOGPROB
    gaps: NDArray[np.float64] = near[counted].astype(np.float64) - true[counted]
    return float((np.exp(true[counted]) * (np.expm1(gaps) - gaps)).sum() / len(true))


def compare(peer: Peer, size: str, kind: str) -> None:
    options: dict[str, Any] = {"weights": kind} if kind in PEERS_OF_WEIGHTS else {}
    if kind == INT8_CACHE:
        options, path = {"cache_type": "int8"}, peer.gguf(size, "F16")
        windows, peers = theirs(peer, path, WINDOWS[size], "--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
    else:
        path = peer.gguf(size, "F16" if options else kind)
        windows, peers = theirs(peer, peer.gguf(size, PEERS_OF_WEIGHTS.get(kind, kind)), WINDOWS[size])
    true = logprobs(unpacked(path), windows)
    own = logprobs(load_gguf(path, LoadOptions(cpu=True, no_speculation=True, **options))[0], windows)
    print_row([size, kind.rpartition("+")[2], *(f"{divergence(true, near):.5f}" for near in (own, peers))])


if __name__ == "__main__":
    print_header("SmolLM2", "Type", "Ours", "llama.cpp")
    for case in sys.argv[3:] or CASES:
        compare(Peer(Path(sys.argv[1]), Path(sys.argv[2])), *case.split(":"))
