"""OpenAI's routes, and those that tell how the server is."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from modules.api.bodies import documented
from modules.api.openai.chat import complete_chat
from modules.api.openai.completions import complete
from modules.api.openai.requests import ChatRequest, CompletionRequest
from modules.api.request_tracker import RequestTracker
from modules.core.settings import Settings
from modules.workspace.workspace import Workspace


def openai_routes(workspace: Workspace, tracker: RequestTracker) -> APIRouter:
    router, host = APIRouter(), workspace.host

    @router.post("/v1/completions", tags=["OpenAI"], openapi_extra=documented(CompletionRequest, Settings))
    async def completions(request: Request) -> Response:
        return await complete(request, workspace, tracker)

    @router.post("/v1/chat/completions", tags=["OpenAI"], openapi_extra=documented(ChatRequest, Settings))
    async def chat_completions(request: Request) -> Response:
        return await complete_chat(request, workspace, tracker)

    @router.get("/v1/models", tags=["OpenAI"])
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model()]}

    @router.get("/v1/models/{name:path}", tags=["OpenAI"])
    async def model(name: str = "") -> dict[str, Any]:
        if (loaded := host.model) is None:
            raise HTTPException(503, host.error or f"The model is not ready: {host.progress}.", {"Retry-After": "1"})
        return {
            "id": loaded.name,
            "object": "model",
            "created": 0,
            "owned_by": "tokenloom",
            "max_model_len": loaded.context_size,
        }

    @router.get("/health", tags=["Server"])
    @router.get("/v1/internal/health", tags=["Internal"])
    async def health() -> dict[str, str]:
        if await host.is_unreachable():
            return {"status": "ok", "model": "unreachable"}
        return {"status": "ok", "model": "ready" if host.model else "absent" if host.error else "loading"}

    @router.get("/metrics", tags=["Server"])
    async def metrics() -> Response:
        return Response(generate_latest(tracker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
