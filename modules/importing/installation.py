"""Walk a text-generation-webui or SillyTavern folder. It is only ever read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

from modules.content import DATA_SUFFIXES
from modules.errors import InputError
from modules.files import File, as_mapping, as_text
from modules.importing.importer import Imported, Importer
from modules.library.characters import DEFAULT_CHARACTER
from modules.library.personas import Persona
from modules.library.pictures import PICTURE_SUFFIXES, picture_beside

_SIGNS: Final = ("characters", "chats", "logs", "presets", "worlds")
_PRESETS: Final = ("presets", "TextGen Settings", "KoboldAI Settings", "OpenAI Settings", "NovelAI Settings")
_LEFT_BEHIND: Final = {
    "models": "models stay where they are: start Tokenloom with --model-dir to use them",
    "loras": "adapters stay where they are: start Tokenloom with --lora-dir to use them",
    "grammars": "a grammar is given with each request, as grammar_string",
    "extensions": "extensions are programs: copy those that you trust into the data folder yourself",
    "groups": "a group's chats come across with their speakers, but go on with one character",
    "context": "Tokenloom has no context templates",
    "QuickReplies": "Tokenloom has no quick replies",
}


@dataclass(frozen=True)
class Skipped:
    reason: str


Outcome = tuple[Path, Imported | Skipped]
_Step = tuple[Path, Callable[[File], Imported]]


def import_installation(folder: Path, importer: Importer) -> Iterator[Outcome]:
    """What became of each file. One that is broken does not stop the rest."""
    for root in data_folders(folder):
        yield from _personas(root / "settings.json", importer)
        for path, take in _steps(root, importer):
            try:
                yield path, take(File.read(path))
            except InputError as error:
                yield path, Skipped(str(error))
        yield from ((root / name, Skipped(why)) for name, why in _LEFT_BEHIND.items() if any((root / name).glob("*")))


def data_folders(folder: Path) -> list[Path]:
    """Each tool has moved its data once, and SillyTavern has a folder for each user."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    places = [folder, folder / "user_data", folder / "public", *sorted(folder.glob("data/*"))]
    places += sorted(folder.glob("*")) if folder.name == "data" else []
    if roots := [place for place in places if any((place / name).is_dir() for name in _SIGNS)]:
        return roots
    raise InputError(f"{folder} is not a text-generation-webui or SillyTavern folder: it has no characters or chats.")


def _steps(root: Path, importer: Importer) -> Iterator[_Step]:
    """Chats come last, because they name the rest."""

    def files(*patterns: str) -> list[Path]:
        found = (path for pattern in patterns for path in sorted(root.glob(pattern)))
        return [path for path in found if not path.is_dir() and not path.name.startswith(".")]

    def character(path: Path, file: File) -> Imported:
        picture = picture_beside(path) if file.suffix in DATA_SUFFIXES else None
        return importer.character(file, File.read(picture) if picture else None)

    def chat(path: Path, name: str, file: File) -> Imported:
        return importer.chat(file, name, path.stat().st_mtime)

    characters = files("characters/*")
    described = {path.stem for path in characters if path.suffix.lower() in DATA_SUFFIXES}
    for path in characters:
        if path.suffix.lower() not in PICTURE_SUFFIXES or path.stem not in described:
            yield path, partial(character, path)
    for take, patterns in (
        (importer.lorebook, ["worlds/*"]),
        (importer.persona, [f"users/*{suffix}" for suffix in DATA_SUFFIXES]),
        (importer.preset, [f"{name}/*" for name in _PRESETS]),
        (importer.prompt, ["prompts/*", "sysprompt/*"]),
        (importer.notebook, ["logs/notebook/*"]),
        (importer.template, ["instruction-templates/*", "characters/instruction-following/*", "instruct/*"]),
    ):
        yield from ((path, take) for path in files(*patterns))
    yield from ((path, partial(chat, path, "")) for path in files("logs/*.json", "group chats/*"))
    yield from ((path, partial(chat, path, DEFAULT_CHARACTER)) for path in files("logs/instruct/*"))
    yield from ((path, partial(chat, path, path.parent.name)) for path in files("logs/chat/*/*", "chats/*/*"))


def _personas(path: Path, importer: Importer) -> Iterator[Outcome]:
    """SillyTavern keeps them in its settings, by the name of their picture."""
    try:
        user = as_mapping(File.read(path).mapping().get("power_user")) if path.is_file() else {}
        for picture, name in as_mapping(user.get("personas")).items():
            about = as_mapping(as_mapping(user.get("persona_descriptions")).get(picture))
            yield path, importer.described_persona(Persona(as_text(name), as_text(about.get("description"))))
    except InputError as error:
        yield path, Skipped(str(error))
