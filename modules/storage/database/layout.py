"""The names of the store's files in the data folder."""

import time
from pathlib import Path
from tempfile import mkdtemp
from typing import Final

DATABASE: Final = "tokenloom.sqlite3"
BACKUPS: Final = "backups"
REPLACED: Final = "replaced"
STATES: Final = "states"
SERVER_LOCK: Final = "server.lock"


def sidecar(database: Path, suffix: str) -> Path:
    """Return A file that belongs to a database, such as its `wal`. SQLite follows a link to the database first."""
    return Path(f"{database.resolve()}-{suffix}")


def new_replaced_folder(data_dir: Path) -> Path:
    """Make a folder in which to keep files that are taken out of use."""
    (parent := data_dir / REPLACED).mkdir(exist_ok=True)
    return Path(mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=parent))
