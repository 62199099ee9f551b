"""The server's model. It loads in the background, so that the page is up at once."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from modules.errors import BusyError, TokenloomError, UnavailableError
from modules.hub import Progress, Report
from modules.model import AnyModel
from modules.remote.address import is_url, public_name

logger = logging.getLogger(__name__)

_CHECK_SECONDS: Final = 0.1
_LOG_SECONDS: Final = 5
_RETRY_SECONDS: Final = 2


class ModelHost:
    def __init__(self, name: str, load: Callable[[str, Report], AnyModel]) -> None:
        self.name = name
        self.progress = Progress("loading")
        self.model: AnyModel | None = None
        self.error: str | None = None
        self._load = load
        self._settled = threading.Event()
        self._switching = threading.Lock()
        self._logged_at = -float("inf")

    def start(self) -> None:
        threading.Thread(target=self._load_first, name="loader", daemon=True).start()

    def switch(self, name: str | None) -> None:
        """Unload, which cancels running replies, and load another model if one is named. A failure is in `error`."""
        if not self._switching.acquire(blocking=False):
            raise BusyError("A model is being loaded. Try again when it is ready.")
        try:
            self._settled.clear()
            self.close()
            self.name, self.progress = name or "", Progress("loading")
            self.error = None if name else "No model is loaded."
            if name:
                self._open(name)
        except TokenloomError as error:
            self.error = str(error)
            logger.error("%s", error)
        finally:
            self._settled.set()
            self._switching.release()

    def wait(self, given_up: threading.Event) -> AnyModel | None:
        """The model, once it is ready. None if the caller gives up first."""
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

    def _load_first(self) -> None:
        """A remote server may simply start later than we do."""
        self.switch(name := self.name)
        while is_url(name) and self.name == name and self.error:
            time.sleep(_RETRY_SECONDS)
            with self._switching, suppress(TokenloomError):
                if self.name == name:
                    self._open(name)

    def _open(self, name: str) -> None:
        model = self._load(name, self._report)
        self.model, self.error = model, None
        logger.info("%s is ready: %s.", model.name, model.description)

    def _report(self, progress: Progress) -> None:
        self.progress = progress
        if not progress.total or time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s: %s", self.shown_name, progress)

    @property
    def shown_name(self) -> str:
        return public_name(self.name)
