"""`--weights int4`, and the self-draft. A word holds 4 columns, a byte each, with the even row in the low nibble."""

from typing import Any, Final

import numpy as np
import torch

from modules.kernels.cpu.vectors import LANES
from modules.kernels.formats.quantised import QuantisedFormat


class Int4(QuantisedFormat):
    name, bits, zero_point = "int4", 4, 8
    peak_levels = (7.0, 7.5, 8.0, 8.4, 8.8)

    def pack_word(self, pairs: Any, step: int, at: int) -> Any:
        word = 0
        for column in range(4):
            pair = pairs[4 * step + column, at]
            word |= ((pair | pair >> 4) & 255) << 8 * column
        return word

    def read_level(self, packed: Any, lane: int, odd: int, column: int) -> Any:
        return np.int8(packed[(column // 4 * LANES + lane) * 4 + column % 4] >> 4 * odd & 15) - 8

    def gpu_levels(self, packed: torch.Tensor) -> torch.Tensor:
        nibbles = torch.stack([packed & 15, packed >> 4], -1)
        nibbles = nibbles.unflatten(2, (-1, LANES, 4)).permute(0, 3, 5, 1, 2, 4)
        first, second = nibbles.flatten(-2).chunk(2, dim=-1)
        return torch.bitwise_or(first, second << 4)


INT4: Final = Int4()
