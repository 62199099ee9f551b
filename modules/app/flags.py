"""The command line. It imports nothing heavy, so that `--help` is quick."""

import argparse
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Final

from modules.app.foreign_flags import refuse_foreign_flags
from modules.app.load_flags import add_load_flags
from modules.core.command_words import split_words
from modules.core.files import File
from modules.core.load_option_types import absolute_path
from modules.core.load_options import DEFAULT_MODEL
from modules.errors import InputError
from modules.storage.content import default_data_dir

# A backslash continues a line where it stands alone or follows a flag. After a value it ends a Windows path.
_CONTINUATION: Final = re.compile(r"(?<!\S)(--[\w-]+|)\\$")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the server's flags. Those in the data folder's CMD_FLAGS.txt come first, so the command line wins."""
    flags = parser()
    path = parse_words(flags, arguments).user_data_dir / "CMD_FLAGS.txt"
    flags.prog, flags.usage = str(path), argparse.SUPPRESS  # any mistake that is left is the file's
    try:
        lines = _read(path).splitlines() if path.exists() else []
        uncommented = (line for line in lines if not line.lstrip().startswith("#"))
        saved = split_words(" ".join(_CONTINUATION.sub(r"\1", line.strip()) for line in uncommented))
        return parse_words(flags, [*saved, *arguments])
    except (ValueError, argparse.ArgumentTypeError) as error:
        flags.error(str(error))


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        "tokenloom",
        usage="%(prog)s [flags]",
        description="Chat, write and script with a local language model.",
        epilog="Other commands: `tokenloom import FOLDER` moves you in, `tokenloom backup FILE` and "
        "`tokenloom restore FILE` save and bring back your data, and `tokenloom bench` measures this machine.",
    )

    page = flags.add_argument_group("Page")
    page.add_argument("--chat", "--cai-chat", dest="tab", action="store_const", const="chat", help="Open on Chat.")
    page.add_argument("--notebook", dest="tab", action="store_const", const="notebook", help="Open on Notebook.")
    flags.set_defaults(tab="default")
    page.add_argument("--auto-launch", action="store_true", help="Open the page in a browser.")
    page.add_argument(
        "--extensions", nargs="+", action="extend", default=[], metavar="NAME", help="Extensions to run, in order."
    )
    page.add_argument("--verbose", action="store_true", help="Print each prompt.")

    add_load_flags(flags, default_model=f"the last one, else {DEFAULT_MODEL}")

    files = flags.add_argument_group("Files")
    files.add_argument(
        "--user-data-dir",
        type=_path,
        default=default_data_dir(),
        metavar="DIR",
        help="Chats, and your own characters, presets and extensions. Default: your platform's data folder.",
    )
    files.add_argument(
        "--settings", type=_path, metavar="FILE", help="Extension params. Default: settings.yaml in the data folder."
    )

    network = flags.add_argument_group("Network")
    network.add_argument("--listen-port", type=_port, default=7860, metavar="N", help="Default: %(default)s.")
    network.add_argument("--listen", action="store_true", help="Let other machines connect, with a login.")
    network.add_argument("--listen-host", metavar="HOST", help="The address or name to serve on.")
    network.add_argument("--gradio-auth", type=_logins, metavar="USER:PASSWORD", help="Logins, separated by commas.")
    network.add_argument(
        "--gradio-auth-path", dest="gradio_auth", type=_logins_in, metavar="FILE", help="The same, from a file."
    )
    network.add_argument("--ssl-certfile", type=_path, metavar="FILE", help="Serve HTTPS with this certificate.")
    network.add_argument("--ssl-keyfile", type=_path, metavar="FILE", help="Its key, if that is a file of its own.")
    network.add_argument("--api", action="store_true", help="Changes nothing: the API is always served.")
    network.add_argument("--api-key", metavar="KEY", help="A key that every client must send.")
    network.add_argument(
        "--cors-origins",
        nargs="+",
        action="extend",
        default=[],
        metavar="ORIGIN",
        help="Web pages that may call the API.",
    )
    network.add_argument("--nowebui", action="store_true", help="Serve the APIs without the page.")
    refuse_foreign_flags(flags)
    return flags


def bench_parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("tokenloom bench", description="Measure how fast a model runs on this machine.")
    flags.add_argument("--rounds", type=int, choices=range(1, 6), default=3, help="Default: %(default)s.")
    flags.add_argument(
        "--tokens", type=_count, default=96, metavar="N", help="Tokens in each reply. Default: %(default)s."
    )
    add_load_flags(flags, default_model=DEFAULT_MODEL)
    flags.set_defaults(model=DEFAULT_MODEL)
    return flags


def parse_words(flags: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, and suggest the nearest spelling of a flag that does not exist."""
    parsed, unknown = flags.parse_known_args(words)
    if unknown:
        known = re.findall(r"(?:\n  |, )(--[\w-]+)", flags.format_help())
        hints = "".join(f". Did you mean {flag}?" for flag in get_close_matches(unknown[0].split("=")[0], known, 1))
        flags.error(f"unrecognized arguments: {' '.join(unknown)}{hints}")
    return parsed


def _path(text: str) -> Path:
    try:
        return absolute_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, not {text!r}")
    return int(text)


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError(f"ports go up to 65535, not {text}")
    return int(text)


def _read(path: Path) -> str:
    try:
        return File.read(path).text()
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _logins_in(path: str) -> list[tuple[str, str]]:
    return _logins(",".join(filter(None, (line.strip().rstrip(",") for line in _read(_path(path)).splitlines()))))


def _logins(text: str) -> list[tuple[str, str]]:
    logins = [login.strip().partition(":")[::2] for login in text.split(",")]
    if not all(user and password for user, password in logins):
        raise argparse.ArgumentTypeError("each login must be USER:PASSWORD")
    return logins
