"""The program's entry point: choose the command, or start the server."""

import errno
import logging
import os
import secrets
import signal
import socket
import ssl
import sys
import webbrowser
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Final

from modules.app import flags
from modules.errors import InputError, TokenloomError

logger = logging.getLogger(__name__)

_EVERY_ADDRESS: Final = "0.0.0.0"


def main(arguments: Sequence[str] | None = None) -> None:
    run = _command(sys.argv[1:] if arguments is None else arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("modules").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 0
    try:
        with suppress(KeyboardInterrupt):
            run()
    except TokenloomError as error:
        logger.error("%s", error)
        status = 1
    # Everything is saved. A download or a load cannot be interrupted, and an ordinary exit would wait for it.
    sys.stdout.flush()
    os._exit(status)


def _command(arguments: Sequence[str]) -> Callable[[], None]:
    """Return the command to run. Each imports its modules late, so that `--help` is quick."""
    match arguments:
        case ["import", *rest]:
            return partial(import_module("modules.app.import_command").main, rest)
        case ["backup" | "restore" as name, *rest]:
            return partial(getattr(import_module("modules.app.backup_commands"), name), rest)
        case ["bench", *rest]:
            options = flags.parse_words(flags.bench_parser(), rest)
            return lambda: import_module("modules.app.bench").bench(options)
    return partial(_bind_and_serve, flags.parse(arguments))


def _bind_and_serve(options: Namespace) -> None:
    if options.verbose:
        logging.getLogger("modules.prompts").setLevel(logging.DEBUG)
    _check_certificate(options)
    with _bind(options) as listener:
        _serve(options, listener)


def _check_certificate(options: Namespace) -> None:
    if options.ssl_keyfile and not options.ssl_certfile:
        raise InputError("--ssl-keyfile needs --ssl-certfile.")
    try:
        if options.ssl_certfile:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.ssl_certfile, options.ssl_keyfile, "")
    except OSError as error:
        raise InputError(f"Cannot use {options.ssl_certfile} and its key as PEM files: {error.strerror}.") from None


def _bind(options: Namespace) -> socket.socket:
    """Open the listening socket. This comes before the slow imports, so that a busy port is reported at once."""
    host, port = options.listen_host or (_EVERY_ADDRESS if options.listen else "127.0.0.1"), options.listen_port
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a token can wait 40 ms for an ACK
        return listener
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} is in use. Stop what uses it, or choose another with --listen-port."
            ) from None
        raise InputError(f"Cannot serve on {host}, port {port}: {error.strerror}.") from None


def _serve(options: Namespace, listener: socket.socket) -> None:
    from modules.weights.download.hub import disable_telemetry

    disable_telemetry()
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    from modules.app.server import Access, Server, build_app
    from modules.workspace.workspace import open_workspace

    address, port = listener.getsockname()[:2]
    origins = [origin.lower().rstrip("/") for given in options.cors_origins for origin in given.split(",")]
    access = Access(
        address=address, name=options.listen_host, logins=options.gradio_auth, key=options.api_key, origins=origins
    )
    if access.is_public and not (access.logins or access.key):
        access = replace(access, logins=[("tokenloom", password := secrets.token_urlsafe(12))])
        logger.info("Log in as tokenloom, with the password %s. Choose your own with --gradio-auth.", password)
    host = "127.0.0.1" if address == _EVERY_ADDRESS else f"[{address}]" if ":" in address else address
    url = f"{'https' if options.ssl_certfile else 'http'}://{host}:{port}"
    with closing(open_workspace(options)) as workspace:

        def on_ready() -> None:
            logger.info("Tokenloom is at %s", url)
            workspace.host.start()
            if options.auto_launch:
                webbrowser.open(url)

        app = build_app(workspace, None if options.nowebui else options.tab, access)
        Server(app, on_ready, options.ssl_certfile, options.ssl_keyfile).run([listener])
