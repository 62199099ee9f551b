"""Choose what runs a GGUF file: a tuned forward, llama-server or transformers. None of this imports torch."""

import logging
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import Final, Literal, NamedTuple, Self

from modules.backends.load_errors import DraftError
from modules.core.load_options import OPTIONS, LoadOptions
from modules.core.memory import main_memory
from modules.errors import UnsupportedError
from modules.weights.checkpoints.local import is_gguf
from modules.weights.checkpoints.sizes import size_on_disk
from modules.weights.gguf import support
from modules.weights.gguf.file import GgufFile, can_dequantise
from modules.weights.gguf.header import file_label, shown
from modules.weights.tokenizers import gguf as tokenizer

logger = logging.getLogger(__name__)

_NAMES: Final = {"tuned": "Tokenloom's engine", "general": "transformers", "llama.cpp": "llama-server"}
_LLAMA_SERVER_OPTIONS: Final = ("gpu_layers", "extra_flags")
_TUNED_OPTIONS: Final = ("weights",)
_GPU_LINE: Final = re.compile(r"\([1-9]\d* MiB, \d+ MiB free\)$", re.MULTILINE)  # a BLAS library is listed with 0 MiB
_LISTING_SECONDS: Final = 60  # Metal may compile its shaders first


class GgufRunner(NamedTuple):
    """What runs a file, and why."""

    kind: Literal["tuned", "general", "llama.cpp", "none"]
    reason: str
    advice: str = ""
    """A sentence on how llama-server could run it instead."""

    def require(self) -> Self:
        """Raise if nothing can run the file."""
        if self.kind == "none":
            raise UnsupportedError(f"{self.reason}. {self.advice}".rstrip())
        return self

    def announce(self, path: Path, options: LoadOptions) -> None:
        """Log the choice and the options that it leaves unused, as the load begins. Raises if it cannot begin."""
        self.require()
        if self.kind == "llama.cpp" and options.draft_model and not options.no_speculation:
            raise DraftError(f"a draft model needs --loader tokenloom. llama-server runs this file: {self.reason}.")
        line = f"{_NAMES[self.kind]} runs {file_label(path)}: {self.reason}. {self.advice}".rstrip()
        unused = _given(options, _LLAMA_SERVER_OPTIONS) if self.kind != "llama.cpp" else []
        unused += _given(options, _TUNED_OPTIONS) if self.kind != "tuned" else []
        unused += _given(options, ("cache_type",)) if self.kind == "llama.cpp" else []
        if unused:
            logger.warning("%s It does not use %s.", line, " or ".join(unused))
        else:
            logger.info("%s", line)


def choose_runner(path: Path, options: LoadOptions) -> GgufRunner:
    """Return what runs a file. Raises a ModelError only if the file is damaged, or is not a model."""
    file = GgufFile(path)
    unreadable, untuned = _unreadable_reason(file), support.unsupported_reason(file)
    if program := allowed_llama_server(options):
        if reason := _asked_reason(options) or untuned or unreadable or _machine_reason(program, path, options):
            return GgufRunner("llama.cpp", reason)
    elif options.loader == "llama.cpp" and not options.general_path:
        return GgufRunner("none", "--loader llama.cpp needs llama.cpp's llama-server on PATH")
    if (options.general_path or untuned) and len(file.paths) > 1:
        unreadable = unreadable or f"{untuned or '--general-path is given'}, and transformers reads no split files"
    if unreadable:
        return GgufRunner("none", unreadable, f"llama.cpp's llama-server may run it: {_how_to_get_it(options)}.")
    if options.general_path:
        return GgufRunner("general", "--general-path asks for it")
    if untuned:
        gain = "may run it faster" if support.stays_packed(file) else "would not unpack its weights"
        advice = f"llama.cpp's llama-server {gain}: {_how_to_get_it(options)}."
        return GgufRunner("general", untuned, advice)
    if options.loader:
        return GgufRunner("tuned", "--loader asks for it")
    if options.cpu:
        return GgufRunner("tuned", "it is the default on a CPU")
    return GgufRunner(
        "tuned",
        "llama-server finds no GPU" if program else "it is the default unless a GPU build of llama-server is on PATH",
    )


def llama_server_for(path: Path, options: LoadOptions) -> str | None:
    """Return the path of llama-server if it is to run this model, and None if our engine is. Raises if neither can."""
    is_chosen = is_gguf(path) and choose_runner(path, options).require().kind == "llama.cpp"
    return allowed_llama_server(options) if is_chosen else None


def allowed_llama_server(options: LoadOptions) -> str | None:
    """Return the path of llama-server, if it is installed and no option rules it out."""
    return None if options.general_path or options.loader == "tokenloom" else shutil.which("llama-server")


def _unreadable_reason(file: GgufFile) -> str | None:
    """Return why neither a tuned forward nor transformers can run a file, or None."""
    for name, tensor in file.tensors.items():
        if not can_dequantise(tensor.type):
            kind = "an unknown type" if tensor.type is None else f"the type {tensor.type.name}"
            return f"the tensor {shown(name)} has {kind}, which Tokenloom cannot read"
    return tokenizer.unsupported_reason(file.metadata)


def _asked_reason(options: LoadOptions) -> str | None:
    flags = _given(options, ("loader", *_LLAMA_SERVER_OPTIONS))
    return f"{flags[0]} asks for it" if flags else None


def _machine_reason(program: str, path: Path, options: LoadOptions) -> str | None:
    if not options.cpu and _finds_gpu(program):
        return "it can use the GPU"
    return "the file is larger than the memory" if size_on_disk(path) > main_memory().total else None


@cache
def _finds_gpu(program: str) -> bool:
    """Ask llama-server, because its build decides which GPUs it can use, and torch's says nothing about that."""
    try:
        listed = subprocess.run(
            [program, "--list-devices"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LISTING_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return bool(_GPU_LINE.search(listed.stdout))


def _how_to_get_it(options: LoadOptions) -> str:
    if options.general_path or options.loader:
        return f"leave out {'--general-path' if options.general_path else '--loader'}"
    return "put llama-server on PATH"


def _given(options: LoadOptions, names: tuple[str, ...]) -> list[str]:
    return [OPTIONS[name].flag for name in names if getattr(options, name) != OPTIONS[name].default]
