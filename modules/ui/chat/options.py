"""The open chat's own options, in the settings sidebar."""

from modules.chat.options import ChatOptions
from modules.conversation.chat_formats import RWKV_FORMATS, own_format
from modules.models.model import Model
from modules.storage.library.personas import persona_titles
from modules.ui.library.saved_prompts import saved_prompts
from modules.ui.notebook.options import changed_option
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget, within_folder
from modules.workspace.workspace import Workspace


def build_chat_options(workspace: Workspace) -> None:
    content, setups = workspace.content, workspace.setups

    @answering
    def options(intent: Frame) -> Frame:
        values = ChatOptions.parse(workspace.store.conversation(intent["conversation"]).options).model_dump()
        choices = {kind: list(content.listing(kind)) for kind in ("persona", "lorebook", "template")}
        own = own_format(model) if (model := workspace.host.model) else None
        return {
            "values": values | {"template": setups.template_name},
            "choices": choices,
            "personas": persona_titles(content),
            "formats": list(RWKV_FORMATS),
            "own": {"label": _own_label(model), "text": own if isinstance(own, str) else ""},
        }

    @answering
    def choose(intent: Frame) -> None:
        if intent["name"] == "template":
            setups.pick_template(intent["value"])
        else:
            workspace.chats.set_options(intent["conversation"], changed_option(workspace.store, intent))

    functions = within_folder(workspace.store, [options, choose, *saved_prompts(content)])
    widget("chat/options", functions, elem_id="chat-options")


def _own_label(model: Model | None) -> str:
    if not model or model.capabilities.own_template:
        return "The server's own" if model else "The model's own"
    own = own_format(model)
    named = (f"The model's own: {name}" for name, known in RWKV_FORMATS.items() if known == own)
    return next(named, "The model's own") if own else "None: lines of Name: text"
