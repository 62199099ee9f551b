"""Tell a file of weights by its first bytes from what often takes its place: a web page, or a Git LFS pointer."""

import re
from pathlib import Path
from typing import Final

from modules.errors import ModelError
from modules.weights.checkpoints.local import files_of, is_gguf, suffix_of

SIGNATURE_BYTES: Final = 32
_PYTORCH: Final = ("PyTorch", rb"PK\x03\x04|\x80")  # a zip archive, or before version 1.6 a pickle
_FORMATS: Final = {
    ".gguf": ("GGUF", rb"GGUF"),
    ".safetensors": ("safetensors", rb".{4}\0{4}\{"),  # the length of its header, and the header
    ".pth": _PYTORCH,
    ".bin": _PYTORCH,
}


def require_signature(name: str, head: bytes) -> None:
    kind, signature = _FORMATS.get(suffix_of(name), ("", b""))
    if re.match(signature, head, re.DOTALL):
        return
    if head.startswith(b"version https://git-lfs"):
        cause = "only Git LFS's pointer to one. Run `git lfs pull` in its folder."
    elif re.match(rb"(\xef\xbb\xbf)?\s*<", head):
        cause = "a web page. Its link may need a login, or may have expired."
    else:
        cause = "damaged or incomplete."
    raise ModelError(f"{name} is not a {kind} file: it is {cause}")


def require_weights(path: Path) -> None:
    """Raise unless each file of a local model is there, and begins as its format does."""
    for part in files_of(path):
        if not part.is_file():
            raise ModelError(f"it is incomplete: {part.name} is missing.")
        with part.open("rb") as file:
            if suffix_of(part) == ".gguf" or not is_gguf(path):  # under another name, its magic has made it a GGUF
                require_signature(part.name, file.read(SIGNATURE_BYTES))
