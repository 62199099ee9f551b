"""Stream frames to a browser tab while a reply is written. Leaving never stops the reply."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Final

from modules.writer import Writing

Frame = dict[str, Any]

_FRAME_SECONDS: Final = 0.05
_QUIET_SECONDS: Final = 1.0  # Gradio notices a closed tab only when we yield


class Followers:
    """One for each widget. A tab follows one thing at a time: its newest request ends the one before."""

    def __init__(self) -> None:
        self._newest: dict[str | None, object] = {}

    async def follow(
        self, tab: str | None, writing: Writing | None, draw: Callable[[Writing | None], Frame]
    ) -> AsyncIterator[Frame | None]:
        """`draw` gets the writing while it lasts, and None at the end, when the store has everything.

        Gradio sends a stream's last value again when it ends. So one that was replaced ends on None: change nothing.
        """
        turn = self._newest[tab] = object()
        try:
            while writing and not writing.done:
                version, has_text = writing.version, bool(writing.shown)
                yield draw(writing) | {"busy": True, "accepted": writing.plan is not None}
                await writing.changed(version, earliest=_FRAME_SECONDS if has_text else 0, latest=_QUIET_SECONDS)
                if self._newest.get(tab) is not turn:
                    yield None
                    return
            yield draw(None) | {"accepted": bool(writing and writing.plan), "error": writing and writing.error}
        finally:
            if self._newest.get(tab) is turn:
                del self._newest[tab]
