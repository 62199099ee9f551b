"""The placeholders of cards and lorebooks, such as `{{char}}` and `{{roll:d6}}`. An unknown one stays as it is."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from random import Random
from typing import Final

from modules.core.limits import LONGEST_PROMPT, require_at_most

_NAME: Final = re.compile(r"\{\{\s*(char|user)\s*\}\}|<(bot|char|user)>", re.IGNORECASE)
_MACRO: Final = re.compile(r"\{\{\s*(//|[a-z_]+\b)(?:::|[: ])?((?:[^{}]|\{\{[^{}]*\}\})*)\}\}", re.IGNORECASE)
_DICE: Final = re.compile(r"(?:(\d{0,2})d)?([1-9]\d{0,8})([+-]\d{1,9})?", re.IGNORECASE)
_CLOCK: Final = {"time": "%H:%M", "date": "%d %B %Y", "weekday": "%A", "isotime": "%H:%M", "isodate": "%Y-%m-%d"}


@dataclass(frozen=True)
class Macros:
    """Fills in `{{char}}` and the like. Random ones are seeded, so a prompt is the same in a preview and when sent."""

    character: str
    user: str
    chat: int = 0
    """`{{pick}}` stays the same throughout a chat."""
    turn: int = 0
    """`{{random}}` and `{{roll}}` change with each turn."""

    def fill(self, text: str, original: str = "") -> str:
        """Replace the macros. Names go in last, so that nothing in a name is taken for a macro."""
        return self.fill_names(self._expand(text, original)).strip()

    def fill_names(self, text: str) -> str:
        return _substitute(_NAME, lambda name: self.user if "user" in name[0].lower() else self.character, text)

    def chance(self, purpose: object) -> Random:
        return Random(f"{self.chat} {self.turn} {purpose}")

    def _expand(self, text: str, original: str) -> str:
        def value(macro: re.Match[str]) -> str:
            name, argument = macro[1].lower(), macro[2]
            place = f"{macro.start()} {macro[0]}"
            if name in ("random", "pick") and argument:
                options = argument.split("::") if "::" in argument else re.split(r"(?<!\\),", argument)
                chance = self.chance(place) if name == "random" else Random(f"{self.chat} {place}")
                return chance.choice(options).replace("\\,", ",").strip()
            if name == "roll" and (dice := _DICE.fullmatch(argument.strip())):
                chance = self.chance(place)
                return str(sum(chance.randint(1, int(dice[2])) for _ in range(int(dice[1] or 1))) + int(dice[3] or 0))
            if name == "reverse":
                return self.fill_names(argument)[::-1]
            if name in _CLOCK:
                return datetime.now().strftime(_CLOCK[name])
            blank = dict.fromkeys(("//", "comment", "hidden_key", "trim", "noop"), "")
            return (blank | {"newline": "\n", "original": original}).get(name, macro[0])

        return _substitute(_MACRO, value, text)


def _substitute(pattern: re.Pattern[str], value: Callable[[re.Match[str]], str], text: str) -> str:
    """Replace placeholders up to a size limit, because many long values could fill the memory."""
    added = 0

    def counted(found: re.Match[str]) -> str:
        nonlocal added
        added += len(filled := value(found))
        require_at_most("A text with its placeholders filled in", added, LONGEST_PROMPT, "characters")
        return filled

    return pattern.sub(counted, text)
