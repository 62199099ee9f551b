"""What the server remembers of its models across restarts: the last one, and each one's options."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from modules.core.load_options import DEFAULT_MODEL, OPTIONS
from modules.errors import InputError
from modules.model_manager.options import OptionValues, parse_model_options
from modules.storage.database import StorageError, Store

logger = logging.getLogger(__name__)


class RememberedModels:
    """The `model` and `models` preferences. A model is named by its `ModelSource.identity`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        stored = store.preference("models", {})
        self.options: Mapping[str, OptionValues] = {model: _valid(model, values) for model, values in stored.items()}

    @property
    def last(self) -> str | None:
        return self._store.preference("model") or None

    def remember(self, model: str, changes: Mapping[str, object]) -> None:
        """Record that a model has loaded, with these changes to its options."""
        public = {name: value for name, value in changes.items() if not OPTIONS[name].is_secret}
        with suppress(StorageError), self._store.transaction():  # on a full disk, the model still runs
            self._save({**self.options, model: self.options.get(model, {}) | public})
            self._store.prefer("model", model)

    def forget(self, model: str) -> None:
        with self._store.transaction():
            self._save(without_model(model, self.options))
            if self._store.preference("model", DEFAULT_MODEL) == model:
                self._store.prefer("model", "")

    def _save(self, options: Mapping[str, OptionValues]) -> None:
        self._store.prefer("models", options)
        self.options = options


def without_model(model: str, options: Mapping[str, OptionValues]) -> dict[str, OptionValues]:
    """Return the other models' options, in which this one is no longer a draft model or an adapter."""
    others = {other: dict(values) for other, values in options.items() if other != model}
    for values in others.values():
        if values.get("draft_model") == model:
            values["draft_model"] = None
        if model in values.get("lora", ()):
            values["lora"] = tuple(name for name in values["lora"] if name != model)
    return others


def _valid(model: str, stored: Mapping[str, object]) -> OptionValues:
    """Parse stored options one by one, so that a bad one costs neither the others nor the server's start."""
    values: OptionValues = {}
    for name, value in stored.items():
        try:
            values |= parse_model_options({name: value})
        except InputError as error:
            logger.warning("Ignoring an option that was remembered for %s: %s", model, error)
    return values
