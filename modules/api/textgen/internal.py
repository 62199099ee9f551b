"""text-generation-webui's `/v1/internal/` routes, which SillyTavern and scripts call."""

import asyncio
import math
from collections import defaultdict
from contextlib import nullcontext
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, StrictInt

from modules.api.bodies import Body, documented, read_body
from modules.api.openai.chat import chat_turn
from modules.api.openai.requests import ChatRequest
from modules.api.request_tracker import RequestTracker
from modules.core.limits import MOST_LOGPROBS
from modules.core.settings import Settings
from modules.errors import InputError
from modules.models.context_window import STRETCH, encode_prompt
from modules.text_generation import generate_reply
from modules.workspace.workspace import Workspace


class EncodeRequest(Body):
    text: str


class DecodeRequest(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)


class LogitsRequest(Body):
    prompt: str
    top_logits: Annotated[int, Field(ge=1, le=MOST_LOGPROBS)] = 50
    use_samplers: Literal[False] = False


def internal_routes(workspace: Workspace, tracker: RequestTracker) -> APIRouter:
    router = APIRouter(prefix="/v1/internal", tags=["Internal"])
    one_long_text = asyncio.Lock()  # tokenizing a text that cannot be split takes 100 bytes a character

    async def tokenize(request: Request) -> list[int]:
        text, model = (await read_body(request, EncodeRequest)).text, await tracker.wait_for_model(request)
        async with one_long_text if len(text) > STRETCH else nullcontext():
            tokens = await asyncio.to_thread(model.encode, text)
        if tokens is None:
            raise InputError("This needs the model's tokenizer, and a remote model's is on its own server.")
        return tokens

    @router.post("/encode", openapi_extra=documented(EncodeRequest))
    async def encode(request: Request) -> Response:
        tokens = await tokenize(request)
        return JSONResponse({"tokens": tokens, "length": len(tokens)})

    @router.post("/token-count", openapi_extra=documented(EncodeRequest))
    async def token_count(request: Request) -> dict[str, int]:
        return {"length": len(await tokenize(request))}

    @router.post("/decode", openapi_extra=documented(DecodeRequest))
    async def decode_tokens(request: Request) -> dict[str, str]:
        tokens, model = (await read_body(request, DecodeRequest)).tokens, await tracker.wait_for_model(request)
        return {"text": model.decode(encode_prompt(model.require_vocabulary().tokenizer, tokens, Settings()))}

    @router.post("/logits", openapi_extra=documented(LogitsRequest))
    async def logits(request: Request) -> dict[str, float]:
        """The probabilities of the likeliest next tokens."""
        body = await read_body(request, LogitsRequest)
        settings: dict[str, Any] = {"max_new_tokens": 1, "logprobs": body.top_logits}
        stream = await tracker.start(request, lambda model: generate_reply(model, body.prompt, **settings))
        entries = [entry async for batch in stream.replies() for reply in batch for entry in reply.logprobs]
        probabilities: defaultdict[str, float] = defaultdict(float)
        for token in entries[0].top if entries else ():
            probabilities[token.spelling] += math.exp(token.logprob)  # two tokens may have the same text
        return probabilities

    @router.post("/chat-prompt", openapi_extra=documented(ChatRequest))
    async def chat_prompt(request: Request) -> dict[str, str]:
        body, model = await read_body(request, ChatRequest), await tracker.wait_for_model(request)
        tokenizer = model.require_vocabulary().tokenizer
        built = await asyncio.to_thread(lambda: chat_turn(model, body, workspace).build_prompt())
        return {"prompt": model.decode(encode_prompt(tokenizer, built.prompt, Settings()))}

    @router.post("/stop-generation")
    async def stop_generation(request: Request) -> str:
        """Stops the API requests that came from the caller's own address."""
        tracker.cancel_from(request)
        return "OK"

    return router
