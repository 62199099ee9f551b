"""Try a large grammar in a process of its own first.

llguidance follows rules and references by native recursion. A chain of a few thousand overflows the stack, which would
end the server, and nothing can interrupt a compilation that takes minutes.
"""

import subprocess
import sys
from functools import lru_cache
from typing import Final

from modules.errors import InputError
from modules.limits import CONSTRAINT_SECONDS

HARMLESS: Final = 4000  # characters, too few to nest that deep
# Its stack is smaller than that of any thread which will compile the grammar again.
_TRIAL: Final = """
import sys, threading, llguidance
threading.stack_size(2**20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


def require_survivable(grammar: str) -> None:
    if len(grammar) > HARMLESS:
        _try_out(grammar)


@lru_cache(maxsize=32)
def _try_out(grammar: str) -> None:
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=CONSTRAINT_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise InputError(f"it takes more than {CONSTRAINT_SECONDS} seconds to compile") from None
    except subprocess.CalledProcessError:
        raise InputError("its rules or references form too long a chain") from None
