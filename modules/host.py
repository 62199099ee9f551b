"""The server's model. It loads in the background, so that the page is up at once."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from modules.errors import ModelError, TokenloomError
from modules.hub import Progress, Report
from modules.model import Model

logger = logging.getLogger(__name__)

_CHECK_SECONDS: Final = 0.1
_LOG_SECONDS: Final = 5


class ModelHost:
    def __init__(self, name: str, load: Callable[[Report], Model]) -> None:
        self.name = name
        self.progress = Progress("loading")
        self.model: Model | None = None
        self.error: str | None = None
        self._settled = threading.Event()
        self._logged_at = -float("inf")
        self._thread = threading.Thread(target=self._load, args=(load,), name="loader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self, given_up: threading.Event) -> Model | None:
        """The model, once it is ready. None if the caller gives up first."""
        while not self._settled.wait(_CHECK_SECONDS):
            if given_up.is_set():
                return None
        if self.model is None:
            raise ModelError(self.error)
        return self.model

    def close(self) -> None:
        if self.model:
            self.model.close()

    def _load(self, load: Callable[[Report], Model]) -> None:
        try:
            self.model = load(self._report)
            logger.info("%s is ready: %s.", self.name, self.model.description)
        except TokenloomError as error:
            self.error = str(error)
            logger.error("%s", error)
        finally:
            self._settled.set()

    def _report(self, progress: Progress) -> None:
        self.progress = progress
        if not progress.total or time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s: %s", self.name, progress)
