"""The open document's own options, in the settings sidebar."""

from modules.storage.database import Store
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget, within_folder
from modules.workspace.workspace import Workspace


def build_story_options(workspace: Workspace) -> None:
    @answering
    def options(intent: Frame) -> Frame:
        values = workspace.documents.options(intent["conversation"]).model_dump()
        return {"values": values, "choices": {"lorebook": list(workspace.content.listing("lorebook"))}}

    @answering
    def choose(intent: Frame) -> None:
        workspace.documents.set_options(intent["conversation"], changed_option(workspace.store, intent))

    functions = within_folder(workspace.store, [options, choose])
    widget("notebook/options", functions, elem_id="story-options")


def changed_option(store: Store, intent: Frame) -> Frame:
    """The option that a field of a chat or a document sets. A tick changes one lorebook, so two tabs add up."""
    if "lorebook" not in intent:
        return {intent["name"]: intent["value"]}
    book, ticked = intent["lorebook"], store.conversation(intent["conversation"]).options.get("lorebooks", [])
    others = [name for name in ticked if name != book]
    return {"lorebooks": [*others, book] if intent["value"] else others}
