"""The Notebook and Default tabs. The script sends edits and intents, and each is answered with a frame."""

import asyncio
from collections.abc import Callable
from typing import Any

from modules.core.files import as_text
from modules.errors import InputError, TokenloomError
from modules.notebook.documents import Kind
from modules.notebook.edits import Edit
from modules.replies.writer import Writing
from modules.storage.database.intents import is_done, once
from modules.ui.library.saved_prompts import saved_prompts
from modules.ui.loom.functions import loom_functions
from modules.ui.loom.token_view import TokenView
from modules.ui.notebook.frames import DocumentFrames
from modules.ui.settings.values import PageSettings
from modules.ui.shared.field_names import name_fields
from modules.ui.shared.following import Frame, first_token, next_frame
from modules.ui.shared.widgets import answering, widget, within_folder
from modules.workspace.workspace import Workspace


class DocumentTab:
    def __init__(self, workspace: Workspace, settings: PageSettings, kind: Kind) -> None:
        self._workspace, self._documents, self._kind = workspace, workspace.documents, kind
        tokens = TokenView(workspace)
        self._settings = settings
        self._frames = frames = DocumentFrames(workspace, tokens)

        async def stop(intent: Frame) -> Frame:
            workspace.writer.stop(intent["document"])
            return {}

        async def follow(seen: Frame) -> Frame:
            await next_frame(workspace.writer.latest(seen["document"]), seen)
            return await asyncio.to_thread(frames.frame, seen["document"], seen["shape"])

        async def generate(intent: Frame) -> Frame:
            refusal = {}
            try:
                if writing := await asyncio.to_thread(self._start, intent):
                    await first_token(writing)
            except TokenloomError as error:
                refusal = {"error": name_fields(str(error))}
            return await asyncio.to_thread(show, intent) | refusal

        @answering
        def show(intent: Frame) -> Frame:
            return frames.frame(intent["document"], intent["shape"])

        @answering
        def open_document(intent: Frame) -> Frame:
            wanted = self._documents.create(kind) if intent.get("is_new") else intent.get("document")
            return frames.frame(self._documents.open(kind, wanted))

        @answering
        def save(intent: Frame) -> Frame:
            return self._save(intent)

        @answering
        def walk(intent: Frame) -> Frame:
            if intent["action"] != "pick":
                workspace.writer.finish(intent["document"])
            with self._documents.holding(intent["document"]):
                once(workspace.store, intent.get("request_id"), lambda: self._walk(intent))
            return frames.frame(intent["document"])

        @answering
        def look(intent: Frame) -> Frame:
            return frames.look(intent["document"], intent["view"], intent["pages"], intent["cut"])

        @answering
        def tree(intent: Frame) -> Frame:
            return frames.tree(intent["document"])

        @answering
        def measure(intent: Frame) -> Frame:
            return frames.measure(intent["document"], _cursor(intent), self._settings.read(intent["settings"]))

        @answering
        def token_at(intent: Frame) -> Frame:
            return frames.token_at(intent["document"], _edit(intent["cursor"]))

        functions: list[Callable[..., Any]] = [stop, follow, generate, show, open_document, save, walk, look, tree]
        functions += [measure, token_at, *loom_functions(workspace, tokens), *saved_prompts(workspace.content)]
        widget("notebook/tab", within_folder(workspace.store, functions), elem_id=kind)

    def _save(self, intent: Frame) -> Frame:
        """Edits may be left over from another document, or from an earlier visit."""
        document, documents, store = intent["document"], self._documents, self._workspace.store
        is_current = intent["shape"] and "pieces" not in self._frames.frame(document, intent["shape"])
        known = {each.id for deleted in (False, True) for each in store.conversations(self._kind, deleted)}
        edits = [(each["document"], _edit(each)) for each in intent["edits"] if each["document"] in known]
        is_clean = all([documents.edit(*edit) for edit in edits])  # noqa: C419
        frame: Frame = self._frames.frame(document) | {"is_merged": not is_clean}
        if is_current and sum(len(text) for text, _ in frame["pieces"]) == intent["length"] and not frame["busy"]:
            del frame["pieces"]  # the browser has this very text
        return frame

    def _walk(self, intent: Frame) -> None:
        document, message = intent["document"], intent.get("message")
        match intent["action"]:
            case "undo":
                self._documents.undo(document)
            case "redo":
                self._documents.redo(document)
            case "version":
                self._documents.show_version(document, intent["message"])
            case _:
                self._documents.go_to(document, message)

    def _start(self, intent: Frame) -> Writing | None:
        document, request_id, continuations = intent["document"], intent["request_id"], self._workspace.continuations
        if is_done(self._workspace.store, request_id):
            return None
        settings = self._settings.read(intent["settings"])
        match intent["action"]:
            case "generate":
                return continuations.generate(document, _cursor(intent), settings, request_id)
            case "continue":
                return continuations.continue_reply(document, settings, request_id)
            case "weave":
                return continuations.weave(document, _cursor(intent), settings, request_id)
            case "regenerate":
                self._workspace.writer.finish(document)
                return continuations.regenerate(document, settings, request_id)
            case "branch":
                self._workspace.writer.finish(document)
                return continuations.branch(
                    document, intent["message"], intent["index"], intent["rank"], settings, request_id
                )
        raise InputError("The page is out of date. Reload it.")


def _edit(given: Frame) -> Edit:
    return Edit(int(given["start"]), *(as_text(given.get(name)) for name in Edit._fields[1:]))


def _cursor(intent: Frame) -> Edit | None:
    return _edit(intent["cursor"]) if intent.get("cursor") else None
