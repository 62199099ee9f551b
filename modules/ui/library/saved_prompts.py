"""Server functions with which a text box offers the saved prompts."""

from collections.abc import Callable
from typing import Any

from modules.core.files import File
from modules.storage.content import Content
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering


def saved_prompts(content: Content) -> list[Callable[..., Any]]:
    @answering
    def prompt_names(_: Frame) -> Frame:
        return {"names": list(content.listing("prompt"))}

    @answering
    def prompt_text(intent: Frame) -> Frame:
        return {"text": File.read(content.find("prompt", intent["name"])).text().removesuffix("\n")}

    return [prompt_names, prompt_text]
