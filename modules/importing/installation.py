"""Walk a text-generation-webui or SillyTavern folder. It is only ever read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

from modules.core.files import File, TextLoader
from modules.errors import InputError
from modules.importing.importer import Imported, Importer
from modules.importing.source import Source
from modules.storage.content import DATA_SUFFIXES
from modules.storage.library.cards import DEFAULT_CHARACTER
from modules.storage.library.pictures import PICTURE_SUFFIXES, picture_beside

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
    """Import another tool's folder, and yield what became of each file. One that is broken does not stop the rest."""
    for root in data_folders(folder):
        # text-generation-webui has had both, and now reads the YAML file.
        settings = root / ("settings.yaml" if (root / "settings.yaml").is_file() else "settings.json")
        read: dict[Path, dict[str, Any]] = {}
        for path in filter(Path.is_file, [settings, *sorted(root.glob("groups/*.json"))]):
            try:
                read[path] = File.read(path).mapping(TextLoader)
            except InputError as error:
                yield path, Skipped(str(error))
        source = Source(read.pop(settings, {}), list(read.values()))
        own = importer.for_folder(source)
        for identity, persona in source.personas.items():
            yield settings, _attempt(partial(own.described_persona, persona, identity))
        for path, take in _steps(root, own):
            yield path, _attempt(partial(_take, path, take))
        yield from ((root / name, Skipped(why)) for name, why in _LEFT_BEHIND.items() if any((root / name).glob("*")))


def data_folders(folder: Path) -> list[Path]:
    """Find the data folders. Each tool has moved its data once, and SillyTavern has a folder for each user."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    places = [folder, folder / "user_data", folder / "public", *sorted(folder.glob("data/*"))]
    places += sorted(folder.glob("*")) if folder.name == "data" else []
    if roots := [place for place in places if any((place / name).is_dir() for name in _SIGNS)]:
        return roots
    raise InputError(f"{folder} is not a text-generation-webui or SillyTavern folder: it has no characters or chats.")


def _steps(root: Path, importer: Importer) -> Iterator[_Step]:
    """Yield a step for each file, after those for the files that it may refer to."""

    def files(*patterns: str) -> list[Path]:
        found = (path for pattern in patterns for path in sorted(root.glob(pattern)))
        return [path for path in found if not path.is_dir() and not path.name.startswith(".")]

    def character(path: Path, file: File) -> Imported:
        picture = picture_beside(path) if file.suffix in DATA_SUFFIXES else None
        return importer.character(file, File.read(picture) if picture else None)

    def chat(path: Path, name: str, file: File, is_plain: bool = False) -> Imported:
        return importer.chat(file, name, path.stat().st_mtime, is_plain)

    yield from ((path, importer.lorebook) for path in files("worlds/*"))
    characters = files("characters/*")
    described = {path.stem for path in characters if path.suffix.lower() in DATA_SUFFIXES}
    for path in characters:
        if path.suffix.lower() not in PICTURE_SUFFIXES or path.stem not in described:
            yield path, partial(character, path)
    for take, patterns in (
        (importer.persona, [f"users/*{suffix}" for suffix in DATA_SUFFIXES]),
        (importer.preset, [f"{name}/*" for name in _PRESETS]),
        (importer.prompt, ["prompts/*", "sysprompt/*"]),
        (importer.notebook, ["logs/notebook/*"]),
        (importer.template, ["instruction-templates/*", "characters/instruction-following/*", "instruct/*"]),
    ):
        yield from ((path, take) for path in files(*patterns))
    yield from ((path, partial(chat, path, "")) for path in files("logs/*.json", "group chats/*"))
    yield from ((path, partial(chat, path, DEFAULT_CHARACTER, is_plain=True)) for path in files("logs/instruct/*"))
    yield from ((path, partial(chat, path, path.parent.name)) for path in files("logs/chat/*/*", "chats/*/*"))


def _take(path: Path, take: Callable[[File], Imported]) -> Imported:
    return take(File.read(path))


def _attempt(step: Callable[[], Imported]) -> Imported | Skipped:
    try:
        return step()
    except InputError as error:
        return Skipped(str(error))
