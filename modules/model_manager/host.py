"""The server's model. It loads in the background, so that the page is up at once."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from modules.core.memory import give_back
from modules.errors import BusyError, ModelError, TokenloomError, UnavailableError, describe
from modules.model_manager.speedometer import Speedometer
from modules.models.model import Model
from modules.models.remote.address import is_url, public_name
from modules.weights.download.progress import Progress, Report

logger = logging.getLogger(__name__)

_CHECK_SECONDS: Final = 0.1
_LOG_SECONDS: Final = 5
_RETRY_SECONDS: Final = 2


LoadModel = Callable[[str, Report], Model]


class Switch(threading.Thread):
    """A change of model, under way in the background."""

    failure: str | None = None
    """Why the model that was asked for did not load."""


class ModelHost:
    """Holds the server's model, and switches it in the background."""

    def __init__(self, name: str, load: LoadModel) -> None:
        self.name = name
        self.progress = Progress("loading")
        self.model: Model | None = None
        self.error: str | None = None
        self.speed = Speedometer()
        self.loads = 0
        """Counts the models that have loaded, so that a watcher can tell a reload."""
        self.switches = 0
        """Counts the switches that have begun, so that a client can say which one it knows of."""
        self._load = load
        self._settled = threading.Event()
        self._lock = threading.RLock()
        self._latest: Switch | None = None
        self._cancelled = False
        self._logged_at = -float("inf")

    def start(self) -> None:
        name, first = self.name, self.start_switch(self.name)
        if is_url(name):
            threading.Thread(target=self._keep_trying, args=(name, first), name="loader", daemon=True).start()

    def switch(self, name: str | None, load: LoadModel | None = None, or_back: bool = False) -> str | None:
        """Unload, which ends running replies, and load another model if one is named. Returns why that failed.

        After a failure, `or_back` loads the old model again. Otherwise there is none, and `error` says why.
        """
        (switch := self.start_switch(name, load, or_back)).join()
        return switch.failure

    def start_switch(self, name: str | None, load: LoadModel | None = None, or_back: bool = False) -> Switch:
        """Begin a `switch`, and return at once."""
        with self._lock:
            if self.is_loading:
                raise BusyError("A model is being loaded. Try again when it is ready.")
            if name:
                self._settled.clear()
            else:
                self._settled.set()
            leaving, back_to = [self.model], self.name if or_back and self.model else ""
            self.model, self.error, self.name = None, None if name else "No model is loaded.", name or ""
            self.progress, self.speed, self._cancelled = Progress("loading"), Speedometer(), False
            earlier = self._latest

            def run() -> None:
                self._free(earlier, leaving)
                if name:
                    self._open(switch, load or self._load, back_to)

            switch = self._latest = Switch(target=run, name="loader", daemon=True)
            self.switches += 1
            switch.start()
            return switch

    def dismiss_failure(self, name: str) -> None:
        """Stop saying that this model did not load, because the cause may be gone."""
        with self._lock:
            if self.error and self.name == name:
                self.start_switch(None)

    def cancel_download(self) -> None:
        self._cancelled = self.progress.stage == "downloading"

    def wait(self, given_up: threading.Event) -> Model | None:
        """Return the model once it is ready, or None if the caller gives up first."""
        while not self._settled.wait(_CHECK_SECONDS):
            if given_up.is_set():
                return None
        if (model := self.model) is None:
            raise UnavailableError(self.error or "The model is being switched. Try again.")
        return model

    def close(self) -> None:
        model, self.model = self.model, None
        if model:
            model.close()

    def _free(self, earlier: Switch | None, leaving: list[Model | None]) -> None:
        """Close the old model. It comes in a list that is then emptied, so that no reference keeps its memory."""
        if earlier:  # an unload may still be under way
            earlier.join()
        if leaving[0]:
            try:
                leaving[0].close()
            except Exception:
                logger.exception("The model did not close properly.")
            leaving.clear()
            give_back()

    def _open(self, switch: Switch, load: LoadModel, back_to: str) -> None:
        model, error = self._attempt(load)
        switch.failure = error
        if error and back_to:
            self.name, self._cancelled = back_to, False
            model, error = self._attempt(self._load)
        self._settle(model, error)

    def _attempt(self, load: LoadModel) -> tuple[Model | None, str | None]:
        try:
            return load(self.name, self._report), None
        except Exception as error:
            logger.error("%s", failure := describe(error), exc_info=not isinstance(error, TokenloomError))
        give_back()  # a failed load may have allocated most of the weights
        return None, failure

    def _settle(self, model: Model | None, error: str | None) -> None:
        """Publish a load's outcome atomically, so that whoever sees it can switch again."""
        with self._lock:
            if model:
                self.loads += 1
            self.model, self.error = model, error
            self._settled.set()
        if model:
            logger.info("%s is ready: %s.", model.name, model.description)

    def _keep_trying(self, name: str, first: Switch) -> None:
        """Retry the first load until it works or another is asked for. A remote server may start later than we do."""
        first.join()
        while first.failure:
            time.sleep(_RETRY_SECONDS)
            if self._latest is not first:
                return
            with suppress(TokenloomError):
                model = self._load(name, lambda _: None)
                with self._lock:
                    if self._latest is first:
                        self._settle(model, None)
                        return
                model.close()
                return

    def _report(self, progress: Progress) -> None:
        if self._cancelled and progress.stage == "downloading":
            raise ModelError("its download was cancelled. Load it again to resume.")
        self.progress = progress
        if progress.stage == "loading" or time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s: %s", self.shown_name, progress)

    async def is_unreachable(self) -> bool:
        """Whether its server has stopped answering."""
        return (model := self.model) is not None and not await asyncio.to_thread(model.is_reachable)

    @property
    def is_loading(self) -> bool:
        return self._latest is not None and not self._settled.is_set()

    @property
    def shown_name(self) -> str:
        return public_name(self.name)
