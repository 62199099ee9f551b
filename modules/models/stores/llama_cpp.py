"""llama.cpp's cache. Older versions keep OWNER_REPOSITORY_FILE.gguf there, and newer ones use Hugging Face's layout."""

import os
from collections.abc import Iterator
from pathlib import Path

from platformdirs import user_cache_path

from modules.models.stores.entry import Entry
from modules.models.stores.folders import children
from modules.models.stores.hub_cache import cached_models
from modules.weights.checkpoints.local import is_model_file


def llama_cpp_models(repository: str | None = None) -> Iterator[Entry]:
    default = user_cache_path("llama.cpp", appauthor=False, opinion=False)
    cache = Path(os.environ.get("LLAMA_CACHE") or default).absolute()
    yield from cached_models(cache, "llama.cpp", repository)
    wanted = (repository or "").replace("/", "_").casefold()
    for path in children(cache):
        is_wanted = not wanted or f"{path.name.casefold()}_".startswith(f"{wanted}_")
        if is_wanted and is_model_file(path.name):
            yield Entry(path.name, path, "llama.cpp")
