"""Find out which kind of server this is, which model to ask it for, and how long its context is."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, Final, NamedTuple
from urllib.parse import urlencode

from modules.errors import ModelError, TokenloomError
from modules.models.remote.connection import CONNECT_SECONDS, Connection, StatusError
from modules.models.remote.dialects import OLLAMA, OPENAI, SGLANG, TOKENLOOM, VLLM, Dialect
from modules.models.remote.llama_dialect import LLAMA_CPP, llama_cpp_for

LOADING_SECONDS: Final = 120
_OWNERS: Final[Mapping[str, Dialect]] = {"llamacpp": LLAMA_CPP, "vllm": VLLM, "sglang": SGLANG, "tokenloom": TOKENLOOM}


class ServedModel(NamedTuple):
    """The model that we ask a server for, and what the server says about it."""

    dialect: Dialect
    model: str
    context_size: int | None
    slots: int | None = None
    """How many replies it decodes at once, if it queues the rest."""


async def discover(connection: Connection, wanted: str | None) -> ServedModel:
    entry = _choose(await _list_models(connection), wanted)
    dialect = _OWNERS.get(str(entry.get("owned_by")))
    if dialect is LLAMA_CPP:
        return await _describe_llama_cpp(connection, entry["id"])
    if dialect is None:  # Ollama names each model's publisher as its owner
        dialect = OLLAMA if "models" in await _optional(connection, "/api/tags") else OPENAI
    return ServedModel(dialect=dialect, model=entry["id"], context_size=_positive(entry.get("max_model_len")))


async def _describe_llama_cpp(connection: Connection, model: str) -> ServedModel:
    """Read llama.cpp's /props. A wrong key first shows here, and a router loads the model before it answers."""
    properties = await _optional(connection, f"/props?{urlencode({'model': model})}", needs_key=True)
    size = _positive((properties.get("default_generation_settings") or {}).get("n_ctx"))
    takes_tools = (properties.get("chat_template_caps") or {}).get("supports_tools", True)
    slots = _positive(properties.get("total_slots"))
    return ServedModel(dialect=llama_cpp_for(size, takes_tools), model=model, context_size=size, slots=slots)


def _positive(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


async def _list_models(connection: Connection) -> list[dict[str, Any]]:
    deadline = time.monotonic() + LOADING_SECONDS
    while True:
        try:
            answer = await connection.get(f"{connection.address.base}/models")
            break
        except StatusError as error:
            if error.status == 404:
                raise ModelError(f"there is no OpenAI API at {connection.address.base}.") from None
            if error.status != 503 or time.monotonic() > deadline:  # 503: it is still loading its model
                raise
        await asyncio.sleep(0.2)
    entries = answer.get("data") if isinstance(answer, dict) else None
    return (
        [entry for entry in entries if isinstance(entry, dict) and "id" in entry] if isinstance(entries, list) else []
    )


def _choose(entries: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    if not entries:
        raise ModelError("the server lists no model.")
    for entry in entries:
        if not wanted or entry["id"] in (wanted, f"{wanted}:latest"):
            return entry
    names = ", ".join(str(entry["id"]) for entry in entries[:20])
    raise ModelError(f"the server has no model {wanted}. Give --remote-model one of: {names}.")


async def _optional(connection: Connection, path: str, needs_key: bool = False) -> dict[str, Any]:
    try:
        answer = await connection.get(connection.address.root + path, LOADING_SECONDS if needs_key else CONNECT_SECONDS)
    except TokenloomError as error:
        if needs_key and isinstance(error, StatusError) and error.status == 401:
            raise
        return {}
    return answer if isinstance(answer, dict) else {}
