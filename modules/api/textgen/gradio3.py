"""The Gradio 3 clients of text-generation-webui from April 2023. Their text includes the prompt."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from html import escape
from typing import Any

from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect
from starlette.requests import HTTPConnection

from modules.api.bodies import Body, documented, load_json, parse_body, read_body
from modules.api.request_tracker import RequestTracker
from modules.errors import InputError, TokenloomError
from modules.presets import request_settings
from modules.text_generation import generate_reply
from modules.workspace.workspace import Workspace


class PredictRequest(Body):
    data: tuple[str]
    """One string: the JSON of [prompt, params]."""


def gradio3_routes(workspace: Workspace, tracker: RequestTracker) -> APIRouter:
    router = APIRouter(tags=["April 2023"])

    async def outputs(
        connection: HTTPConnection, call: PredictRequest, departure: Callable[[], Awaitable[object]] | None = None
    ) -> AsyncIterator[dict[str, Any]]:
        match load_json(call.data[0], "data[0]"):
            case [str(prompt), dict(params)]:
                settings = request_settings(params | {"n": 1}, workspace.content).model_dump()
            case _:
                raise InputError("data[0] should be the JSON of [prompt, params].")
        stream = await tracker.start(
            connection,
            lambda model: generate_reply(model, prompt, extensions=workspace.extensions, **settings),
            1,
            departure,
        )
        async for batch in stream.replies():
            for reply in batch[-1:]:
                yield {"data": [text := prompt + reply.text, text, escape(text)]}

    @router.post("/run/textgen", openapi_extra=documented(PredictRequest))
    async def textgen(request: Request) -> dict[str, Any]:
        output = {}
        async for output in outputs(request, await read_body(request, PredictRequest)):  # noqa: B007
            pass
        return output | {"is_generating": False}

    @router.websocket("/queue/join")
    async def join(socket: WebSocket) -> None:
        await socket.accept()
        output: dict[str, Any] = {"data": ["", "", ""]}
        with suppress(WebSocketDisconnect, RuntimeError):  # the client has closed, which cancels
            await socket.send_json({"msg": "send_hash"})
            await socket.receive()
            await socket.send_json({"msg": "estimation", "rank": 0, "queue_size": 1})
            await socket.send_json({"msg": "send_data"})
            try:
                call = parse_body(load_json((await socket.receive()).get("text") or "", "The message"), PredictRequest)
                await socket.send_json({"msg": "process_starts"})
                async for output in outputs(socket, call, socket.receive):
                    await socket.send_json({"msg": "process_generating", "output": output, "success": True})
            except TokenloomError as error:
                output = output | {"error": str(error)}
            await socket.send_json({"msg": "process_completed", "output": output, "success": "error" not in output})
            await socket.close()

    return router
