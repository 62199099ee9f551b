"""A model's recorded passes, one for each shape of batch."""

from collections.abc import Callable, Hashable
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.kernels.cpu.tape import EAGER, Scratch, Stream, Tape
from modules.kernels.ops import Batch
from modules.kernels.plans import HostArray

MOST_TAPES: Final = 96
MOST_LOGIT_ROWS: Final = 64  # a pass with more is not kept, because it would hold much memory

Forward = Callable[[Batch[HostArray, Any], HostArray], NDArray[np.float32]]


class _Recorded(NamedTuple):
    inputs: list[HostArray]
    tape: Tape
    logits: NDArray[np.float32]


class Replays:
    """Records a forward the first time that a batch has some shape, and replays that from then on."""

    def __init__(self) -> None:
        self.stream: Stream = EAGER
        """Where the ops are to send their work."""
        self._scratch = Scratch()
        self._recorded: dict[Hashable, _Recorded] = {}  # the least recently used first

    def run(self, forward: Forward, batch: Batch[HostArray, Any], pool: HostArray) -> NDArray[np.float32]:
        arrays = [batch.tokens, batch.logit_rows, *batch.plan]
        key = (forward, id(pool), *(array.shape for array in arrays))
        if recorded := self._recorded.pop(key, None):
            for target, array in zip(recorded.inputs, arrays, strict=True):
                target[...] = array
        else:
            recorded = self._record(forward, type(batch.plan), [array.copy() for array in arrays], pool)
        if len(batch.logit_rows) <= MOST_LOGIT_ROWS:
            self._recorded[key] = recorded
            if len(self._recorded) > MOST_TAPES:
                del self._recorded[next(iter(self._recorded))]
        recorded.tape.replay()
        return recorded.logits.copy()

    def _record(self, forward: Forward, plan_type: type[Any], inputs: list[HostArray], pool: HostArray) -> _Recorded:
        tokens, logit_rows, *plan = inputs
        self.stream = tape = Tape(self._scratch)
        try:
            logits = forward(Batch(tokens=tokens, logit_rows=logit_rows, plan=plan_type(*plan)), pool)
        finally:
            self.stream = EAGER
        tape.finish()
        return _Recorded(inputs=inputs, tape=tape, logits=logits)
