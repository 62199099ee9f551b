"""text-generation-webui's routes that list, load and unload models and LoRA adapters.

They take only listed names, so that a client cannot make the server download or open anything else.
"""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from modules.api.bodies import Body, documented, read_body
from modules.api.request_tracker import RequestTracker
from modules.errors import InputError, ModelError, UnavailableError
from modules.workspace.workspace import Workspace


class ModelChoice(Body):
    model_name: str


class LoraChoice(Body):
    lora_names: list[str]


def switching_routes(workspace: Workspace, _tracker: RequestTracker) -> APIRouter:
    router, host, launcher = APIRouter(prefix="/v1/internal", tags=["Internal"]), workspace.host, workspace.launcher

    def load(name: str) -> str:
        """Load a model. A model that cannot run leaves the loaded one in place."""
        catalogue = launcher.catalogue
        listed, meant = catalogue.models(), catalogue.identity(name)  # a tag is another way to name a listed model
        if not any(entry.name == name or catalogue.identity(entry.name) == meant for entry in listed):
            raise _not_listed(name, "model_name", "model")
        launcher.check(name)
        if failure := host.switch(name, or_back=True):
            raise ModelError(failure)
        return "OK"

    def apply(names: list[str]) -> str:
        """Apply LoRA adapters. An adapter that does not fit leaves the model as it was."""
        if strangers := set(names) - {entry.name for entry in launcher.catalogue.adapters()}:
            raise _not_listed(min(strangers), "lora_names", "lora")
        if not (loaded := host.model):
            raise UnavailableError(host.error or "A model is being loaded. Try again when it is ready.")
        name, has_changed = host.name, tuple(names) != loaded.lora
        del loaded  # a reference here would keep the old model in memory
        adapted = partial(launcher.load, changes={"lora": names})
        if has_changed and (failure := host.switch(name, adapted, or_back=True)):
            raise InputError(f"lora_names: {failure}")
        return "OK"

    @router.get("/model/info")
    async def model_info() -> dict[str, Any]:
        lora = host.model.lora if host.model else ()
        return {"model_name": "None" if host.error else host.shown_name, "lora_names": lora, "loader": "Tokenloom"}

    @router.get("/model/list")
    def model_list() -> dict[str, list[str]]:
        return {"model_names": [entry.name for entry in launcher.catalogue.models()]}

    @router.post("/model/load", openapi_extra=documented(ModelChoice))
    async def model_load(request: Request) -> str:
        return await asyncio.to_thread(load, (await read_body(request, ModelChoice)).model_name)

    @router.post("/model/unload")
    def model_unload() -> str:
        host.switch(None)
        return "OK"

    @router.get("/lora/list")
    def lora_list() -> dict[str, list[str]]:
        return {"lora_names": [entry.name for entry in launcher.catalogue.adapters()]}

    @router.post("/lora/load", openapi_extra=documented(LoraChoice))
    async def lora_load(request: Request) -> str:
        return await asyncio.to_thread(apply, (await read_body(request, LoraChoice)).lora_names)

    @router.post("/lora/unload")
    def lora_unload() -> str:
        return apply([]) if host.model else "OK"

    return router


def _not_listed(name: str, field: str, route: str) -> InputError:
    return InputError(f"{field}: {name!r} is not in /v1/internal/{route}/list.")
