"""`--weights int8`. A word holds [2 columns, 2 rows] of signed bytes."""

from typing import Any, Final

import numpy as np
import torch
from llvmlite import ir

from modules.kernels.cpu.vectors import LANES, Vectors
from modules.kernels.formats.quantised import QuantisedFormat


class Int8(QuantisedFormat):
    name, bits, dtype = "int8", 8, np.int8
    input_bits = 12  # the most with which a group's sum fits in 32 bits
    peak_levels = (126.0, 126.5, 127.0, 127.5, 128.0)

    def pack_word(self, pairs: Any, step: int, at: int) -> Any:
        return pairs[2 * step, at] | pairs[2 * step + 1, at] << 16

    def read_level(self, packed: Any, lane: int, odd: int, column: int) -> Any:
        return np.int8(packed[((column // 2 * LANES + lane) * 2 + column % 2) * 2 + odd])

    def emit_unpack(self, vectors: Vectors, packed: ir.Value, step: int) -> list[ir.Value]:
        builder, shorts = vectors.builder, vectors.shorts
        both = vectors.load(vectors.at(packed, step, 4 * LANES), shorts)
        return [builder.shl(both, shorts(8)), builder.and_(both, shorts(-256))]

    def gpu_levels(self, packed: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(packed, 2, (-1, LANES, 2, 2)).permute(0, 3, 5, 1, 2, 4)


INT8: Final = Int8()
