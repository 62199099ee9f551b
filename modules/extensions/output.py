"""A reply as output modifiers make it, cut at stops like the raw one."""

from os.path import commonprefix
from typing import Final

from modules.extensions.hooks import Hooks
from modules.stopping import Cut, Stops

_HOOK: Final = "output_modifier"


class ModifiedText:
    """`raw` feeds later prompts, and `text` is what the user gets. Modifiers only see raw text that is already cut."""

    def __init__(self, hooks: Hooks, stops: Stops) -> None:
        self.raw = ""
        self.text = ""
        self.stop: str | None = None
        self._hooks, self._stops = hooks, stops
        self._all = hooks.having(_HOOK)
        self._streaming = [item for item in self._all if item.params.get("streaming", not item.takes_state(_HOOK))]
        self._once = [item for item in self._all if item not in self._streaming]
        self._lengths: list[tuple[int, int]] = []  # of the raw and the modified text, after each token
        self._ending: str | None = None  # what all modified texts end with, such as a closing tag
        self._modified: str | None = None

    @property
    def revisable(self) -> bool:
        return bool(self._all)

    def add(self, raw: str) -> None:
        """Take what one token released."""
        self.raw += raw
        if not self._streaming:
            self.text = self.raw
        elif raw:
            self._modified = modified = self._hooks.chain(_HOOK, self.raw, self._streaming)
            self._lengths.append((len(self.raw), len(modified)))
            self._ending = modified if self._ending is None else _common_ending(self._ending, modified)
            cut = self._show(modified, finished=False)
            if cut.stop is not None:
                self._cut_raw(cut, min(len(self._ending), len(modified) - cut.length - len(cut.stop)))

    def finish(self) -> None:
        if self.stop is not None:
            self._show(self._hooks.chain(_HOOK, self.text, self._once))
        elif self._modified is not None and not self._once:
            self._show(self._modified)
        elif self._all:
            self._show(self._hooks.chain(_HOOK, self.raw, self._all))

    def _show(self, modified: str, finished: bool = True) -> Cut:
        cut = self._stops.cut(modified, finished=finished)
        self.text, self.stop = modified[: cut.length], cut.stop or self.stop
        return cut

    def _cut_raw(self, cut: Cut, ending: int) -> None:
        """Go back to the last token before the stop began."""
        fitting = (raw for raw, modified in reversed(self._lengths) if modified - ending <= cut.length)
        self.raw = self.raw[: next(fitting, 0)]


def _common_ending(first: str, second: str) -> str:
    return commonprefix([first[::-1], second[::-1]])[::-1]
