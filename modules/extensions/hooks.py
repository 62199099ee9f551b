"""One request's way through the extensions. Hooks chain in the order in which the extensions were named."""

from collections.abc import Iterable, Sequence
from typing import Any, Final, Self

from modules.core.settings import Settings, is_setting
from modules.errors import ExtensionError, InputError
from modules.extensions.extension import Extension, load_extension
from modules.extensions.processors import filters_from
from modules.filters import Filter

History = dict[str, list[list[str]]]
"""`internal` and `visible`, each a list of [user, bot] rows."""

_MODIFIED: Final = ("input", "output", "state", "history", "chat_input", "bot_prefix", "logits_processor")
_PROTOCOL: Final = ("params", "setup", "ui", "custom_generate_chat_prompt", *(f"{name}_modifier" for name in _MODIFIED))


class Hooks:
    """The hooks of some extensions.

    `state` is the dictionary that hooks receive: every setting, and in a chat its names, context and history.
    """

    def __init__(self, extensions: Iterable[Extension], state: dict[str, Any], is_chat: bool = False) -> None:
        self._extensions = list(extensions)
        self.state = state
        self.is_chat = is_chat

    @classmethod
    def of(cls, extensions: Iterable[object], settings: Settings) -> Self:
        return cls(as_extensions(extensions), settings.as_fields())

    @classmethod
    def in_chat(
        cls, extensions: Iterable[Extension], settings: Settings, user: str, name: str, context: str, greeting: str
    ) -> Self:
        state = {"name1": user, "name2": name, "context": context, "greeting": greeting, "mode": "chat"}
        return cls(
            extensions, settings.as_fields() | state | {"history": {"internal": [], "visible": []}}, is_chat=True
        )

    def having(self, hook: str) -> list[Extension]:
        return [extension for extension in self._extensions if extension.has(hook)]

    def modify_state(self) -> Settings:
        for extension in self.having("state_modifier"):
            self.state = extension.call("state_modifier", self.state, returns=dict)
            try:
                self._settings()
            except InputError as error:
                raise ExtensionError(f"The extension {extension.name} made a bad setting: {error}") from None
        return self._settings()

    def modify_history(self, history: History) -> History:
        for extension in self.having("history_modifier"):
            history = extension.call("history_modifier", history, returns=dict)
            if not _is_history(history):
                raise ExtensionError(f"The extension {extension.name} returned a history without [user, bot] rows.")
        return history

    def modify_chat_input(self, text: str) -> tuple[str, str]:
        """Return the text for the model, and the text to show."""
        visible = text
        for extension in self._extensions:
            hijack = getattr(extension.script, "input_hijack", None)
            if isinstance(hijack, dict) and hijack.get("state"):
                hijack["state"] = False
                text, visible = _text_pair(extension, hijack.get("value"))
            if extension.has("chat_input_modifier"):
                text, visible = _text_pair(extension, extension.call("chat_input_modifier", text, visible, self.state))
        return self.modify_input(text), visible

    def modify_input(self, text: str) -> str:
        return self.chain("input_modifier", text, self.having("input_modifier"))

    def modify_bot_prefix(self, label: str) -> str:
        """Return the start of the character's line.

        Older hooks get it with its `Name:` label, and newer ones without.
        """
        line = label
        for extension in self.having("bot_prefix_modifier"):
            kept = label if extension.takes_state("bot_prefix_modifier") and line.startswith(label) else ""
            line = kept + self.chain("bot_prefix_modifier", line.removeprefix(kept), [extension])
        return line

    def custom_chat_prompt(self, text: str, continues: bool) -> str | None:
        """Return an extension's own prompt. The first extension with this hook decides, unless it returns None."""
        for extension in self.having("custom_generate_chat_prompt")[:1]:
            optional = {"_continue": continues, "history": self.state["history"]}
            prompt: str | None = extension.call(
                "custom_generate_chat_prompt", text, self.state, returns=str | None, **optional
            )
            return prompt
        return None

    def filters(self, prompt: Sequence[int]) -> list[Filter]:
        return filters_from(self._extensions, prompt)

    def chain(self, hook: str, text: str, extensions: Iterable[Extension]) -> str:
        for extension in extensions:
            text = extension.modify(hook, text, self.state, self.is_chat)
        return text

    def _settings(self) -> Settings:
        return Settings.parse({name: value for name, value in self.state.items() if is_setting(name)})


def as_extensions(extensions: Iterable[object]) -> list[Extension]:
    """Load extensions. Each extension is a name, an Extension, or an object with hooks."""
    given = [extensions] if isinstance(extensions, str | Filter) else list(extensions)
    for item in given:
        if isinstance(item, Filter):
            raise InputError(f"{type(item).__name__} is a filter. Pass it in filters, not in extensions.")
        if not isinstance(item, str | Extension) and not any(hasattr(item, hook) for hook in _PROTOCOL):
            raise InputError(f"extensions: {type(item).__name__} has none of an extension's hooks.")
    loaded = (load_extension(item) if isinstance(item, str) else item for item in given)
    return [item if isinstance(item, Extension) else Extension(item) for item in loaded]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _is_history(history: Any) -> bool:
    return isinstance(history.get("internal"), list) and all(map(_is_pair, history["internal"]))


def _text_pair(extension: Extension, value: Any) -> tuple[str, str]:
    if not _is_pair(value):
        raise ExtensionError(f"The extension {extension.name} should give (text, visible_text), not {value!r}.")
    return value[0], value[1]
