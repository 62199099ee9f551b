"""The Characters tab: a gallery and an editor for characters, personas, lorebooks, prompts and templates."""

from functools import partial
from typing import Final

from modules.conversation.context.characters import DEFAULT_USER
from modules.conversation.context.macros import Macros
from modules.storage.content import shown_name
from modules.storage.database.intents import once
from modules.storage.library.forms import read_form, replaced_entries, save_form
from modules.storage.library.merging import ConflictError
from modules.storage.library.personas import persona_titles
from modules.storage.library.templates import sample_prompt
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget
from modules.ui.transfers import picture_url
from modules.workspace.workspace import Workspace

_BLURB_CHARACTERS: Final = 200


def build_library(workspace: Workspace) -> None:
    content = workspace.content

    @answering
    def listing(intent: Frame) -> Frame:
        """Names alone. A tile asks for its summary when it comes into view, as a folder can hold gigabytes of cards."""
        kind = intent["kind"]
        titles = persona_titles(content) if kind == "persona" else {}
        if kind == "character":
            titles = {stem: shown_name(stem, name) for stem, name in workspace.store.character_names().items()}
        items = [
            {"name": name, "title": titles.get(name, name), "own": content.is_own(kind, path)}
            for name, path in content.listing(kind).items()
        ]
        return {"items": sorted(items, key=lambda item: str(item["title"]).casefold())}

    def fields_of(intent: Frame) -> Frame:
        fields = dict(read_form(content, intent["kind"], intent["name"]))
        return fields | {"picture": picture_url(content, intent["name"]) if fields.get("has_picture") else None}

    @answering
    def load(intent: Frame) -> Frame:
        """Without a name, what a new file's editor needs."""
        name, is_card = intent.get("name"), intent["kind"] == "character"
        return {
            "fields": fields_of(intent) if name else {},
            "worlds": list(content.listing("lorebook")) if is_card else [],
            "replaced": replaced_entries(content, name) if name and is_card else [],
        }

    @answering
    def summary(intent: Frame) -> Frame:
        fields = fields_of(intent)
        topics = ", ".join(key for entry in fields.get("entries", ()) for key in entry["keys"][:1])
        texts = (fields.get(key) for key in ("creator_notes", "description", "text", "first_mes"))
        blurb = next(filter(None, texts), topics)[:_BLURB_CHARACTERS]
        title = None  # of the other kinds, the listing has it
        if intent["kind"] == "character":
            title = shown_name(intent["name"], fields["name"])
            blurb = Macros(fields["name"], DEFAULT_USER).fill_names(blurb)
        elif intent["kind"] == "template":
            blurb = sample_prompt(fields["text"], intent["name"])[:_BLURB_CHARACTERS]
        return {"title": title, "blurb": blurb, "picture": fields["picture"]}

    @answering
    def save(intent: Frame) -> Frame:
        form = intent["kind"], intent.get("name"), intent["changes"], intent["seen"], intent["insist"]
        try:
            name = once(workspace.store, intent.get("request_id"), lambda: save_form(content, *form))
        except ConflictError as error:
            return {"question": str(error)}
        if intent["kind"] == "character":
            workspace.setups.card(name)  # so that the list of chats learns of a new name
        return {"name": name}

    @answering
    def remove(intent: Frame) -> Frame:
        removing = partial(content.remove, intent["kind"], intent["name"])
        return {"trash_id": once(workspace.store, intent.get("request_id"), removing)}

    @answering
    def restore(intent: Frame) -> None:
        content.restore(intent["kind"], intent["trash_id"])

    functions = [listing, load, summary, save, remove, restore]
    widget("library/tab", functions, elem_id="library")
