"""Choose the options that the server loads each model with, from its flags and from what is remembered."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from modules.backends.load_errors import DraftError
from modules.core.load_option_types import Scope
from modules.core.load_options import OPTIONS, LoadOptions
from modules.loader import check_model, open_model
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.options import OptionValues, parse_model_options
from modules.model_manager.remembered import RememberedModels, without_model
from modules.models.drafts.choice import AUTOMATIC, NO_DRAFT
from modules.models.model import Model
from modules.storage.database import Store
from modules.weights.download.progress import Report

logger = logging.getLogger(__name__)


class Launcher:
    """Loads models by name. Each option's `scope` says which models its flag reaches."""

    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        state_dir: Path | None = None,
        first: str = "",
        flags: Mapping[str, object] | None = None,
    ) -> None:
        self.catalogue, self._state_dir, self._remembered = catalogue, state_dir, RememberedModels(store)
        self._first, self._flags = first, flags or {}
        folders = {"model_dir": catalogue.model_dir, "lora_dir": catalogue.lora_dir}
        self.server_options = LoadOptions.parse(self._flags_in("server") | folders)
        """The options that every model gets."""
        self._used: dict[str, OptionValues] = {}  # each model's since the start, with the secrets that are never stored
        self.last = self._remembered.last
        """The latest model that loaded."""

    def options(self, name: str) -> LoadOptions:
        """Return what the model would be loaded with."""
        return self._with_server_options(self._own_options(name))

    def load(self, name: str, report: Report, changes: Mapping[str, object] | None = None) -> Model:
        """Load a model. `changes` to its options are remembered only if it loads, so the old ones survive a failure."""
        changed = self._parse_changes(name, changes or {})
        own = self._own_options(name) | changed
        try:
            model = open_model(name, self._with_server_options(own), report, self._state_dir)
        except DraftError as error:  # a remembered draft model that has gone must not keep the model from loading
            if "draft_model" in changed:
                raise
            logger.warning("Loading %s: %s Going on without it.", name, error.__cause__)
            own["draft_model"] = None
            model = open_model(name, self._with_server_options(own), report, self._state_dir)
        identity = self.catalogue.identity(name)  # only now, as a tag names a file once that is downloaded
        self._used[identity], self.last = own, name
        self._remembered.remember(identity, changed)
        return model

    def check(self, name: str, changes: Mapping[str, object] | None = None) -> None:
        """Raise the errors that can be found without loading a model, and so while another still runs."""
        check_model(name, replace(self.options(name), **self._parse_changes(name, changes or {})))

    def known(self) -> list[str]:
        """Return every model that has loaded before, wherever it is."""
        return list(self._remembered.options)

    def forget(self, name: str) -> None:
        """Remove a model from all that is remembered, so that nothing loads or downloads it unasked."""
        self._forget(self.catalogue.identity(name))

    def delete(self, name: str) -> None:
        """Delete a model or an adapter that was downloaded, and forget it."""
        identity = self.catalogue.identity(name)  # first, because a deleted file's name no longer resolves
        self.catalogue.delete(name)
        self._forget(identity)

    def _forget(self, identity: str) -> None:
        if self._remembered.last == identity:
            self.last = None
        self._remembered.forget(identity)
        self._used = without_model(identity, self._used)

    def _own_options(self, name: str) -> OptionValues:
        """Return a model's own options. For the first model a flag beats what is remembered; later it is a default."""
        identity = self.catalogue.identity(name)
        if identity in self._used:
            return self._used[identity]
        remembered = self._remembered.options.get(identity, {})
        if self._is_first(identity):
            return remembered | self._flags_in("inherited", "first")
        kind, inherited = self.catalogue.kind(name), self._flags_in("inherited")
        return {option: value for option, value in inherited.items() if kind in OPTIONS[option].kinds} | remembered

    def _parse_changes(self, name: str, changes: Mapping[str, object]) -> OptionValues:
        """Return the options to remember. `--draft-model` is the one flag among them."""
        identity = self.catalogue.identity(name)
        if self._is_first(identity) and identity not in self._used and "draft_model" in self._flags:
            changes = {"draft_model": self._flags["draft_model"], **changes}
        parsed = parse_model_options(changes)
        if draft := parsed.get("draft_model"):
            keywords = {NO_DRAFT: NO_DRAFT, AUTOMATIC: None}
            parsed["draft_model"] = keywords.get(draft.lower(), self.catalogue.identity(draft))
        return parsed

    def _is_first(self, identity: str) -> bool:
        return bool(self._first) and identity == self.catalogue.identity(self._first)

    def _flags_in(self, *scopes: Scope) -> OptionValues:
        return {name: value for name, value in self._flags.items() if OPTIONS[name].scope in scopes}

    def _with_server_options(self, own: OptionValues) -> LoadOptions:
        return replace(self.server_options, **own)
