"""`tokenloom backup FILE` and `tokenloom restore FILE`."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Sequence
from pathlib import Path

from modules.app import flags
from modules.errors import InputError, TokenloomError
from modules.workspace.maintenance import restoring
from modules.workspace.maintenance.archive import write_archive


def backup(arguments: Sequence[str]) -> None:
    about = "Write the data folder, less its models and caches, to a ZIP file. A server may be running."
    options = _parser("backup", about, "the file to make, such as chats.zip").parse_args(arguments)
    file, data_dir = _absolute(options.file), _data_dir(options.user_data_dir)
    try:
        count = write_archive(data_dir, file)
    except KeyboardInterrupt:  # a script must not take it for success
        raise InputError("The backup was interrupted.") from None
    print(f"Backed up {data_dir} to {file}. Files: {count:,}.")


def restore(arguments: Sequence[str]) -> None:
    about = "Put a backup in the data folder's place. What it replaces is kept in the folder's replaced/."
    parser = _parser("restore", about, "from `tokenloom backup`, or a copy of the database, as in backups/")
    parser.add_argument(
        "--code", action=BooleanOptionalAction, help="whether to restore extensions and CMD_FLAGS.txt (default: ask)"
    )
    options = parser.parse_args(arguments)
    file, data_dir = _absolute(options.file), _data_dir(options.user_data_dir)

    def allows_code(names: Sequence[str]) -> bool:
        if not (is_allowed := _ask(names) if options.code is None else options.code):
            print("Its extensions and flags are left out, and yours stay. --code restores them.")
        return bool(is_allowed)

    try:
        replaced = restoring.restore(file, data_dir, allows_code)
    except TokenloomError as error:
        raise InputError(f"{error} Nothing was restored.") from error
    except KeyboardInterrupt:
        raise InputError("The restore was interrupted.") from None
    print(f"Restored {file} to {data_dir}.")
    if replaced:
        print(f"What it replaced is in {replaced}.")


def _parser(name: str, description: str, file_help: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"tokenloom {name}", description=description)
    parser.add_argument("file", metavar="FILE", help=file_help)
    parser.add_argument("--user-data-dir", metavar="DIR", help="default: the folder that `tokenloom` uses")
    return parser


def _data_dir(given: str | None) -> Path:
    """Return the data folder: the given one, or the server's, which CMD_FLAGS.txt may have moved."""
    return _absolute(given or flags.parse([]).user_data_dir)


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def _ask(names: Sequence[str]) -> bool:
    """Ask whether to restore these files of code. No answer, as in a script, means no."""
    print("This backup holds code, or flags that can run code, with all your rights:")
    for name in names:
        print(f"  {name!a}")  # escaped, so that a name cannot send control codes to the terminal
    try:
        return input("Restore these too? Say yes only if you trust the backup. [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
