"""Cancel one Gradio request. Gradio's own route ends all of a client's calls to that endpoint, and answers only one."""

import gradio as gr
from fastapi import FastAPI
from gradio.server_messages import ProcessCompletedMessage
from pydantic import BaseModel


class _Cancel(BaseModel):
    event_id: str


def add_cancel_route(app: FastAPI, blocks: gr.Blocks) -> None:
    """Shadow Gradio's route, so call this before it is mounted. Only the client that made a request knows its id."""

    @app.post("/gradio_api/cancel", include_in_schema=False)
    async def cancel(body: _Cancel) -> dict[str, bool]:
        queue = blocks._queue
        if event := queue.event_ids_to_events.get(body.event_id):
            queue.send_message(event, ProcessCompletedMessage(output={}, success=True))
            await queue.clean_events(event_id=body.event_id)
        return {"success": True}
