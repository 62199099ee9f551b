"""Names such as OWNER/REPOSITORY:Q4_K_M, and which of a repository's GGUF files they mean."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Final

from modules.core.memory import main_memory
from modules.weights.checkpoints.local import suffix_of

_FLOATS: Final = r"(?<![a-z0-9])(bf|fp?)(16|32)(?![a-z0-9])"
_SHARE_OF_MEMORY: Final = 0.75  # the rest is for the KV cache and a draft model


def split_tag(name: str) -> tuple[str, str]:
    """Split `OWNER/REPOSITORY:Q4_K_M` at its colon. `latest` is the same as no tag."""
    untagged, _, tag = name.partition(":")
    return untagged, "" if tag.lower() == "latest" else tag


def repository_of(name: str) -> str:
    """Return the repository that a Hub name is in, without its file or tag."""
    return "/".join(split_tag(name)[0].split("/")[:2])


def choose_gguf(sizes: Mapping[str, int], tag: str, repository: str = "") -> str | None:
    """Return the GGUF that a tag names, or with no tag the best that fits. `sizes` has a repository's models.

    The best is the largest that is quantised, as 8 bits are as good as 16, and twice as fast.
    """
    names = sorted((name for name in sizes if suffix_of(name) == ".gguf"), key=len)
    own = {name: re.sub(f"^{re.escape(repository)}/", "", name, flags=re.IGNORECASE) for name in names}
    if tag:
        return next((name for name in names if re.search(rf"(?i)(^|[-._/]){re.escape(tag)}([-.]|$)", own[name])), None)
    memory = main_memory()
    room = (memory.free + memory.ours) * _SHARE_OF_MEMORY  # the loaded model makes way for it
    if fitting := [name for name in names if sizes[name] <= room]:
        quantised = [name for name in fitting if not re.search(_FLOATS, PurePosixPath(name).name.lower())]
        return max(quantised, key=sizes.__getitem__) if quantised else min(fitting, key=sizes.__getitem__)
    return min(names, key=sizes.__getitem__, default=None)
