"""Flags of text-generation-webui that are not ours. Each is refused with what to do instead."""

import argparse
from typing import Final

INSTEAD: Final = {
    "--admin-key": "One key guards every route: use --api-key.",
    "--api-port": "One port serves the page and the API: use --listen-port.",
    "--bf16": "A checkpoint runs in its own type, so leave it out. For less memory, use --weights int8.",
    "--disk-cache-dir": "Offloaded weights go to your platform's cache folder. On Linux, set XDG_CACHE_HOME.",
    "--idle-timeout": "Unload the model on the Model tab, or post to /v1/internal/model/unload.",
    "--model-menu": "Choose a model on the Model tab, or use --model.",
    "--multi-user": "All who log in share the same chats. Give each user a server, with its own --user-data-dir.",
    "--no-cache": "To give the cache less memory, use --cache-size.",
    "--no-stream": "Streaming does not slow the model, so leave it out. In an API request, set stream to false.",
    "--rwkv-cuda-on": "For fast RWKV kernels on a GPU, use --tuned-gpu.",
    "--share": "It would send your chats through another host. Use --listen, or an SSH tunnel.",
    "--subpath": "Serve on a port or a host name of its own: use --listen-port or --listen-host.",
}


class _Refusal(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        [flag] = self.option_strings
        parser.exit(2, f"{parser.prog}: there is no {flag}. {INSTEAD[flag]}\n")


def refuse_foreign_flags(parser: argparse.ArgumentParser) -> None:
    for flag in INSTEAD:
        parser.add_argument(flag, action=_Refusal, nargs="?", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
