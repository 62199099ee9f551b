"""A script that runs a command for as long as its own input stays open. It imports nothing of ours.

The system closes that pipe however Tokenloom ends. Linux's parent-death signal cannot do this alone: it comes when the
*thread* that started a child ends.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Final

_PR_SET_PDEATHSIG: Final = 1


def main(command: list[str]) -> int:
    parent = os.getppid()
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, preexec_fn=_die_with_parent if sys.platform == "linux" else None
    )

    def watch() -> None:
        os.read(0, 1)
        child.kill()

    signal.signal(signal.SIGTERM, lambda *_: child.kill())
    threading.Thread(target=watch, daemon=True).start()
    while child.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.5)
        if os.getppid() != parent:  # a fork of the parent may still hold the pipe
            child.kill()
    if child.returncode < 0:
        print(f"error: it was ended by the signal {signal.strsignal(-child.returncode)!r}", flush=True)
    return abs(child.returncode)


def _die_with_parent() -> None:
    """Have Linux kill the child if the watchdog itself is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
