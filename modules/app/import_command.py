"""`tokenloom import FOLDER`."""

import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from modules.errors import InputError
from modules.importing.importer import Importer
from modules.importing.installation import Skipped, data_folders, import_installation
from modules.storage.content import Content, default_data_dir
from modules.storage.database import open_store


def main(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        prog="tokenloom import",
        description="Bring across characters, chats, notebooks, lorebooks, personas, presets, prompts and templates. "
        "The folder is not changed, and a second run adds only what is new.",
    )
    parser.add_argument("folder", type=_path, metavar="FOLDER", help="a text-generation-webui or SillyTavern folder")
    parser.add_argument(
        "--user-data-dir", type=_path, default=default_data_dir(), metavar="DIR", help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    folder, data_dir = options.folder, options.user_data_dir
    if data_dir.is_relative_to(folder):
        raise InputError(f"The data folder {data_dir} is inside {folder}. Choose another with --user-data-dir.")
    data_folders(folder)
    added, known, skipped = Counter[str](), 0, 0
    with closing(open_store(data_dir)) as store:
        for path, outcome in import_installation(folder, Importer(store, Content(data_dir))):
            place = path.relative_to(folder)
            if isinstance(outcome, Skipped):
                skipped += 1
                _say(f"Skipped {place}: {outcome.reason}")
            elif outcome.is_new:
                added[outcome.kind] += 1
                if outcome.note:
                    _say(f"Imported {place}, but {outcome.note}.")
            else:
                known += 1
    counts = ", ".join(f"{count:,} {kind}{'s' if count > 1 else ''}" for kind, count in sorted(added.items()))
    _say(f"Added {counts or 'nothing'} to {data_dir}. Already there: {known:,}. Skipped: {skipped:,}.")


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _say(text: str) -> None:
    """Print a line, replacing control characters and any that the terminal cannot encode."""
    printable = "".join(character if character.isprintable() else "?" for character in text)
    print(printable.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
