"""What another tool's settings say of the files in its folder."""

from dataclasses import dataclass, field
from typing import Any, Final

from modules.conversation.context.characters import DEFAULT_USER
from modules.core.files import as_flag, as_list, as_mapping, as_text, as_whole
from modules.storage.library.personas import Persona

THE_USER: Final = "name1"
_LORE_SWITCHES: Final = {
    "world_info_match_whole_words": "whole_words",
    "world_info_case_sensitive": "case_sensitive",
    "world_info_recursive": "recursive_scanning",
}


@dataclass(frozen=True)
class Source:
    """One user's folder. Without settings, it has SillyTavern's defaults."""

    settings: dict[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    """The files in SillyTavern's `groups/`."""

    @property
    def personas(self) -> dict[str, Persona]:
        """The personas by identity: the name of the picture in SillyTavern, or THE_USER in text-generation-webui."""
        if self.user:
            return {THE_USER: self.user}
        user = as_mapping(self.settings.get("power_user"))
        about = as_mapping(user.get("persona_descriptions"))
        return {
            picture: Persona(as_text(name), as_text(as_mapping(about.get(picture)).get("description")))
            for picture, name in as_mapping(user.get("personas")).items()
        }

    @property
    def usual_personas(self) -> list[str]:
        """The identities of SillyTavern's default persona, and of the one that was last in use."""
        default = as_mapping(self.settings.get("power_user")).get("default_persona")
        return [as_text(default), as_text(self.settings.get("user_avatar"))]

    @property
    def user(self) -> Persona | None:
        """The user of all of text-generation-webui's chats. Its settings leave out what is at its default."""
        name, bio = (as_text(self.settings.get(key)).strip() for key in ("name1", "user_bio"))
        return Persona(name or DEFAULT_USER, bio) if bio or name not in ("", DEFAULT_USER) else None

    @property
    def lore_defaults(self) -> dict[str, Any]:
        """The global lore settings, as `with_defaults` takes them."""
        lore = self._lore_settings
        switches = {ours: as_flag(lore[theirs]) for theirs, ours in _LORE_SWITCHES.items() if theirs in lore}
        depth = as_whole(lore.get("world_info_depth"))
        return {"whole_words": True} | switches | ({} if depth is None else {"scan_depth": depth})

    def global_worlds(self) -> list[str]:
        """The worlds that are on in every chat. Early versions kept their names directly under `world_info`."""
        chosen = self._lore_settings.get("world_info")
        return _names(chosen.get("globalSelect") if isinstance(chosen, dict) else chosen)

    def extra_worlds(self) -> dict[str, list[str]]:
        """The worlds that a character has besides the one that its card names, by the name of its file."""
        links = map(as_mapping, as_list(as_mapping(self._lore_settings.get("world_info")).get("charLore")))
        return {as_text(link.get("name")): _names(link.get("extraBooks")) for link in links}

    def chat_worlds(self) -> set[str]:
        """The worlds that come to chats through the settings."""
        return set(self.global_worlds()).union(*self.extra_worlds().values())

    def group_metadata(self, chat: str) -> dict[str, Any]:
        """The `chat_metadata` of a group's chat, by the name of its file, which long had no header of its own."""
        for group in self.groups:
            if as_text(group.get("chat_id")) == chat:
                return as_mapping(group.get("chat_metadata"))
            if chat in (past := as_mapping(group.get("past_metadata"))):
                return as_mapping(past[chat])
        return {}

    @property
    def _lore_settings(self) -> dict[str, Any]:
        return as_mapping(self.settings.get("world_info_settings")) or self.settings


def _names(value: object) -> list[str]:
    return list(filter(None, map(as_text, as_list(value) or [value])))
