"""Ollama's store: manifests/HOST/NAMESPACE/MODEL/TAG lists a model's layers, and each is a file in blobs/."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from modules.core.files import File, as_list, as_mapping, as_text
from modules.errors import InputError, ModelError, UnsupportedError
from modules.models.remote.address import is_url
from modules.models.stores.entry import Entry
from modules.models.stores.folders import descendants
from modules.weights.checkpoints.local import is_gguf

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_MEDIA_TYPE: Final = "application/vnd.ollama.image."
_SERVICE_STORE: Final = Path("/usr/share/ollama/.ollama/models")  # of the Linux installer's own user


def ollama_models(name: str | None = None) -> Iterator[Entry]:
    """Yield the GGUF models in the store, or those that a name such as `llama3.2:3b` means."""
    for store in _stores():
        for manifest in descendants(store / "manifests", *(_parse_name(name) if name else [None] * 4)):
            if entry := _read_manifest(store, manifest):
                yield entry


def _stores() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(given).absolute()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _parse_name(name: str) -> list[str | None]:
    """Return the host, namespace, model and tag, with Ollama's defaults."""
    *place, last = name.split("/", 2)
    model, _, tag = last.partition(":")
    host, namespace = [_HOST, _NAMESPACE][: 2 - len(place)] + place
    return [host, namespace, model, tag or _TAG]


def _shortest_name(manifest: Path) -> str | None:
    """Return the name that `ollama list` shows, or a longer one if that would be taken for a server's address."""
    host, namespace, model, tag = manifest.parts[-4:]
    implied = 0 if host != _HOST else 1 if namespace != _NAMESPACE else 2
    names = ("/".join([host, namespace, f"{model}:{tag}"][start:]) for start in range(implied, -1, -1))
    return next((name for name in names if not is_url(name)), None)


def _read_manifest(store: Path, manifest: Path) -> Entry | None:
    """Return a manifest's model. Cloud and MLX models have no layer of that kind."""
    try:
        layers = list(map(as_mapping, as_list(File("manifest.json", File.read(manifest).data).mapping().get("layers"))))
    except InputError:
        return None

    def blobs(kind: str) -> list[Path]:
        digests = (layer.get("digest") for layer in layers if layer.get("mediaType") == _MEDIA_TYPE + kind)
        valid = filter(None, (re.fullmatch("sha256[:-]([0-9a-fA-F]{64})", as_text(digest)) for digest in digests))
        return [store / "blobs" / f"sha256-{digest[1]}" for digest in valid]

    weights, name = blobs("model"), _shortest_name(manifest)
    if not (weights and name):
        return None
    problem = None
    if not is_gguf(weights[0]):
        problem = ModelError(f"its weights are missing from Ollama's store or unreadable. Run `ollama pull {name}`.")
    elif len(weights) > 1 or blobs("adapter"):
        problem = UnsupportedError("it has an adapter or several files of weights. Connect to Ollama as a server.")
    return Entry(name, weights[0], "Ollama", next(iter(blobs("template")), None), problem)
