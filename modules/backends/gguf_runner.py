"""Choose what runs a GGUF file: our own kernels, or llama-server."""

import shutil
from pathlib import Path

from modules.core.load_options import LoadOptions


def llama_server_for(path: Path, options: LoadOptions) -> str | None:
    """Return the path of llama-server if it is to run this model, and None if our engine is."""
    return shutil.which("llama-server") if path.suffix == ".gguf" and not options.general_path else None
