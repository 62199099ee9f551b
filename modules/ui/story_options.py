"""The open document's own options, in the settings sidebar."""

from modules.ui.following import Frame
from modules.ui.widgets import answering, static, widget, within_folder
from modules.workspace import Workspace


def build_story_options(workspace: Workspace) -> None:
    @answering
    def options(intent: Frame) -> Frame:
        values = workspace.documents.options(intent["conversation"]).model_dump()
        return {"values": values, "choices": {"lorebook": list(workspace.content.listing("lorebook"))}}

    @answering
    def choose(intent: Frame) -> None:
        workspace.documents.set_options(intent["conversation"], {intent["name"]: intent["value"]})

    functions = within_folder(workspace.store, [options, choose])
    widget(static("story-options.html"), ["options.js", "story-options.js"], functions, elem_id="story-options")
