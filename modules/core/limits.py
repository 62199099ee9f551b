"""Every limit on what users and clients bring. docs/limits.md explains each, and a test keeps the two in step."""

from typing import Final

from modules.errors import InputError

MB: Final = 2**20

# Requests
LARGEST_REQUEST: Final = 64 * MB  # images for a remote model come inline
MOST_REQUEST_VALUES: Final = 2_000_000  # parsed, each takes twenty times its bytes
DEEPEST_NESTING: Final = 100
MOST_JOBS: Final = 256
JOBS_OF_A_REQUEST: Final = 32  # the most that one request counts for in the queue
MOST_REPLIES: Final = 2048
MOST_MESSAGES: Final = 50_000
MOST_TOOLS: Final = 1024
LARGEST_REMOTE_ANSWER: Final = 64 * MB

# Prompts and settings
LONGEST_PROMPT: Final = 8_000_000  # about two million tokens
LENGTH_WITHOUT_CONTEXT: Final = 8192  # of a reply that has no limit of its own
MOST_CHOICES: Final = 128
MOST_BEAMS: Final = 32
MOST_LOGPROBS: Final = 100
MOST_STOPS: Final = 1024
LONGEST_STOP: Final = 4096
MOST_PHRASES: Final = 20_000
LONGEST_SETTING: Final = 1_000_000
LONGEST_GBNF: Final = 200_000  # it is parsed in Python
CONSTRAINT_SECONDS: Final = 2

# Templates and lorebooks
TEMPLATE_SECONDS: Final = 2
TEMPLATE_MEMORY: Final = 256 * MB
LORE_SECONDS: Final = 2
MOST_LORE_ENTRIES: Final = 20_000

# Files
LARGEST_FILE: Final = 256 * MB
MOST_FILE_VALUES: Final = 10_000_000
MOST_ARCHIVE_MEMBERS: Final = 10_000
LARGEST_YAML: Final = 1 * MB  # its parser is a hundred times slower than JSON's
MOST_YAML_ALIASES: Final = 8  # each can double what a file stands for
LARGEST_CARD: Final = 32 * MB
MOST_PIXELS: Final = 80_000_000
LARGEST_DOCUMENT: Final = 8 * MB  # a browser's text box cannot bear much more
LARGEST_ATTACHMENT: Final = 64 * MB
LONGEST_ATTACHMENT: Final = 4_000_000
MOST_PDF_PAGES: Final = 3000
PDF_SECONDS: Final = 180


def require_size(name: str, size: int, limit: int = LARGEST_FILE) -> None:
    if size > limit:
        raise InputError(f"{name} is larger than the limit of {limit // MB} MB.")


def require_at_most(name: str, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(f"{name} has more than {limit:,} {things}.")


def json_values(data: bytes) -> int:
    """Return an upper bound on the number of values in JSON, without parsing it."""
    return sum(map(data.count, b",[{"))


def require_shallow(name: str, value: object) -> None:
    """Refuse deep nesting, because the code that reads it recurses, and some of that is native."""
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        nested = [each for each in level if isinstance(each, (dict, list, tuple))]
        if not nested:
            return
        distinct = {id(each): each for each in nested}.values()  # a value may hold itself
        level = [item for each in distinct for item in (each.values() if isinstance(each, dict) else each)]
    raise InputError(f"{name} is nested more than {DEEPEST_NESTING} levels deep.")
