"""Write other tools' lists of prefixes and suffixes as a Jinja template.

The user's and the character's names are the variables `name1` and `name2`, as in text-generation-webui.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Final

from modules.core.files import as_flag, as_text
from modules.errors import InputError

_FIRST_TURN: Final = r"<|user|> <|user-message|>\n<|bot|> <|bot-message|>\n"
_MACRO: Final = re.compile(r"\{\{\s*(name|user|char|newline)\s*\}\}", re.IGNORECASE | re.ASCII)
_USER, _CHARACTER = '(name1 or "User")', '(name2 or "Assistant")'
_SPEAKERS: Final = {
    "system": '"System"',
    "user": f"(message.speaker or {_USER})",
    "assistant": f"(message.speaker or {_CHARACTER})",
}
_IS_FIRST_TURN: Final = "loop.index0 == (1 if messages[0].role == 'system' else 0)"
_IS_LAST_QUESTION: Final = "message is sameas (messages | selectattr('role', 'eq', 'user') | list | last)"


def convert_template(values: dict[str, Any], source: str) -> str:
    text = {key: as_text(value) for key, value in values.items()}
    if text.get("instruction_template"):
        return text["instruction_template"]
    return _Sequences(text).jinja() if "input_sequence" in text else _from_turn_template(text, source)


def _from_turn_template(text: Mapping[str, str], source: str) -> str:
    """Convert text-generation-webui's form, before it had Jinja."""
    user, bot = text.get("user", text.get("your_name")), text.get("bot", text.get("name"))
    if user is None or bot is None:
        raise InputError(f"{source} is not a chat template: it has no `instruction_template`, or `user` and `bot`.")
    turn = (text.get("turn_template") or _FIRST_TURN).replace("\\n", "\n")
    before, _, rest = turn.partition("<|user-message|>")
    between, _, after = rest.partition("<|bot-message|>")
    closing, mark, opening = between.partition("<|bot|>")
    start, slot, end = text.get("context", "").partition("<|system-message|>")
    roles = {
        "system": (start, end) if slot else ("", "\n\n"),
        "user": (before.replace("<|user|>", user), closing),
        "assistant": ((bot if mark else "") + opening, after),
    }
    turns = {role: _around(*(_filled(side, _SPEAKERS[role]) for side in sides)) for role, sides in roles.items()}
    default_system = start + text.get("system_message", "") + end
    reply = _filled(roles["assistant"][0].rstrip(" "), _CHARACTER)
    return _write_jinja(turns, reply, _filled(default_system, _SPEAKERS["system"]) if default_system else "")


class _Sequences:
    """SillyTavern's instruct preset. The methods return Jinja expressions."""

    def __init__(self, text: Mapping[str, str]) -> None:
        self._text = text
        self._line = "\n" if as_flag(text.get("wrap")) else ""
        self._has_macros = as_flag(text.get("macro", "true"))
        self._has_names = text.get("names_behavior") == "always" or as_flag(text.get("names"))

    def jinja(self) -> str:
        user, reply = self._turn("user", "input", "input"), self._turn("assistant", "output", "output")
        if self._text.get("first_input_sequence"):
            user = _either(_IS_FIRST_TURN, self._turn("user", "first_input", "input"), user)
        if self._text.get("last_input_sequence"):
            user = _either(_IS_LAST_QUESTION, self._turn("user", "last_input", "input"), user)
        if self._text.get("first_output_sequence"):
            reply = _either(_IS_FIRST_TURN, self._turn("assistant", "first_output", "output"), reply)
        return _write_jinja({"system": self._system(), "user": user, "assistant": reply}, self._opening())

    def _system(self) -> str:
        """Return the expression for a system message. The system prompt at the top may have sequences of its own."""
        name = "input" if as_flag(self._text.get("system_same_as_user")) else "system"
        inside = self._turn("system", name, name)
        prefix, suffix = (
            self._text.get(f"story_string_{side}") or self._text.get(f"system_sequence_{side}", "")
            for side in ("prefix", "suffix")
        )
        if not (prefix or suffix):
            return inside
        sides = self._on_its_line(prefix), suffix or self._line
        return _either("loop.first", _around(*(self._written(side, _SPEAKERS["system"]) for side in sides)), inside)

    def _turn(self, role: str, sequence: str, suffix: str) -> str:
        speaker = _SPEAKERS[role]
        start = self._written(self._on_its_line(self._text.get(f"{sequence}_sequence", "")), speaker)
        if self._has_names and role != "system":
            start += f' + {speaker} + ": "'
        older = self._text.get("separator_sequence") if suffix == "output" else ""
        return _around(start, self._written(self._text.get(f"{suffix}_suffix") or older or self._line, speaker))

    def _opening(self) -> str:
        sequence = self._on_its_line(self._text.get("last_output_sequence") or self._text.get("output_sequence", ""))
        if self._has_names:
            return f'{self._written(sequence, _CHARACTER)} + {_CHARACTER} + ":"'
        return self._written(sequence.rstrip(" "), _CHARACTER)

    def _on_its_line(self, sequence: str) -> str:
        return sequence + self._line if sequence else ""

    def _written(self, text: str, speaker: str) -> str:
        return _filled(text, speaker) if self._has_macros else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _filled(text: str, speaker: str) -> str:
    """Return an expression for a text with its macros filled in. `speaker` is the expression for `{{name}}`."""
    values = {"name": speaker, "user": _USER, "char": _CHARACTER, "newline": _quoted("\n")}
    parts = enumerate(_MACRO.split(text))
    return " + ".join(values[part.casefold()] if index % 2 else _quoted(part) for index, part in parts)


def _around(prefix: str, suffix: str) -> str:
    return f"{prefix} + message.content + {suffix}"


def _either(condition: str, special: str, usual: str) -> str:
    return f"({special}) if {condition} else ({usual})"


def _write_jinja(turns: Mapping[str, str], opening: str, default_system: str = "") -> str:
    """Write a template from expressions for a message of each role, the reply's start, and a missing system prompt."""

    def when(condition: str, expression: str) -> str:
        return "{%- if " + condition + " %}{{- " + expression + " }}{%- endif %}\n"

    return "".join(
        [
            when("messages[0].role != 'system'", default_system) if default_system else "",
            "{%- for message in messages %}\n",
            *("    " + when(f"message.role == '{role}'", turn) for role, turn in turns.items()),
            "{%- endfor %}\n",
            when("add_generation_prompt", opening),
        ]
    )
