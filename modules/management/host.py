"""The server's model. It loads in the background, so that the page is up at once."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from modules.checkpoints.hub import Progress, Report
from modules.errors import BusyError, ModelError, TokenloomError, UnavailableError, describe
from modules.management.speedometer import Speedometer
from modules.memory import give_back
from modules.model import AnyModel
from modules.remote.address import is_url, public_name
from modules.remote.model import RemoteModel

logger = logging.getLogger(__name__)

_CHECK_SECONDS: Final = 0.1
_LOG_SECONDS: Final = 5
_RETRY_SECONDS: Final = 2


Load = Callable[[str, Report], AnyModel]


class ModelHost:
    def __init__(self, name: str, load: Load) -> None:
        self.name = name
        self.progress = Progress("loading")
        self.model: AnyModel | None = None
        self.error: str | None = None
        self.speed = Speedometer()
        self.loads = 0
        """Counts the models that have loaded, so that a watcher can tell a reload."""
        self._load = load
        self._settled = threading.Event()
        self._switching = threading.Lock()
        self._cancelled = False
        self._logged_at = -float("inf")

    def start(self) -> None:
        threading.Thread(target=self._load_first, name="loader", daemon=True).start()

    def switch(self, name: str | None, load: Load | None = None) -> None:
        """Unload, which ends running replies, and load another model if one is named. A failure is in `error`."""
        self.start_switch(name, load).join()

    def start_switch(self, name: str | None, load: Load | None = None) -> threading.Thread:
        """The same, in the background."""
        if not self._switching.acquire(timeout=_CHECK_SECONDS):
            raise BusyError("A model is being loaded. Try again when it is ready.")
        self._settled.clear()
        leaving, self.model = [self.model], None
        self.name, self.progress, self.speed, self._cancelled = name or "", Progress("loading"), Speedometer(), False
        self.error = None if name else "No model is loaded."
        thread = threading.Thread(target=self._replace, args=(leaving, load or self._load), name="loader", daemon=True)
        thread.start()
        return thread

    def cancel_download(self) -> None:
        self._cancelled = self.progress.stage == "downloading"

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

    def _replace(self, leaving: list[AnyModel | None], load: Load) -> None:
        """The old model comes in a list, so that nothing holds it once it is taken out."""
        try:
            if old := leaving.pop():
                old.close()
                del old
                give_back()
            if self.name:
                self._open(load)
        except Exception as error:
            self.error = describe(error)
            logger.error("%s", self.error, exc_info=not isinstance(error, TokenloomError))
        finally:
            if not self.model:
                give_back()  # a failed load may have got far
            self._settled.set()
            self._switching.release()

    def _load_first(self) -> None:
        """A remote server may simply start later than we do."""
        self.switch(name := self.name)
        while is_url(name) and self.name == name and self.error and not self.loads:
            time.sleep(_RETRY_SECONDS)
            with self._switching, suppress(TokenloomError):
                if self.name == name and not self.model:
                    self._open(self._load)

    def _open(self, load: Load) -> None:
        model = load(self.name, self._report)
        self.model, self.error, self.loads = model, None, self.loads + 1
        logger.info("%s is ready: %s.", model.name, model.description)

    def _report(self, progress: Progress) -> None:
        if self._cancelled and progress.stage == "downloading":
            raise ModelError("its download was cancelled. Load it again to resume.")
        self.progress = progress
        if not progress.total or time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s: %s", self.shown_name, progress)

    async def is_unreachable(self) -> bool:
        """Whether its server has stopped answering. Only a remote model needs a thread to find out."""
        return isinstance(model := self.model, RemoteModel) and not await asyncio.to_thread(model.is_reachable)

    @property
    def shown_name(self) -> str:
        return public_name(self.name)
