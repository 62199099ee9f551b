"""Purge and back up in the background: when the server starts, and on each new day."""

import logging
import threading
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Final

from modules.errors import TokenloomError, describe
from modules.storage.database import Store
from modules.workspace.maintenance.erasing import purge

logger = logging.getLogger(__name__)

_POLL_SECONDS: Final = 60  # a timer until midnight would not count the time for which the machine sleeps


class DailyMaintenance:
    def __init__(self, store: Store, state_dir: Path) -> None:
        self._store, self._state_dir = store, state_dir
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="maintenance", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Abandon a backup that is being made, and wait for a purge."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        done = None
        while True:
            if done != (today := date.today()):
                done = today
                self._attempt("Deleting for good", lambda: purge(self._store, self._state_dir))
                self._attempt("The daily backup", self._back_up)
            if self._closed.wait(_POLL_SECONDS):
                return

    def _back_up(self) -> None:
        """Make the daily backup, unless the database is empty: that must not rotate the backups of a full one out."""
        if self._store.query("SELECT 1 FROM messages LIMIT 1"):
            self._store.back_up(self._closed.is_set)

    def _attempt(self, name: str, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:  # on a full disk, chats can still be read
            if not self._closed.is_set():
                is_bug = not isinstance(error, TokenloomError | OSError)
                logger.error("%s failed. %s", name, describe(error), exc_info=is_bug)
