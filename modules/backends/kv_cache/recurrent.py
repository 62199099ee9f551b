"""Back ends of recurrent models. A sequence remembers a few of its states, and can go back only to those."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch
from safetensors.torch import load, save

from modules.backends.contract import MOST_GUESSES, Backend, Feed, Logits
from modules.kernels.checksums import verified, with_checksum

_RECENT: Final = 12 + MOST_GUESSES
_LANDMARKS: Final = 6
MOST_STATES: Final = _RECENT + _LANDMARKS + MOST_GUESSES + 1  # of one sequence, in the middle of a pass


@dataclass
class _Sequence:
    """States by length. They are never written in, so forks share them."""

    recent: dict[int, Any]
    """After the latest tokens, to go back to before a stop or a wrong guess."""
    landmarks: dict[int, Any]
    """Around prompt chunks: where turns begin and end."""

    @property
    def present(self) -> Any:
        return self.recent[max(self.recent)]


class RecurrentBackend(Backend):
    recurrent = True
    _initial: Any
    _state_bytes: int

    def cache_bytes(self, length: int) -> int:
        return MOST_STATES * self._state_bytes

    def open(self, source: Sequence[int] = ()) -> _Sequence:
        return _Sequence({0: self._initial}, {})

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        results = self._advance([feed._replace(sequence=feed.sequence.present) for feed in feeds])
        for (sequence, tokens, count, _), (_, states) in zip(feeds, results, strict=True):
            start = max(sequence.recent)
            after = dict(enumerate(states, start + len(tokens) - len(states) + 1))
            if not count:  # only a prompt is read without wanting logits
                sequence.landmarks = _latest(sequence.landmarks | {start: sequence.present} | after, _LANDMARKS)
            sequence.recent = _latest(sequence.recent | after, _RECENT)
        return [logits for logits, _ in results]

    def fork(self, sequence: _Sequence) -> _Sequence:
        return _Sequence(dict(sequence.recent), dict(sequence.landmarks))

    def rewind(self, sequence: _Sequence, length: int) -> int:
        known = {0: self._initial} | sequence.landmarks | sequence.recent
        sequence.recent = _latest({at: state for at, state in known.items() if at <= length}, _RECENT)
        sequence.landmarks = {at: state for at, state in sequence.landmarks.items() if at <= length}
        return max(sequence.recent)

    def reach(self, sequence: _Sequence, length: int) -> int:
        return max(at for at in (0, *sequence.landmarks, *sequence.recent) if at <= length)

    def rest(self, sequence: _Sequence) -> None:
        # One or two tokens before the end may yet be split differently by the text that follows.
        sequence.recent = _latest(sequence.recent, 3)

    def free(self, sequence: _Sequence) -> None:
        sequence.recent, sequence.landmarks = {}, {}

    def export(self, sequence: _Sequence, length: int) -> bytes:
        parts = self._as_tensors((sequence.landmarks | sequence.recent)[length])
        return with_checksum(save({str(index): part.contiguous().clone() for index, part in enumerate(parts)}))

    def restore(self, exported: bytes, length: int) -> _Sequence:
        parts = load(verified(exported))
        state = self._from_tensors([parts[str(index)] for index in range(len(parts))])
        return _Sequence({length: state}, {length: state})

    @abstractmethod
    def _as_tensors(self, state: Any) -> list[torch.Tensor]: ...

    @abstractmethod
    def _from_tensors(self, parts: list[torch.Tensor]) -> Any: ...

    @abstractmethod
    def _advance(self, feeds: Sequence[Feed]) -> list[tuple[Logits, list[Any]]]:
        """Each feed has a state in place of its sequence. Gives its logits, and the states after its last tokens."""


def _latest(states: dict[int, Any], count: int) -> dict[int, Any]:
    return dict(sorted(states.items())[-count:])
