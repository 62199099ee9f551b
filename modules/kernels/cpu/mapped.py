"""Packed matrices that stay in a file. The system keeps in memory the parts that were read last, as far as they fit."""

from pathlib import Path
from typing import Final

import numpy as np

from modules.kernels.checksums import load_arrays, save_arrays
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from modules.kernels.formats.registry import BLOCK_FORMATS, QUANTISED_FORMATS

_FORMATS: Final = {
    each.name: each for each in (BFLOAT16, FLOAT16, FLOAT32, *BLOCK_FORMATS.values(), *QUANTISED_FORMATS.values())
}


def save_for_mapping(matrix: PanelMatrix, path: Path) -> None:
    scales = np.empty(0, np.float32) if matrix.column_scales is None else matrix.column_scales
    save_arrays(path, [matrix.panels, np.array(matrix.format.name), np.array(matrix.rows), scales])


def map_matrix(path: Path) -> PanelMatrix:
    """Return the matrix that was saved. Raises if the file has changed."""
    _, name, rows, scales = load_arrays(path, 4)
    panels = np.load(path, mmap_mode="r").view(np.ndarray)  # the first array, which NumPy aligns to a cache line
    return PanelMatrix(_FORMATS[str(name)], panels, rows=int(rows), column_scales=scales if len(scales) else None)
