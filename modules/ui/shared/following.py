"""Follow a reply from the page. The browser asks for each next frame, so it sets the pace and may just leave."""

from typing import Any, Final

from modules.model_manager.host import ModelHost
from modules.replies.writer import Writing
from modules.ui.shared.field_names import name_fields

Frame = dict[str, Any]

_FRAME_SECONDS: Final = 0.1  # each frame takes processor time from a local model
_QUIET_SECONDS: Final = 1.0
_FIRST_TOKEN_SECONDS: Final = 0.1


def progress(writing: Writing | None, host: ModelHost) -> Frame:
    """Call this before reading the text. It saves what is new, and a frame that says a reply is over then has it all.

    The `request_id` is that of the request that began the reply. It tells a tab what became of its own.
    """
    if writing is None:
        return {"busy": False}
    busy, version = not writing.done, writing.version
    writing.catch_up()
    return {
        "busy": busy,
        "version": version,
        "live": writing.message if busy else None,
        "waiting": busy and not host.model,
        "prefilled": writing.prefilled_share,
        "request_id": writing.request_id,
        "accepted": writing.accepted,
        "failure": writing.error and name_fields(writing.error),
    }


async def first_token(writing: Writing) -> None:
    """If it comes soon, it goes out with the first frame."""
    await writing.changed(1, earliest=0, latest=_FIRST_TOKEN_SECONDS)


async def next_frame(writing: Writing | None, seen: Frame) -> None:
    """Wait until there is something that the browser has not seen."""
    if writing:
        pace = _FRAME_SECONDS if (seen.get("version") or 0) > 1 else 0  # the first token shows at once
        await writing.changed(seen.get("version") or 0, earliest=pace, latest=_QUIET_SECONDS)
