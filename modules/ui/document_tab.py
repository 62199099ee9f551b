"""The Notebook and Default tabs."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from modules.documents import Document
from modules.errors import TokenloomError
from modules.ui.following import Followers, Frame
from modules.ui.rendering import describe_ending
from modules.ui.settings_panel import SettingsPanel
from modules.ui.widgets import EVENT, widget
from modules.workspace import Workspace
from modules.writer import Writing


class DocumentTab:
    def __init__(self, workspace: Workspace, document: Document) -> None:
        self._workspace, self._document = workspace, document
        self._followers = Followers()

        async def stop(_: object = None) -> None:
            workspace.writer.stop(document.id)

        def save(intent: Frame) -> Frame:
            try:
                return {"draft": document.save(intent["text"], intent["draft"])}
            except TokenloomError as error:
                return {"error": f"Not saved. {error}"}

        scripts = ["frames.js", "document.js"]
        self._editor = widget(f"{document.kind}.html", scripts, [stop, save], elem_id=document.kind)

    def connect(self, panel: SettingsPanel) -> None:
        self._panel = panel
        self._editor.submit(self._act, panel.inputs, self._editor, **EVENT)

    async def _act(self, request: gr.Request, event: gr.EventData, *values: Any) -> AsyncIterator[Frame]:
        intent, writing = event._data, None
        answer = {"request": intent["request"]}
        if intent["action"] == "generate":
            try:
                self._document.save(intent["text"], intent["draft"])
                writing = self._document.generate(intent["text"], self._panel.read(values))
            except TokenloomError as error:
                yield answer | {"error": str(error)}
                return
        writing = writing or self._workspace.writer.writing(self._document.id)
        async for frame in self._followers.follow(request.session_hash, writing, self._draw):
            yield gr.skip() if frame is None else frame | answer

    def _draw(self, writing: Writing | None) -> Frame:
        live = writing.plan.message if writing and writing.plan else None
        view = self._document.view(live, writing.shown if writing else "")
        waiting = bool(writing) and not self._workspace.host.model
        ending = "" if writing else describe_ending(view.details)
        return {"text": view.text, "output": view.output, "ending": ending, "waiting": waiting}
