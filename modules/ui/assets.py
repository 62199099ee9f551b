"""The page's JavaScript, HTML and CSS files, and the route from which the browser imports the ES modules."""

import hashlib
import re
from pathlib import Path
from typing import Final

from fastapi import APIRouter, HTTPException, Response

UI: Final = Path(__file__).parent
_SLOT: Final = re.compile(r'<slot name="(.+?)"></slot>')


class Scripts:
    """The ES modules under a folder.

    Their URLs hold a digest of them all, so a browser can cache each for good and never mixes two versions. The URLs
    are relative to the page, which may be under a sub-path.
    """

    def __init__(self, folder: Path) -> None:
        paths = sorted(folder.rglob("*.js"))
        self._sources = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self._base = f"page/scripts/{hashlib.sha256(repr(self._sources).encode()).hexdigest()[:16]}"

    def url(self, name: str) -> str:
        return f"{self._base}/{name}"

    def preloads(self, last: tuple[str, ...]) -> str:
        """Return links that fetch all the modules early, where imports would find them one level at a time.

        Their priority is low, so that Gradio's own scripts go first. Those in the folders `last` go last.
        """
        names = sorted(self._sources, key=lambda name: name.startswith(last))
        return "".join(f'<link rel="modulepreload" fetchpriority="low" href="{self.url(name)}">' for name in names)

    def routes(self) -> APIRouter:
        router = APIRouter(include_in_schema=False)

        @router.get(f"/{self._base}/{{name:path}}")
        async def script(name: str) -> Response:
            if name not in self._sources:
                raise HTTPException(404, f"The page has no script {name}.")
            headers = {"Cache-Control": "private, max-age=31536000, immutable"}
            return Response(self._sources[name], media_type="text/javascript", headers=headers)

        return router


SCRIPTS: Final = Scripts(UI)


def read_asset(name: str) -> str:
    return (UI / name).read_text(encoding="utf-8")


def read_markup(name: str, widget_id: str) -> str:
    """Return an HTML file with each `<slot name="FILE">` replaced by that file. `{id}` in FILE is the widget's id."""
    return _SLOT.sub(lambda slot: read_asset(slot[1].format(id=widget_id)), read_asset(name))
