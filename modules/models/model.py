"""The interface of a loaded model. Callers ask what it can do, and never where it runs."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, Self

from modules.core.messages import THINK, Chat, Prompt
from modules.core.settings import Settings
from modules.core.stopping import StopRules
from modules.engine.engine import BackendChange
from modules.engine.job import Task, Update
from modules.errors import InputError
from modules.filters import Filter, Vocabulary

_AROUND_A_TURN: Final = 8  # tokens that a chat template adds, at most


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a model can do beyond continuing a text."""

    filters: bool = False
    """Filters, logits processors, token healing and a thinking budget of ours, which all need its logits."""
    logprobs: bool = False
    """Whether it is known to take a request for them."""
    exact_counts: bool = False
    """Whether its tokens are counted here, and so quickly."""
    prefix_cache: bool = False
    """Whether it has one here, so that a prompt can be prefilled ahead."""
    speculation: bool = False
    """Whether it can verify a draft model's tokens."""
    disk_cache: bool = False
    """Whether `keep_on_disk` does anything."""
    own_template: bool = False
    """Whether it takes a Chat as its prompt, images included. The rest describe such a model."""
    tools: bool = False
    forced_calls: bool = False
    """Whether a forced tool call is the whole of its answer."""
    calls_with_schema: bool = False
    """Whether a reply may call a tool although it has a schema."""


class JobRequest(NamedTuple):
    """One prompt, and so `settings.n` jobs."""

    prompt: Prompt
    settings: Settings
    first_index: int
    filters: Callable[[Sequence[int]], list[list[Filter]]] | None
    """Gives each job's filters, for the prompt's tokens."""
    send: Callable[[Update], None]


class Jobs(NamedTuple):
    tasks: Sequence[Task]
    rules: StopRules
    dropped_tokens: int
    healed: str = ""


class Model(ABC):
    """Use it in a `with` block, or call `close`, to give back what it holds at once."""

    description: str
    path: Literal["tuned", "general", "remote"]
    """Which code runs it, for people to read."""
    capabilities: Capabilities
    context_size: int | None
    vocabulary: Vocabulary | None = None
    """None if its tokenizer is on another server."""
    revision: str = ""
    """The Hub's commit, or when the files last changed. A remote server does not tell."""
    lora: tuple[str, ...] = ()
    """The names of the adapters that were added to its weights."""
    draft: str | None = None
    """The name of its draft model."""
    suggested_draft: str | None = None
    """The Hub id of a draft model that would speed it up, if it has none."""

    def __init__(self, name: str, release: Callable[[], None]) -> None:
        self.name = name
        self._release = weakref.finalize(self, release)  # also at exit, when no thread may be in the middle of a step

    @abstractmethod
    def make_jobs(self, request: JobRequest) -> Jobs:
        """Fit the prompt to the context and prepare its jobs. Raise InputError for what cannot be honoured."""

    @abstractmethod
    def submit(self, tasks: Sequence[Task]) -> None:
        """Start jobs that `make_jobs` made, as one request."""

    @abstractmethod
    def encode(self, text: str) -> list[int] | None:
        """Return a prompt's tokens, with its BOS. None if the server does not tell."""

    @abstractmethod
    def count_text(self, text: str) -> int:
        """Count a text's tokens, or estimate them."""

    def add_draft(self, name: str, attach: BackendChange) -> None:
        """Let `attach` give its back end a draft model, between two steps. Only one with `suggested_draft` can."""
        raise NotImplementedError

    def count_tokens(self, prompt: Prompt) -> int:
        if isinstance(prompt, Chat):
            text = "\n".join(message.prompt_text for message in prompt.messages)
            return self.count_text(text) + _AROUND_A_TURN * (len(prompt.messages) + 1)
        return self.count_text(prompt) if isinstance(prompt, str) else len(prompt)

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise InputError("This needs the model's tokenizer, and a remote model's is on its own server.")
        return self.vocabulary

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.require_vocabulary().tokenizer.piece, tokens)).decode(errors="replace")

    def hidden_tokens(self, settings: Settings) -> frozenset[int]:
        """Return the tokens that add nothing to a reply's text."""
        if self.vocabulary is None:
            return frozenset()
        return self.vocabulary.specials if settings.skip_special_tokens else self.vocabulary.ends

    def ends_in_thinking(self, prompt: Prompt) -> bool:
        """Whether the prompt ends by opening the model's reasoning, as some chat templates do."""
        if isinstance(prompt, Chat) or not (isinstance(prompt, str) or self.vocabulary):
            return False
        tail = prompt[-2 * len(THINK) :]
        return (tail if isinstance(tail, str) else self.decode(tail)).rstrip().endswith(THINK)

    def cached_tokens(self, tokens: Sequence[int]) -> int:
        """Return how many of a prompt's tokens are in the prefix cache, as far as is known. Thread-safe."""
        return 0

    def keep_on_disk(self, prompt: Sequence[int]) -> None:  # noqa: B027
        """Save the model's state after the coming reply to this prompt."""

    def is_reachable(self) -> bool:
        """Whether its server answers. This may take seconds."""
        return True

    def close(self) -> None:
        """Cancel the jobs that are still running, and unload."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
