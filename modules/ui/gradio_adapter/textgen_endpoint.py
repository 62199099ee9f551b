"""The Gradio API's `/textgen`."""

from collections.abc import AsyncIterator
from typing import Any, Final

import gradio as gr

from modules.errors import TokenloomError
from modules.presets import request_settings
from modules.replies.background import BackgroundReply
from modules.text_generation import generate_reply
from modules.ui.gradio_adapter.fence import refusal
from modules.workspace.workspace import Workspace

_EARLIEST: Final = 0.02
_LATEST: Final = 0.25  # Gradio notices that a client has left only when we yield, so a quiet run repeats itself


def add_textgen(workspace: Workspace, blocks: gr.Blocks) -> None:
    """Add the endpoint. Call this inside `with blocks`."""

    async def textgen(prompt: str, params: dict[str, Any] | None = None) -> AsyncIterator[str]:
        """Continue the prompt, and yield the reply so far. `params` takes any generation setting, and `preset`."""
        _forget_old_clients(blocks._queue)
        if not isinstance(prompt, str) or not isinstance(params, dict | None):
            raise refusal("/textgen takes a prompt as text, and params as an object of settings.")
        try:
            settings = request_settings(params or {}, workspace.content).model_dump()
        except TokenloomError as error:
            raise refusal(str(error)) from None
        if settings["n"] != 1:
            raise refusal("n: /textgen gives one reply.")
        run = BackgroundReply(
            workspace.host, lambda model: generate_reply(model, prompt, extensions=workspace.extensions, **settings)
        )
        try:
            version, done, text = 1, False, ""  # version 1 is a run that has begun and has no text yet
            while not done:
                await run.changed(version, earliest=_EARLIEST if text else 0, latest=_LATEST)
                done, version = run.done, max(run.version, 1)
                text = run.reply.text if run.reply else ""
                if text or not run.error:
                    yield text
            if run.error:
                raise refusal(run.error)
            if run.was_unloaded:
                raise refusal("The model was unloaded.")
        finally:
            run.cancel()

    gr.api(textgen, api_name="textgen", concurrency_limit=None)


def _forget_old_clients(queue: Any) -> None:
    """Drop the event ids of clients whose messages Gradio has evicted. It would keep those ids for ever."""
    for client in queue.pending_event_ids_session.keys() - queue.pending_messages_per_session.keys():
        del queue.pending_event_ids_session[client]
