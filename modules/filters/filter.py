"""The public protocol of a filter."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

import numpy as np
from numpy.typing import NDArray

from modules.errors import InputError
from modules.filters.vocabulary import Vocabulary


class Filter:
    """Decides which tokens may come next, on the engine's thread. It has state, so each job needs a new one."""

    trigger: str | None = None
    """If set, the filter begins once the reply has this text in it, such as `</think>`."""
    vocabulary: Vocabulary
    _has_job = False

    def start(self) -> None:
        """Prepare. It is called in the caller's thread, once `vocabulary` is set and before anything streams."""

    def allowed(self) -> Iterable[int] | NDArray[np.bool_] | None:
        """Return the ids that may come next, a mask over all ids, or None for any. `vocabulary.ends` end a reply."""
        return None

    def apply(self, logits: NDArray[np.float32], tokens: NDArray[np.int64]) -> NDArray[np.float32] | None:
        """Change the logits in place, or return new ones. `tokens` is the prompt and the reply so far."""
        if (allowed := self.allowed()) is not None:
            given = allowed if isinstance(allowed, np.ndarray) else np.array(list(allowed))
            mask = np.zeros(max(len(logits), len(self.vocabulary.pieces)), np.bool_)
            if given.dtype == np.bool_:
                mask[: len(given)] = given
            else:
                mask[self.vocabulary.checked(given)] = True
            logits[~mask[: len(logits)]] = -np.inf
        return None

    def accept(self, token: int) -> None:
        """Take note of a token that is now part of the reply."""

    def forced(self) -> Sequence[int]:
        """Return the tokens that are certain to come next. They are computed in one pass."""
        return ()

    def finished(self) -> bool:
        """Whether the reply is complete, and ends here."""
        return False

    def copy(self) -> Self:
        """Return an independent copy, for beams and for backtracking from a banned phrase."""
        return copy.deepcopy(self)


@contextmanager
def claiming() -> Iterator[Callable[[Filter], Filter]]:
    """Mark filters as used. If the request is then refused, they are free again."""
    with ExitStack() as undo:
        yield lambda filter: _claim(filter, undo)
        undo.pop_all()


def _claim(filter: Filter, undo: ExitStack) -> Filter:
    if filter._has_job:
        raise InputError(f"This {type(filter).__name__} already belongs to a job. Give each prompt a new filter.")
    filter._has_job = True
    undo.callback(setattr, filter, "_has_job", False)
    return filter
