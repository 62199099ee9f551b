"""Errors in OpenAI's shape."""

import re
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from modules.errors import BusyError, ContextError, InputError, TokenloomError, UnavailableError, describe


def error_body(message: str, kind: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the status and the body. A message about a field begins with that field."""
    message = describe(error)
    if isinstance(error, InputError):
        field = re.match(r"[a-z][\w.\[\]]*+(?=[: ])", message)
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return 400, error_body(message, "invalid_request_error", field and field[0], code)
    if isinstance(error, BusyError):
        return 429, error_body(message, "rate_limit_error", code="rate_limit_exceeded")
    return 503 if isinstance(error, UnavailableError) else 500, error_body(message, "server_error")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(TokenloomError)
    async def ours(_: Request, error: Exception) -> JSONResponse:
        status, body = explain(error)
        return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else None)

    @app.exception_handler(HTTPException)
    async def routing(_: Request, error: HTTPException) -> JSONResponse:
        kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
        return JSONResponse(error_body(error.detail, kind), error.status_code, error.headers)
