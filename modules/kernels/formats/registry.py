"""The tables of weight formats."""

from collections.abc import Mapping, Sequence
from typing import Final

import torch
from gguf import GGMLQuantizationType

from modules.kernels.cpu.vectors import HAS_FLOAT16
from modules.kernels.formats.block_format import BlockFormat
from modules.kernels.formats.block_types import BLOCK_TYPES
from modules.kernels.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FloatFormat
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.int5 import INT5
from modules.kernels.formats.int8 import INT8
from modules.kernels.formats.quantised import QuantisedFormat

QUANTISED_FORMATS: Final[Mapping[str, QuantisedFormat]] = {
    "int8": INT8,
    "int5": INT5,
    "int4": INT4,
}
"""By their name in `--weights`."""

BLOCK_FORMATS: Final[Mapping[GGMLQuantizationType, BlockFormat]] = {
    format.type: format for format in (kind() for kind in BLOCK_TYPES)
}
"""The GGUF block types whose values the kernels keep. Any other is quantised again, to 8 bits."""

HALF_FORMATS: Final[Mapping[torch.dtype, FloatFormat]] = {
    format.torch_dtype: format for format in ((BFLOAT16, FLOAT16) if HAS_FLOAT16 else (BFLOAT16,))
}
"""The 16-bit formats that this processor reads directly."""


def exact_format(parts: Sequence[torch.Tensor]) -> FloatFormat:
    """Return the smallest format that keeps the values of all the parts."""
    dtype, *others = {part.dtype for part in parts}
    return FLOAT32 if others else HALF_FORMATS.get(dtype, FLOAT32)
