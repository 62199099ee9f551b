"""Replay small passes as CUDA graphs. Launching their hundreds of kernels one by one takes longer than running them."""

import logging
from collections.abc import Callable, Hashable
from typing import Final, NamedTuple

import torch

from modules.errors import describe
from modules.kernels.gpu.transfers import Staging
from modules.kernels.ops import Batch, Forward, Pools
from modules.kernels.plans import HostArray, arrays_in, with_arrays

logger = logging.getLogger(__name__)

MOST_ROWS: Final = 64
MOST_GRAPHS: Final = 48

Replay = Callable[[], torch.Tensor]
Record = Callable[[Replay], Replay]


class _Graph(NamedTuple):
    inputs: Staging
    replay: Replay


class Graphs:
    """A graph for each forward and batch shape. Without `record`, or once that has failed, every pass is eager."""

    def __init__(self, device: torch.device, record: Record | None) -> None:
        self._device, self._record = device, record
        self._graphs: dict[Hashable, _Graph] = {}  # the least recently used first

    def run(self, forward: Forward[torch.Tensor], batch: Batch[HostArray], pools: Pools[torch.Tensor]) -> torch.Tensor:
        arrays = arrays_in(batch)
        key = (forward, *(array.shape for array in arrays))
        if graph := self._graphs.pop(key, None):
            self._graphs[key] = graph
            graph.inputs.fill(arrays)  # its last pass has finished, because that pass's logits were read
            return graph.replay()
        inputs = Staging(arrays, self._device)
        uploaded = with_arrays(batch, iter(inputs.tensors))
        logits = forward(uploaded, pools)  # this also compiles its kernels, which cannot be done while recording
        if self._record and len(batch.logit_rows) == len(batch.tokens) <= MOST_ROWS:
            try:
                replay = self._record(lambda: forward(uploaded, pools))
                self._graphs[key] = _Graph(inputs=inputs, replay=replay)
            except torch.OutOfMemoryError:
                pass  # a later pass of this shape may find room
            except RuntimeError as error:
                logger.warning("CUDA graphs do not work here, so decoding is slower: %s", describe(error))
                self._record = None
            if len(self._graphs) > MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        return logits


class CudaRecorder:
    """Captures CUDA graphs. They share one memory pool, so a result is valid only until the next replay."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, step: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
            logits = step()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay
