"""The Notebook and Default tabs."""

from modules.documents import ConflictError, Document
from modules.errors import TokenloomError
from modules.ui.endings import describe_ending
from modules.ui.following import Frame, next_frame, progress
from modules.ui.saved_prompts import saved_prompts
from modules.ui.settings_panel import SettingsPanel
from modules.ui.widgets import static, widget
from modules.workspace import Workspace


class DocumentTab:
    def __init__(self, workspace: Workspace, document: Document) -> None:
        self._workspace, self._document = workspace, document

        async def stop(_: object = None) -> None:
            workspace.writer.stop(document.id)

        async def follow(seen: Frame) -> Frame:
            await next_frame(workspace.writer.writing(document.id), seen)
            return self._frame()

        def save(intent: Frame) -> Frame:
            return self._save(intent)

        def generate(intent: Frame) -> Frame:
            return self._generate(intent)

        functions = [stop, follow, save, generate, *saved_prompts(workspace.content)]
        markup = f'<section class="mode document">{static(f"{document.kind}.html")}{static("document.html")}</section>'
        widget(markup, ["frames.js", "document.js"], functions, elem_id=document.kind)

    def connect(self, panel: SettingsPanel) -> None:
        self._panel = panel

    def _save(self, intent: Frame) -> Frame:
        try:
            if not intent.get("overrule"):
                self._document.require_unchanged(intent["head"], intent["text"])
            draft = self._document.save(intent["text"], intent["draft"])
            return {"draft": draft, "head": self._document.view().head}
        except TokenloomError as error:
            return {"error": f"Not saved. {error}", "conflict": isinstance(error, ConflictError)}

    def _generate(self, intent: Frame) -> Frame:
        """The browser has saved the text first."""
        try:
            self._document.require_unchanged(intent["head"], intent["text"])
            self._document.generate(intent["text"], self._panel.read(intent["settings"]), intent["ticket"])
        except TokenloomError as error:
            return {"error": str(error), "conflict": isinstance(error, ConflictError)}
        return self._frame()

    def _frame(self) -> Frame:
        writing = self._workspace.writer.latest(self._document.id)
        frame = progress(writing, self._workspace.host)
        view = self._document.view(frame.get("live"), writing.shown if writing else "")
        ending = "" if frame["busy"] else describe_ending(view.details)
        return frame | {"text": view.text, "output": view.output, "head": view.head, "ending": ending}
