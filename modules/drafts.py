"""Which small model drafts for which large one: those that are known, and what the user chose."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from modules.loader import DraftError, find_local
from modules.model import AnyModel
from modules.store import StorageError, Store

logger = logging.getLogger(__name__)

_FAMILIES: Final = {
    r"SmolLM2-1\.7B(-Instruct)?": r"HuggingFaceTB/SmolLM2-135M\1",
    r"Qwen2\.5(-Coder)?-(?:3|7|14|32|72)B(-Instruct)?": r"Qwen/Qwen2.5\1-0.5B\2",
    r"Qwen3-(?:4|8|14|32)B(-Base)?": r"Qwen/Qwen3-0.6B\1",
    r"(?:Meta-)?Llama-3\.[13]-(?:8|70)B(-Instruct)?": r"meta-llama/Llama-3.2-1B\1",
}


def advice(name: str, model: AnyModel) -> str | None:
    """For a model that was loaded without a draft."""
    for family, draft in _FAMILIES.items():
        if model.description.startswith("tuned") and (match := re.fullmatch(family, Path(name).name, re.IGNORECASE)):
            return f"A small model can guess for this one. For more speed, add --draft-model {match.expand(draft)}"
    return None


class Drafts:
    def __init__(self, store: Store, model_dir: Path, first_model: str, flag: str | None) -> None:
        """The flag is about the model that the server starts with, and not about those that it switches to."""
        self._store, self._model_dir = store, model_dir
        self._asked = {self._key(first_model): flag} if flag else {}

    def load(self, name: str, load: Callable[[str | None], AnyModel]) -> AnyModel:
        """`load` takes the draft."""
        key = self._key(name)
        if asked := self._asked.get(key):
            draft = None if asked.lower() == "none" else str(find_local(asked, self._model_dir) or asked)
            model = load(draft)
            with suppress(StorageError):
                self._store.prefer(key, draft or "")
            return model
        draft = self._store.preference(key)
        try:
            model = load(draft or None)
        except DraftError as error:  # one that was chosen long ago must not keep the model from loading
            logger.warning("%s Going on without it.", error)
            return load(None)
        if draft is None and (hint := advice(name, model)):
            logger.info("%s", hint)
        return model

    def _key(self, name: str) -> str:
        return f"draft of {find_local(name, self._model_dir) or name}"
