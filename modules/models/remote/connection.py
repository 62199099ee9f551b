"""HTTP to one server, with each failure put in plain words."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Final

import httpx2

from modules.core.limits import LARGEST_REMOTE_ANSWER, MB
from modules.errors import BusyError, ContextError, InputError, ModelError, TokenloomError, describe
from modules.models.remote.address import Address

CONNECT_SECONDS: Final = 10
SILENCE_SECONDS: Final = 600  # a long prompt on a CPU, or a queue, comes before the first token
_BAD_REQUEST: Final = (400, 413, 422)
_LONGEST_MESSAGE: Final = 500
_TOO_LONG: Final = re.compile(r"context (size|length|of)")  # each server words it in its own way


class StatusError(ModelError):
    """The server answered, and not with success."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """An HTTP client for one server. It is async, so that a request can be closed before its first byte arrives."""

    def __init__(self, address: Address, label: str) -> None:
        self.address, self.label = address, label
        # An idle connection can be closed by the server just as it is reused, so none is kept.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        direct = httpx2.AsyncHTTPTransport(limits=limits) if address.is_loopback else None  # this rules out proxies
        self._client = httpx2.AsyncClient(headers=address.headers, limits=limits, transport=direct)

    async def get(self, url: str, seconds: float = CONNECT_SECONDS) -> Any:
        async with self._request("GET", url, None, seconds) as response:
            return self._parse(await self._read(response))

    async def post(self, path: str, body: dict[str, Any], from_root: bool = False) -> Any:
        url = (self.address.root if from_root else self.address.base) + path
        async with self._request("POST", url, body, SILENCE_SECONDS) as response:
            return self._parse(await self._read(response))

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Yield the server-sent events of a reply. Closing the generator closes the request."""
        async with self._request("POST", self.address.base + path, body, SILENCE_SECONDS) as response:
            rest = bytearray()
            async for block in response.aiter_bytes():
                self._append(rest, block)
                if b"\n" not in block:
                    continue
                *lines, last = bytes(rest).split(b"\n")  # httpx2's own lines also end at U+2028, within JSON
                rest = bytearray(last)
                for field, _, data in (line.strip().partition(b":") for line in lines):
                    if data.strip() == b"[DONE]":
                        return
                    if field == b"error":  # older llama.cpp
                        raise self._failure(None, data)
                    if field == b"data" and data:
                        yield self._parse(data)

    async def close(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def _request(self, method: str, url: str, body: object, seconds: float) -> AsyncIterator[httpx2.Response]:
        timeout = httpx2.Timeout(seconds, connect=CONNECT_SECONDS)
        try:
            async with self._client.stream(method, url, json=body, timeout=timeout) as response:
                if not response.is_success:
                    raise self._failure(response.status_code, await self._read(response))
                yield response
        except httpx2.ConnectTimeout:
            raise ModelError(f"{self.label} did not take the connection in {CONNECT_SECONDS} seconds.") from None
        except httpx2.TimeoutException:
            raise ModelError(f"{self.label} sent nothing for {seconds:g} seconds.") from None
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            raise ModelError(f"{self.label} cannot be reached ({self.address.conceal(describe(error))}).") from None
        except httpx2.HTTPError:
            raise self.cut_off() from None

    async def _read(self, response: httpx2.Response) -> bytes:
        data = bytearray()
        async for block in response.aiter_bytes():
            self._append(data, block)
        return bytes(data)

    def _append(self, data: bytearray, block: bytes) -> None:
        if len(data) + len(block) > LARGEST_REMOTE_ANSWER:
            raise ModelError(f"{self.label} sent more than {LARGEST_REMOTE_ANSWER // MB} MB in one piece.")
        data += block

    def cut_off(self) -> ModelError:
        return ModelError(f"{self.label} broke off before the end of its reply.")

    def _parse(self, data: bytes) -> Any:
        try:
            value = json.loads(data.decode(errors="replace"))
        except ValueError:
            raise ModelError(f"{self.label} sent something that is not JSON.") from None
        if isinstance(value, dict) and (value.get("error") or value.get("object") == "error"):
            raise self._failure(None, data)
        return value

    def _failure(self, status: int | None, data: bytes) -> TokenloomError:
        """Return the exception for a server's error. `status` is None if it came within a stream."""
        message, code = _read_error(data.decode(errors="replace"))
        message = " ".join(self.address.conceal(message).split())[:_LONGEST_MESSAGE].rstrip(".") or "no reason given"
        if (status or code) in _BAD_REQUEST:
            kind = ContextError if _TOO_LONG.search(message) else InputError
            return kind(f"{self.label} refused the request: {message}.")
        if status == 429:
            return BusyError(f"{self.label} is busy: {message}.")
        if status is None:
            return ModelError(f"{self.label} failed: {message}.")
        advice = " Pass its key with --remote-key." if status in (401, 403) else ""
        return StatusError(f"{self.label} answered with status {status}: {message}.{advice}", status)


def _read_error(text: str) -> tuple[str, object]:
    try:
        error = json.loads(text)
    except ValueError:
        return ("" if text.lstrip().startswith("<") else text), None
    if isinstance(error, dict):
        error = error.get("error") or error.get("detail") or error
    if isinstance(error, dict):
        code = 400 if error.get("type") == "invalid_request_error" else error.get("code")
        return str(error.get("message") or error), code
    return str(error), None
