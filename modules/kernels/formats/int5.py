"""`--weights int5`, and draft models. Eight words hold the low bits as in int4, and two more hold the fifth."""

from typing import Any, Final

import numpy as np

from modules.kernels.cpu.vectors import LANES
from modules.kernels.formats.quantised import QuantisedFormat


class Int5(QuantisedFormat):
    name, bits, zero_point = "int5", 5, 16
    peak_levels = (15.0, 15.5, 16.0, 16.4, 16.8)

    def pack_word(self, pairs: Any, step: int, at: int) -> Any:
        word = 0
        for column in range(4):
            if step < 8:
                pair = pairs[4 * step + column, at]
                word |= (pair & 15 | pair >> 4 & 240) << 8 * column
            else:
                for quad in range(4):
                    pair = pairs[16 * (step - 8) + 4 * quad + column, at]
                    word |= (pair >> 4 & 1 | pair >> 11 & 2) << 8 * column + 2 * quad
        return word

    def read_level(self, packed: Any, lane: int, odd: int, column: int) -> Any:
        low = packed[(column // 4 * LANES + lane) * 4 + column % 4] >> 4 * odd & 15
        high = packed[((8 + column // 16) * LANES + lane) * 4 + column % 4] >> column % 16 // 4 * 2 + odd & 1
        return np.int8(low | high << 4) - 16


INT5: Final = Int5()
