"""Tell a chat's character what day it is."""

from datetime import datetime
from typing import Any

params: dict[str, Any] = {"sentence": "Today is %A, %d %B %Y."}


def state_modifier(state: dict[str, Any]) -> dict[str, Any]:
    if "context" in state:
        state["context"] = f"{state['context']}\n{datetime.now().strftime(params['sentence'])}".strip()
    return state
