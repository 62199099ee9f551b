"""Switches that the page asks for. One that arrives twice happens once, and a tab that is behind undoes nothing."""

import threading
from collections.abc import Mapping
from functools import partial

from modules.errors import InputError
from modules.model_manager.host import ModelHost
from modules.model_manager.launcher import Launcher


class Switcher:
    """Makes the page's switches idempotent. `seen` is the host's count of switches when the user acted."""

    def __init__(self, host: ModelHost, launcher: Launcher) -> None:
        self._host, self._launcher, self._lock = host, launcher, threading.Lock()
        self._latest: tuple[int, str | None, Mapping[str, object]] | None = None

    def load(self, seen: object, name: str, changes: Mapping[str, object]) -> None:
        with self._lock:
            if not self._is_repeat(seen, name, changes):
                self._start(name, changes)

    def amend(self, seen: object, changes: Mapping[str, object] | None) -> None:
        """Load the current model again with other options, or without `changes` unload it."""
        with self._lock:
            name = None if changes is None else self._host.name
            if self._is_repeat(seen, name, changes or {}) or (changes is None and not self._host.name):
                return
            if seen != self._host.switches:
                raise InputError("Another tab or program has just switched the model, so nothing was changed.")
            self._start(name, changes or {})

    def _is_repeat(self, seen: object, name: str | None, changes: Mapping[str, object]) -> bool:
        """Whether this is the latest request, sent again. It is new if that one failed or the page saw it end."""
        host = self._host
        is_unseen = seen != host.switches and not host.error
        return self._latest == (host.switches, name, changes) and (is_unseen or host.is_loading)

    def _start(self, name: str | None, changes: Mapping[str, object]) -> None:
        self._host.start_switch(name, partial(self._launcher.load, changes=changes))
        self._latest = self._host.switches, name, changes
