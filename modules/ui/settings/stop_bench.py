"""The stop workbench: the stops that a field parses to, and where each would cut the last reply."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from modules.core.files import as_pasted
from modules.core.settings import Settings
from modules.core.stop_field import StopFieldError, parse_stop_field
from modules.core.stopping import Stops
from modules.errors import TokenloomError
from modules.ui.settings.values import PageSettings
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget
from modules.workspace.workspace import Workspace


def build_stop_bench(workspace: Workspace, settings: PageSettings) -> None:
    @answering
    def other_stops(intent: Frame) -> Frame:
        """Apart from `inspect`, because it writes the whole prompt, which is too much for each keystroke."""
        chosen = settings.read({"preset": intent["preset"], "custom_stopping_strings": ""})
        sources = dict.fromkeys(chosen.stops, "preset")
        if (model := workspace.host.model) and intent["chat"]:
            with suppress(TokenloomError):  # what is wrong with the prompt is reported when it is sent
                stops = Settings.parse(workspace.next_prompt(intent["chat"], model, chosen)[1]).stops
                sources = dict.fromkeys(stops, "template") | sources
        return {"others": list(sources.items())}

    @answering
    def inspect(intent: Frame) -> Frame:
        field = as_pasted(intent["field"])
        try:
            own = dict.fromkeys(filter(None, parse_stop_field(field)), "field")
        except StopFieldError as error:
            return {"mistake": [field[: error.place], field[error.place : error.place + 1], field[error.place + 1 :]]}
        sources = own | {stop: source for stop, source in intent["others"] if stop not in own}
        frame: Frame = {"stops": list(sources.items())}
        if reply := intent["conversation"] and workspace.last_reply(intent["conversation"]):
            texts = dict.fromkeys([reply.text, reply.shown])
            frame |= {"texts": [mark_stops(text, list(sources)) for text in texts]}
            frame |= {"ended_at": reply.details.get("stop_string")}
        return frame

    widget("settings/stop_bench", [other_stops, inspect], elem_id="stop-bench")


def mark_stops(text: str, stops: Sequence[str]) -> Frame:
    """The text in pieces, each with the stops whose first match covers it, and the stop that would end the reply."""
    cut = Stops(stops).cut(text, finished=True)
    spans = {stop: range(at, at + len(stop)) for stop in stops if (at := text.find(stop)) >= 0}
    edges = sorted({0, len(text), *(edge for span in spans.values() for edge in (span.start, span.stop))})
    pieces = [
        {"text": text[start:end], "stops": [stop for stop in spans if start in spans[stop]], "kept": start < cut.length}
        for start, end in pairwise(edges)
    ]
    return {"pieces": pieces, "winner": cut.stop}
