"""What kernels need to know of a batch, as arrays. It is worked out on the host, once for all layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from modules.kernels.ops import Extent, Rotary, Run


class AttentionPlan(NamedTuple):
    cos: Any
    sin: Any
    slots: Any
    """Each token's block, times the block size, plus its place there."""
    spans: Any
    """A few tokens of one sequence: the first of them, how many, its position, and the row of `tables`."""
    tables: Any


class RunPlan(NamedTuple):
    runs: Any
    """A sequence's first token in the batch, its tokens, and the slot that it starts from."""
    keep: Any
    """The slot for the state after each token, or -1."""


def plan_attention(extents: Sequence[Extent], rotary: Rotary, block: int, span: int, width: int = 0) -> AttentionPlan:
    tables = np.zeros((len(extents), width or max(len(extent.blocks) for extent in extents)), np.int64)
    places: list[tuple[int, int]] = []
    spans = []
    for row, (position, count, blocks) in enumerate(extents):
        tables[row, : len(blocks)] = blocks
        spans += [(len(places) + at, min(span, count - at), position + at, row) for at in range(0, count, span)]
        places += [(row, position + at) for at in range(count)]
    table_rows, positions = np.array(places, np.int64).T
    angles = positions[:, None].astype(np.float32) * rotary.frequencies.numpy()
    cos, sin = (turn(angles) * np.float32(rotary.scale) for turn in (np.cos, np.sin))
    slots = tables[table_rows, positions // block] * block + positions % block
    return AttentionPlan(cos, sin, slots, np.array(spans, np.int64), tables)


def plan_runs(runs: Sequence[Run]) -> RunPlan:
    table: list[tuple[int, int, int]] = []
    keep: list[int] = []
    for source, length, targets in runs:
        table.append((len(keep), length, source))
        keep += [*[-1] * (length - len(targets)), *targets]
    return RunPlan(np.array(table, np.int64), np.array(keep, np.int64))
