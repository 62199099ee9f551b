"""The line that says how a reply went and why it ended."""

from collections.abc import Mapping
from typing import Any, Final

from modules.core.stop_field import format_stop_field

_ENDINGS: Final = {
    "stop": "Finished",
    "length": "Reached the length limit",
    "content_filter": "Cut short by the server's content filter",
    "cancelled": "Stopped by you",
    "error": "Ended by an error",
    None: "Interrupted",
}


def describe_ending(details: Mapping[str, Any]) -> str:
    if "finish_reason" not in details:  # a greeting, or a message that was edited or imported
        return "Edited" if details.get("edited") else str(details.get("model", ""))
    stop = details.get("stop_string")
    parts = [f"Stopped at {format_stop_field([stop])}" if stop else _ENDINGS[details.get("finish_reason")]]
    if details.get("unloaded"):
        parts = ["Ended when the model was unloaded"]
    if tokens := details.get("completion_tokens"):
        parts.append(_counted(tokens, "token"))
    if speed := details.get("tokens_per_second"):
        parts.append(f"{speed:.1f} tokens/s")
    if cached := details.get("cached_tokens"):
        parts.append(f"{cached:,} reused")
    if details.get("seed") is not None:
        parts.append(f"seed {details['seed']}")
    for key, noun in (("dropped_messages", "oldest message"), ("dropped_tokens", "opening token")):
        if dropped := details.get(key):
            parts.append(f"{_counted(dropped, noun)} left out to fit the context")
    if dropped := details.get("dropped_lore"):
        parts.append(f"{dropped:,} lore {'entry' if dropped == 1 else 'entries'} left out to fit the lore budget")
    if details.get("dropped_examples"):
        parts.append("example dialogue left out to fit the context")
    return " · ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
