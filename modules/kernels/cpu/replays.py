"""A model's recorded passes, one for each shape of batch."""

from collections.abc import Hashable
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.kernels.cpu.tape import EAGER, Scratch, Stream, Tape
from modules.kernels.ops import Batch, Forward, Pools
from modules.kernels.plans import HostArray, arrays_in, with_arrays

MOST_TAPES: Final = 96
MOST_LOGIT_ROWS: Final = 64  # a pass with more is not kept, because it would hold much memory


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

    def run(self, forward: Forward[HostArray], batch: Batch[HostArray], pools: Pools[HostArray]) -> NDArray[np.float32]:
        arrays = arrays_in(batch)
        key = (forward, id(pools), *(array.shape for array in arrays))
        if recorded := self._recorded.pop(key, None):
            for target, array in zip(recorded.inputs, arrays, strict=True):
                target[...] = array
        else:
            recorded = self._record(forward, with_arrays(batch, (array.copy() for array in arrays)), pools)
        if len(batch.logit_rows) <= MOST_LOGIT_ROWS:
            self._recorded[key] = recorded
            if len(self._recorded) > MOST_TAPES:
                del self._recorded[next(iter(self._recorded))]
        recorded.tape.replay()
        return recorded.logits.copy()

    def _record(self, forward: Forward[HostArray], batch: Batch[HostArray], pools: Pools[HostArray]) -> _Recorded:
        self.stream = tape = Tape(self._scratch)
        try:
            logits = forward(batch, pools)
        finally:
            self.stream = EAGER
        tape.finish()
        return _Recorded(inputs=arrays_in(batch), tape=tape, logits=logits)
