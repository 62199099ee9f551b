"""The sidebar's plot of the next token's candidates, and of the samplers that remove them."""

from typing import Final

from modules.core.settings import Settings
from modules.errors import InputError, UnavailableError
from modules.models.model import Model
from modules.replies.sampler_trace import trace_samplers
from modules.ui.settings.values import PageSettings
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget
from modules.workspace.workspace import Workspace

_CONTEXT_TOKENS: Final = 14


def build_sampler_plot(workspace: Workspace, settings: PageSettings) -> None:
    @answering
    def trace(intent: Frame) -> Frame:
        if (model := workspace.host.model) is None:
            raise UnavailableError("The plot appears once a model is ready.")
        if not model.capabilities.filters:
            raise InputError("A remote server runs its own samplers, and does not show what they remove.")
        if not intent["conversation"]:
            raise InputError("Open a chat or a document, to see the candidates for its next token.")
        prompt, values = workspace.next_prompt(intent["conversation"], model, settings.read(intent["settings"]))
        written = intent["written"]
        traced = trace_samplers(model, prompt, Settings.parse(values), written)
        return {
            "context": model.decode(traced.tokens[: len(traced.tokens) - len(written)][-_CONTEXT_TOKENS:]),
            "written": model.decode(written),
            "cuts": [cut._asdict() for cut in traced.cuts],
            "candidates": [
                each._asdict()
                | {"text": _label(model, each.token), "ends": each.token in model.require_vocabulary().ends}
                for each in traced.candidates
            ],
        }

    widget("settings/sampler_plot", [trace], elem_id="sampler-plot")


def _label(model: Model, token: int) -> str:
    return model.require_vocabulary().tokenizer.piece(token).decode(errors="backslashreplace") or "(end)"
