"""Where Tokenloom's own files are, in a checkout or installed from a wheel."""

from pathlib import Path
from typing import Final

_PACKAGE: Final = Path(__file__).parents[1]
ABOVE_THE_PACKAGE: Final = _PACKAGE.parent  # where `python -m modules…` runs, as a checkout is not installed
SHIPPED: Final = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else ABOVE_THE_PACKAGE
