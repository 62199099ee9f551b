"""The page's uploads and downloads. An upload is the request's body, and never reaches a temporary folder."""

import asyncio
from dataclasses import asdict
from pathlib import PureWindowsPath
from typing import Any, Literal
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Request, Response

from modules.chat.attachments import read_attachment
from modules.core.files import File
from modules.core.limits import LARGEST_ATTACHMENT, LARGEST_DOCUMENT, LARGEST_FILE, require_size
from modules.errors import InputError
from modules.importing.importer import Importer
from modules.importing.transcript import export_json, export_markdown
from modules.notebook.documents import Kind, import_document
from modules.storage.content import Content, file_name
from modules.storage.library.card_files import load_card, write_card
from modules.storage.library.cards import DEFAULT_CHARACTER
from modules.storage.library.forms import set_picture
from modules.storage.library.personas import read_persona
from modules.storage.library.pictures import picture_beside, thumbnail
from modules.workspace.workspace import Workspace


def transfer_routes(workspace: Workspace) -> APIRouter:
    router, content, store = APIRouter(prefix="/page", include_in_schema=False), workspace.content, workspace.store

    @router.post("/attachment")
    async def attachment(name: str, request: Request) -> dict[str, Any]:
        return (await asyncio.to_thread(read_attachment, await _upload(name, request, LARGEST_ATTACHMENT)))._asdict()

    @router.post("/import")
    async def import_file(name: str, request: Request, chat: int = 0) -> dict[str, Any]:
        """Import any file. A history that names no character gets that of the open `chat`."""
        importer = Importer(
            store, content, store.conversation(chat).character if store.has(chat) else DEFAULT_CHARACTER
        )
        return asdict(await asyncio.to_thread(importer.anything, await _upload(name, request)))

    @router.post("/document")
    async def import_text(name: str, kind: Kind, request: Request) -> dict[str, Any]:
        file = await _upload(name, request, LARGEST_DOCUMENT)
        return {"document": await asyncio.to_thread(import_document, store, kind, file)}

    @router.get("/document")
    def export_document(document: int, suffix: Literal[".txt", ".md"]) -> Response:
        text = workspace.documents.text(document)
        return _download(store.conversation(document).title or "Untitled", suffix, text.encode())

    @router.post("/picture")
    async def change_picture(name: str, character: str, request: Request) -> dict[str, Any]:
        await asyncio.to_thread(set_picture, content, character, (await _upload(name, request)).data)
        return {}

    @router.get("/picture")
    def picture(character: str) -> Response:
        if not (data := load_card(content.find("character", character)).picture):
            raise InputError(f"{character} has no picture.")
        return Response(thumbnail(data), media_type="image/webp", headers={"Cache-Control": "private, max-age=604800"})

    @router.get("/chat")
    def export_chat(chat: int, suffix: Literal[".json", ".md"]) -> Response:
        data = (export_json if suffix == ".json" else export_markdown)(store, chat)
        return _download(store.conversation(chat).title or "Chat", suffix, data)

    @router.get("/card")
    def export_card(name: str, suffix: Literal[".png", ".json", ".charx"]) -> Response:
        return _download(name, suffix, write_card(load_card(content.find("character", name)), suffix))

    @router.get("/file")
    def export_file(kind: Literal["lorebook", "persona", "preset", "prompt", "template"], name: str) -> Response:
        file = File.read(content.find(kind, name))
        if kind == "persona" and file.suffix == ".json":  # it would be imported as a character
            file = File(f"{file.stem}.yaml", read_persona(file).to_bytes())
        return _download(file.stem, file.suffix, file.data)

    return router


def picture_url(content: Content, character: str) -> str:
    """Return a picture's URL, relative to the page. It changes with the picture, so a browser can cache it."""
    path = content.find("character", character)
    version = max(file.stat().st_mtime_ns for file in (path, picture_beside(path) or path))
    return f"page/picture?{urlencode({'character': character, 'version': version})}"


async def _upload(name: str, request: Request, limit: int = LARGEST_FILE) -> File:
    name, body = PureWindowsPath(name).name, bytearray()
    require_size(name, int(request.headers.get("content-length", 0)), limit)
    async for chunk in request.stream():
        body += chunk
        require_size(name, len(body), limit)
    return File(name, bytes(body))


def _download(name: str, suffix: str, data: bytes) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(file_name(name) + suffix, safe='')}"
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": disposition})
