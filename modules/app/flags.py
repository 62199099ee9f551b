"""The command line. It imports nothing heavy, so that `--help` is instant."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from modules.app.foreign_flags import refuse_foreign_flags
from modules.core.command_words import split_words
from modules.core.files import File
from modules.core.load_options import DEFAULT_MODEL
from modules.errors import InputError
from modules.storage.content import default_data_dir

# A backslash continues a line where it stands alone or follows a flag. After a value it ends a Windows path.
_CONTINUATION: Final = re.compile(r"(?<!\S)(--[\w-]+|)\\$")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Those in the data folder's CMD_FLAGS.txt come first, so that the command line wins."""
    flags = parser()
    path = flags.parse_args(arguments).user_data_dir / "CMD_FLAGS.txt"
    flags.prog, flags.usage = str(path), argparse.SUPPRESS  # any mistake that is left is the file's
    try:
        lines = _read(path).splitlines() if path.exists() else []
        uncommented = (line for line in lines if not line.lstrip().startswith("#"))
        saved = split_words(" ".join(_CONTINUATION.sub(r"\1", line.strip()) for line in uncommented))
        return flags.parse_args([*saved, *arguments])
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

    page = flags.add_argument_group("page")
    page.add_argument("--chat", "--cai-chat", dest="tab", action="store_const", const="chat", help="open on Chat")
    page.add_argument("--notebook", dest="tab", action="store_const", const="notebook", help="open on Notebook")
    flags.set_defaults(tab="default")
    page.add_argument("--auto-launch", action="store_true", help="open the page in a browser")
    page.add_argument(
        "--extensions", nargs="+", action="extend", default=[], metavar="NAME", help="extensions to run, in order"
    )
    page.add_argument("--verbose", action="store_true", help="print each prompt")

    _add_model_flags(flags, default_help=f"the last one, else {DEFAULT_MODEL}")

    files = flags.add_argument_group("files")
    files.add_argument(
        "--user-data-dir",
        type=_path,
        default=default_data_dir(),
        metavar="DIR",
        help="chats, and your own characters, presets and extensions (default: your platform's data folder)",
    )
    files.add_argument(
        "--settings", type=_path, metavar="FILE", help="extension params (default: settings.yaml in the data folder)"
    )

    network = flags.add_argument_group("network")
    network.add_argument("--listen-port", type=_port, default=7860, metavar="N", help="default: %(default)s")
    network.add_argument("--listen", action="store_true", help="let other machines connect, with a login")
    network.add_argument("--listen-host", metavar="HOST", help="the address or name to serve on")
    network.add_argument("--gradio-auth", type=_logins, metavar="USER:PASSWORD", help="logins, separated by commas")
    network.add_argument(
        "--gradio-auth-path", dest="gradio_auth", type=_logins_in, metavar="FILE", help="the same, from a file"
    )
    network.add_argument("--ssl-certfile", type=_path, metavar="FILE", help="serve HTTPS with this certificate")
    network.add_argument("--ssl-keyfile", type=_path, metavar="FILE", help="its key, if that is a file of its own")
    network.add_argument("--api", action="store_true", help="changes nothing: the API is always served")
    network.add_argument("--api-key", metavar="KEY", help="a key that every client must send")
    network.add_argument(
        "--cors-origins",
        nargs="+",
        action="extend",
        default=[],
        metavar="ORIGIN",
        help="web pages that may call the API",
    )
    network.add_argument("--nowebui", action="store_true", help="serve the APIs without the page")
    refuse_foreign_flags(flags)
    return flags


def bench_parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("tokenloom bench", description="Measure how fast a model runs on this machine.")
    flags.add_argument("--rounds", type=int, choices=range(1, 6), default=3, help="default: %(default)s")
    flags.add_argument("--tokens", type=_count, default=96, metavar="N", help="of each reply (default: %(default)s)")
    _add_model_flags(flags, default_help=DEFAULT_MODEL)
    flags.set_defaults(model=DEFAULT_MODEL)
    return flags


def _add_model_flags(flags: argparse.ArgumentParser, default_help: str) -> None:
    model, speed, memory, rwkv, other = map(
        flags.add_argument_group, ("model", "speed", "memory and GPUs", "RWKV", "GGUF files and remote servers")
    )
    model.add_argument(
        "--model",
        help=f"a Hub id, folder, .pth, .gguf, name under --model-dir or server URL (default: {default_help})",
    )
    model.add_argument(
        "--model-dir", type=_path, metavar="DIR", help="your models (default: models in the data folder)"
    )
    model.add_argument(
        "--lora", nargs="*", action="extend", metavar="X", help="PEFT LoRA adapters: Hub ids, folders or names"
    )
    model.add_argument(
        "--lora-dir", type=_path, metavar="DIR", help="your adapters (default: loras in the data folder)"
    )
    memory.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    speed.add_argument("--threads", type=_count, metavar="N", help="CPU threads (default: one a core)")
    memory.add_argument("--ctx-size", type=_count, metavar="N", help="limit the context to N tokens")
    memory.add_argument(
        "--cache-size", type=float, metavar="GB", help="memory for caches (default: half of what the model leaves free)"
    )
    memory.add_argument(
        "--weights", choices=("exact", "int8", "int4"), help="default: exact. int8 and int4 are faster and less exact"
    )
    for bits in (8, 4):
        same = f"the same as --weights int{bits}"
        memory.add_argument(
            f"--load-in-{bits}bit",
            dest="weights",
            action="store_const",
            const=f"int{bits}",
            help=same,
        )
    speed.add_argument("--tuned-gpu", action="store_true", help="run tuned forwards on an NVIDIA GPU (experimental)")
    memory.add_argument("--auto-devices", "--disk", action="store_true", help="spread over GPUs, memory and the disk")
    memory.add_argument("--gpu-memory", nargs="+", metavar="GIB", help="the most for weights on each GPU: 10 3500MiB")
    memory.add_argument(
        "--cpu-memory", metavar="GIB", help="the most for weights in main memory; the rest stay on disk"
    )
    memory.add_argument(
        "--cache-type", choices=("float32", "float16"), help="default: float32, and float16 with quantised weights"
    )
    speed.add_argument(
        "--draft-model",
        metavar="X",
        help="a small model of the same family, remembered for this model ('none' forgets)",
    )
    speed.add_argument("--no-speculation", action="store_true", help="do not guess tokens ahead; the text is the same")
    speed.add_argument("--general-path", action="store_true", help="run the model's own code, not a tuned forward")
    rwkv.add_argument("--rwkv-state", type=_path, metavar="FILE", help="a state-tuning file for the RWKV model")
    rwkv.add_argument(
        "--state-cache-size", type=float, default=2, metavar="GB", help="disk for RWKV chats' states (default: 2)"
    )
    rwkv.add_argument("--rwkv-strategy", metavar="S", help="such as 'cpu fp32' or 'cuda fp16'")
    model.add_argument("--trust-remote-code", action="store_true", help="run the Python code that comes with a model")

    other.add_argument("--gpu-layers", type=int, metavar="N", help="layers that llama-server puts on the GPU")
    other.add_argument("--extra-flags", metavar="FLAGS", help="more flags for llama-server")
    other.add_argument("--remote-key", metavar="KEY", help="the API key of a remote server")
    other.add_argument("--remote-model", metavar="NAME", help="which of a remote server's models (default: its first)")


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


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
