"""The alphabet of byte-level BPE, in which each byte is written as one printable character."""

from typing import Final

_PRINTABLE: Final = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_STAND_INS: Final = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), start=0x100))
ALPHABET: Final = frozenset(map(chr, (*_PRINTABLE, *_STAND_INS)))


def byte_level_piece(name: str) -> bytes:
    """Return the bytes of a token. One that is not written in the alphabet stands for itself."""
    return name.translate(_STAND_INS).encode("latin-1") if ALPHABET.issuperset(name) else name.encode()
