"""Load each model with its own options. A flag beats what the page remembered, which beats the defaults."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from modules.backends.loading import DraftError
from modules.core.load_options import DEFAULT_MODEL
from modules.loader import check_model, load_model
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.drafts import advice
from modules.model_manager.options import OFFERED, ModelOptions
from modules.models.model import Model
from modules.storage.database import StorageError, Store
from modules.weights.download.progress import Report

logger = logging.getLogger(__name__)

_FLAGS_ONLY: Final = ("extra_flags", "rwkv_state")
_INHERITED: Final = ("weights", "cache_type", "ctx_size", "no_speculation", "gpu_layers", "rwkv_strategy")


class Launcher:
    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        state_dir: Path | None = None,
        first: str = "",
        flags: Mapping[str, Any] | None = None,
    ) -> None:
        """Flags about one model are for the `first`. So its key, for one, never goes to another server."""
        self._store, self.catalogue, self._state_dir = store, catalogue, state_dir
        self._first, flags = first and catalogue.identity(first), flags or {}
        self._flags = {name: flags[name] for name in (*ModelOptions.model_fields, *_FLAGS_ONLY) if name in flags}
        self.machine = {name: value for name, value in flags.items() if name not in self._flags}
        self._used: dict[str, dict[str, Any]] = {}  # keys are kept here, and never on disk
        self.last: str | None = store.preference("model") or None
        """The latest that loaded."""

    def options(self, name: str) -> dict[str, Any]:
        """What the model would be loaded with."""
        identity = self.catalogue.identity(name)
        if identity in self._used:
            return self._used[identity]
        remembered: dict[str, Any] | None = self._remembered().get(identity)
        if identity == self._first:
            return (remembered or {}) | self._flags
        offered = OFFERED[self.catalogue.kind(name)]
        inherited = {
            option: value for option, value in self._flags.items() if option in _INHERITED and option in offered
        }
        return inherited | (remembered or {})

    def load(self, name: str, report: Report, changes: Mapping[str, Any] | None = None) -> Model:
        """`changes` to its options are remembered once it has loaded, so a failure leaves the way back open."""
        identity, changes = self.catalogue.identity(name), dict(changes or {})
        if identity == self._first and identity not in self._used and "draft_model" in self._flags:
            changes = {"draft_model": self._flags["draft_model"]} | changes  # the one flag that is remembered
        if draft := changes.get("draft_model"):
            changes["draft_model"] = None if draft.lower() == "none" else self.catalogue.identity(draft)
        options = self.options(name) | changes
        try:
            model = self._open(name, report, options)
        except DraftError as error:  # one that was chosen long ago must not keep the model from loading
            if "draft_model" in changes:
                raise
            logger.warning("%s Going on without it.", error)
            options["draft_model"] = None
            model = self._open(name, report, options)
        if "draft_model" not in options and (hint := advice(name, model)):
            logger.info("%s", hint)
        self._used[identity], self.last = options, name
        self._remember(identity, {option: value for option, value in changes.items() if option != "remote_key"})
        return model

    def check(self, name: str) -> None:
        """Raise what can be told without loading it, and so while another model still runs."""
        check_model(name, model_dir=self.catalogue.model_dir, **self.machine | self.options(name))

    def known(self) -> list[str]:
        """Every model that has loaded before, wherever it is."""
        return list(self._remembered())

    def forget(self, name: str) -> None:
        """Remove it from all that is remembered, so that nothing loads or downloads it unasked."""
        self._forget(self.catalogue.identity(name))

    def delete(self, name: str) -> None:
        """Delete a model or an adapter that was downloaded, and forget it."""
        identity = self.catalogue.identity(name)  # a file has it only while it is there
        self.catalogue.delete(name)
        self._forget(identity)

    def _forget(self, identity: str) -> None:
        with self._store.transaction():
            self._used = _without(identity, self._used)
            self._store.prefer("models", _without(identity, self._remembered()))
            if self._store.preference("model", DEFAULT_MODEL) == identity:
                self._store.prefer("model", "")
                self.last = None

    def _open(self, name: str, report: Report, options: Mapping[str, Any]) -> Model:
        folders = {"model_dir": self.catalogue.model_dir, "lora_dir": self.catalogue.lora_dir}
        return load_model(name, report=report, state_dir=self._state_dir, **folders | self.machine | {**options})

    def _remembered(self) -> dict[str, dict[str, Any]]:
        return dict(self._store.preference("models", {}))

    def _remember(self, identity: str, changes: dict[str, Any]) -> None:
        with suppress(StorageError), self._store.transaction():  # on a full disk, the model still runs
            remembered = self._remembered()
            self._store.prefer("models", remembered | {identity: remembered.get(identity, {}) | changes})
            self._store.prefer("model", identity)


def _without(identity: str, models: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The other models' options, with it neither as a draft nor as an adapter."""
    others = {key: dict(options) for key, options in models.items() if key != identity}
    for options in others.values():
        if options.get("draft_model") == identity:
            options["draft_model"] = None
        if identity in options.get("lora", ()):
            options["lora"] = [name for name in options["lora"] if name != identity]
    return others
