"""Server functions with which a chat or a document shows a token's alternatives, and a reply's receipt."""

import json
from collections.abc import Callable
from typing import Any, Final

from modules.replies.receipts import PROMPT_PURGED, Receipt, load_receipt
from modules.replies.replay import Replay
from modules.replies.snippets import snippets
from modules.replies.tokens import ScoredToken, token_at
from modules.ui.loom.token_view import TokenView, probability
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering
from modules.workspace.workspace import Workspace

_FRAME_SECONDS: Final = 0.2


def loom_functions(workspace: Workspace, view: TokenView) -> list[Callable[..., Any]]:
    replays: dict[object, Replay] = {}  # by request id

    def receipt_of(intent: Frame) -> Receipt:
        return load_receipt(workspace.store, workspace.store.message(intent["conversation"], intent["message"]).id)

    @answering
    def alternatives(intent: Frame) -> Frame:
        token = token_at(view.tokens(intent["conversation"], intent["message"]), intent["index"])
        return {"chosen": _choice(token.chosen), "top": list(map(_choice, token.top))}

    @answering
    def receipt(intent: Frame) -> Frame:
        kept = receipt_of(intent)
        created = workspace.store.message(intent["conversation"], intent["message"]).created
        # As text, because JavaScript would round a large seed.
        settings = {name: json.dumps(value, ensure_ascii=False) for name, value in kept.settings.items()}
        return {name: getattr(kept, name) for name in ("model", "revision", "description", "prompt_text")} | {
            "created": created,
            "settings": settings,
            "extensions": list(dict.fromkeys([*kept.processors, *kept.modifiers])),
            "thinking": kept.thinking and kept.thinking[0],
            "purged": PROMPT_PURGED if kept.is_purged else None,
            "code": None if kept.is_purged else snippets(kept, workspace.host.model, intent["origin"]),
        }

    @answering
    def replay(intent: Frame) -> None:
        for request_id in [request_id for request_id, run in list(replays.items()) if run.done]:
            replays.pop(request_id, None)
        replays[intent["request_id"]] = Replay(workspace.host, receipt_of(intent), workspace.extensions)

    async def replayed(intent: Frame) -> Frame:
        if (run := replays.get(intent["request_id"])) is None:
            return {"error": "The replay was lost. Start it again."}
        if intent.get("stop"):
            run.cancel()
        await run.changed(run.version, earliest=_FRAME_SECONDS, latest=5 * _FRAME_SECONDS)
        done = run.done
        return {"done": done, "error": run.error, "changes": run.changes, **run.compare()._asdict()}

    return [alternatives, receipt, replay, replayed]


def _choice(choice: ScoredToken) -> Frame:
    return {"id": choice.id, "text": choice.text, "kind": choice.kind, "probability": probability(choice.logprob)}
