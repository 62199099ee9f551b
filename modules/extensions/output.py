"""A reply as output modifiers make it, cut at stops like the raw one."""

from os.path import commonprefix
from typing import Final

from modules.core.stopping import Cut, StopRules
from modules.extensions.hooks import Hooks

_HOOK: Final = "output_modifier"


class ModifiedText:
    """A reply's text through the output modifiers.

    `raw` feeds later prompts, and `text` is what the user gets. Modifiers only see raw text that is already cut.
    """

    def __init__(self, hooks: Hooks, rules: StopRules) -> None:
        self.raw = ""
        self.text = ""
        self.stop: str | None = None
        self.withheld = ""
        """The raw text that a stop in the modified one took back."""
        self._hooks, self._rules = hooks, rules
        self._floor = 0  # how much of the modified text was written before the minimum length
        self._all = hooks.having(_HOOK)
        self._streaming = [item for item in self._all if item.params.get("streaming", not item.takes_state(_HOOK))]
        self._once = [item for item in self._all if item not in self._streaming]
        self._lengths: list[tuple[int, int]] = []  # of the raw and the modified text, after each token
        self._ending: str | None = None  # what all modified texts end with, such as a closing tag
        self._modified: str | None = None

    @property
    def revisable(self) -> bool:
        return bool(self._all)

    def add(self, raw: str, written: int) -> None:
        """Take what one token released. `written` counts the tokens so far."""
        self.raw += raw
        is_early = written <= self._rules.min_length
        if not self._streaming:
            self.text = self.raw
            self._floor = len(self.raw) if is_early else self._floor
        elif raw:
            self._modified = modified = self._hooks.chain(_HOOK, self.raw, self._streaming)
            self._floor = len(modified) if is_early else self._floor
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
            modified = self._hooks.chain(_HOOK, self.raw, self._all)
            if self._floor:  # nobody knows where the modifiers lengthened it
                self._floor += max(len(modified) - len(self._modified or self.raw), 0)
            self._show(modified)

    def _show(self, modified: str, finished: bool = True) -> Cut:
        before = self._rules.so_far
        length, stop = self._rules.cut(before + modified, 0, len(before) + self._floor, finished)
        cut = Cut(max(length - len(before), 0), stop)
        self.text, self.stop = modified[: cut.length], cut.stop or self.stop
        return cut

    def _cut_raw(self, cut: Cut, ending: int) -> None:
        """Go back to the last token before the stop began."""
        fitting = (raw for raw, modified in reversed(self._lengths) if modified - ending <= cut.length)
        length = next(fitting, 0)
        self.raw, self.withheld = self.raw[:length], self.raw[length:]


def _common_ending(first: str, second: str) -> str:
    return commonprefix([first[::-1], second[::-1]])[::-1]
