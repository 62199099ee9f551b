"""The GGUF block types whose values the kernels keep."""

from typing import Final

import numpy as np
from llvmlite import ir

from modules.kernels.cpu.vectors import Vectors
from modules.kernels.formats.block_format import Bits, BlockFormat, Fields

_NON_LINEAR: Final = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _split(stored: Bits, width: int, run: int) -> Bits:
    """Split bytes into values of `width` bits. In each `run` of bytes, all their lowest values come first."""
    return stored.reshape(-1, run, 8 // width, width).swapaxes(1, 2).reshape(-1, width)


def _join(low: Bits, high: Bits) -> Bits:
    return np.hstack([low, high])


def _six_bit_pairs(stored: Bits) -> tuple[Bits, ...]:
    """Return the eight sub-scales and eight sub-minimums in the twelve bytes of Q4_K and Q5_K."""
    firsts, lasts = (stored[:4], stored[4:8]), (stored[8:, :4], stored[8:, 4:])
    return tuple(
        np.vstack([first[:, :6], _join(last, first[:, 6:])]) for first, last in zip(firsts, lasts, strict=True)
    )


class _SignedSubScales(BlockFormat):
    def emit_sub_factor(self, vectors: Vectors, field: ir.Value) -> ir.Value:
        return super().emit_sub_factor(vectors, vectors.builder.sub(field, vectors.words(32)))


class Q4_0(BlockFormat):
    name, zero_point = "Q4_0", 8

    def fields(self, block: Bits) -> Fields:
        return Fields(levels=_split(block[2:], 4, 16), factors=(block[:2],))


class Q4_1(BlockFormat):
    name = "Q4_1"

    def fields(self, block: Bits) -> Fields:
        return Fields(levels=_split(block[4:], 4, 16), factors=(block[:2], block[2:4]))


class Q5_0(BlockFormat):
    name, zero_point = "Q5_0", 16

    def fields(self, block: Bits) -> Fields:
        return Fields(levels=_join(_split(block[6:], 4, 16), _split(block[2:6], 1, 1)), factors=(block[:2],))


class Q5_1(BlockFormat):
    name = "Q5_1"

    def fields(self, block: Bits) -> Fields:
        return Fields(levels=_join(_split(block[8:], 4, 16), _split(block[4:8], 1, 1)), factors=(block[:2], block[2:4]))


class Q8_0(BlockFormat):
    name, zero_point = "Q8_0", 128

    def fields(self, block: Bits) -> Fields:
        return Fields(levels=block[2:], factors=(block[:2],))

    def emit_unpack(self, vectors: Vectors, packed: ir.Value, step: int) -> list[ir.Value]:
        return [
            vectors.builder.xor(signed, vectors.bytes(-128)) for signed in super().emit_unpack(vectors, packed, step)
        ]


class Q2_K(BlockFormat):
    name, group_size, minimum_sign = "Q2_K", 16, -1

    def fields(self, block: Bits) -> Fields:
        return Fields(
            levels=_split(block[16:80], 2, 32),
            factors=(block[80:82], block[82:]),
            sub_factors=(block[:16, :4], block[:16, 4:]),
        )


class Q3_K(_SignedSubScales):
    name, group_size, zero_point = "Q3_K", 16, 4

    def fields(self, block: Bits) -> Fields:
        return Fields(
            levels=_join(_split(block[32:96], 2, 32), _split(block[:32], 1, 32)),
            factors=(block[108:],),
            sub_factors=(_join(_split(block[96:104], 4, 8), _split(block[104:108], 2, 4)),),
        )


class Q4_K(BlockFormat):
    name, minimum_sign = "Q4_K", -1

    def fields(self, block: Bits) -> Fields:
        levels = _split(block[16:], 4, 32)
        return Fields(levels=levels, factors=(block[:2], block[2:4]), sub_factors=_six_bit_pairs(block[4:16]))


class Q5_K(BlockFormat):
    name, minimum_sign = "Q5_K", -1

    def fields(self, block: Bits) -> Fields:
        levels = _join(_split(block[48:], 4, 32), _split(block[16:48], 1, 32))
        return Fields(levels=levels, factors=(block[:2], block[2:4]), sub_factors=_six_bit_pairs(block[4:16]))


class Q6_K(BlockFormat):
    name, group_size, zero_point = "Q6_K", 16, 32

    def fields(self, block: Bits) -> Fields:
        levels = _join(_split(block[:128], 4, 64), _split(block[128:192], 2, 32))
        return Fields(levels=levels, factors=(block[208:],), sub_factors=(block[192:208],))

    def emit_sub_factor(self, vectors: Vectors, field: ir.Value) -> ir.Value:
        builder, spare = vectors.builder, vectors.words(24)
        return super().emit_sub_factor(vectors, builder.ashr(builder.shl(field, spare), spare))


class IQ4_NL(Q4_0):
    name, table, zero_point = "IQ4_NL", _NON_LINEAR, 127


class IQ4_XS(_SignedSubScales):
    name, table, zero_point = "IQ4_XS", _NON_LINEAR, 127

    def fields(self, block: Bits) -> Fields:
        sub_scales = _join(_split(block[4:8], 4, 1), _split(block[2:4], 2, 1))
        return Fields(levels=_split(block[8:], 4, 16), factors=(block[:2],), sub_factors=(sub_scales,))


class MXFP4(BlockFormat):
    """Four-bit floats, doubled to make them integers. A block's scale is only an exponent."""

    name, table, zero_point = "MXFP4", (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), 12

    def fields(self, block: Bits) -> Fields:
        return Fields(levels=_split(block[1:], 4, 16), sub_factors=(block[:1],))

    def emit_sub_factor(self, vectors: Vectors, field: ir.Value) -> ir.Value:
        builder = vectors.builder
        return builder.fmul(builder.bitcast(builder.shl(field, vectors.words(23)), vectors.floats), vectors.floats(0.5))


BLOCK_TYPES: Final = (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4)
