"""Save, rename, delete and compare presets."""

import asyncio
from functools import partial
from typing import Any, Final

from modules.core.messages import Prompt
from modules.core.settings import Settings
from modules.errors import InputError
from modules.models.model import Model
from modules.replies.comparison import Comparison, own_prompt
from modules.storage.database.intents import once
from modules.ui.settings.values import PageSettings
from modules.ui.shared.endings import describe_ending
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget
from modules.workspace.workspace import Workspace

_FRAME_SECONDS: Final = 0.15
_KEPT_COMPARISONS: Final = 8


def build_preset_tools(workspace: Workspace, settings: PageSettings) -> None:
    """This widget also brings the settings' values to the page."""
    content, store = workspace.content, workspace.store

    @answering
    def presets(_: Frame) -> Frame:
        own = {name: content.is_own("preset", path) for name, path in content.listing("preset").items()}
        return {"presets": list(own.items()), "with_extras": settings.with_extras(), "values": settings.values()}

    @answering
    def save(intent: Frame) -> Frame:
        saving = partial(settings.save_as_preset, intent["name"], intent["settings"], intent["everything"])
        name = once(store, intent.get("request_id"), saving)
        return presets(intent) | {"values": {"preset": name}}

    @answering
    def rename(intent: Frame) -> Frame:
        name = once(
            store, intent.get("request_id"), partial(content.rename, "preset", intent["preset"], intent["name"])
        )
        settings.follow_rename(intent["preset"], name)
        return presets(intent) | {"values": {"preset": name}}

    @answering
    def remove(intent: Frame) -> Frame:
        return {"trash_id": once(store, intent.get("request_id"), partial(content.remove, "preset", intent["preset"]))}

    @answering
    def restore(intent: Frame) -> None:
        content.restore("preset", intent["trash_id"])

    @answering
    def use(intent: Frame) -> Frame:
        return {"values": settings.apply_preset(intent["preset"])}

    functions = [presets, save, rename, remove, restore, use, *_comparing(workspace, settings)]
    widget("settings/presets", functions, elem_id="preset-tools")


def _comparing(workspace: Workspace, settings: PageSettings) -> list[Any]:
    recent: dict[str, Comparison] = {}

    def find(intent: Frame) -> Comparison:
        if intent["request_id"] not in recent:
            raise InputError("This comparison is gone. Start another.")
        return recent[intent["request_id"]]

    @answering
    def compare(intent: Frame) -> Frame:
        shown = intent["settings"] | {"stream": True}
        sides = [(name, settings.read(shown, name)) for name in intent["presets"]]
        seed = Settings.parse({"seed": intent["seed"] or None}).draw_seed()

        def write(model: Model, chosen: Settings) -> tuple[Prompt, dict[str, Any]]:
            if intent["prompt"]:
                return own_prompt(model, intent["prompt"], intent["as_message"], chosen)
            if not intent["conversation"]:
                raise InputError("Write a prompt, or open a chat or a document first.")
            return workspace.next_prompt(intent["conversation"], model, chosen)

        recent[intent["request_id"]] = Comparison(workspace.host, sides, write, seed, intent["blind"])
        for old in list(recent)[:-_KEPT_COMPARISONS]:
            recent.pop(old).cancel()
        return {"seed": str(seed)}

    @answering
    def frame(intent: Frame) -> Frame:
        comparison = find(intent)
        busy = not all(run.done for run in comparison.runs)
        sides = []
        for run in comparison.runs:
            reply, ended = run.reply, {}
            if reply and reply.finish_reason:
                ended = {name: getattr(reply, name) for name in ("finish_reason", "stop_string", "completion_tokens")}
            sides.append({"text": reply.text if reply else "", "ending": describe_ending(ended), "error": run.error})
        return {"busy": busy, "sides": sides, "presets": None if comparison.is_blind else comparison.presets}

    async def follow(intent: Frame) -> Frame:
        await asyncio.sleep(_FRAME_SECONDS)
        return frame(intent)

    @answering
    def reveal(intent: Frame) -> Frame:
        find(intent).is_blind = False
        return frame(intent)

    @answering
    def stop(intent: Frame) -> None:
        find(intent).cancel()

    return [compare, follow, reveal, stop]
