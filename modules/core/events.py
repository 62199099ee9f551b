"""The events of a chat reply as it streams. The page and each protocol only translate them."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "content_filter", "cancelled", "error"]


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    """Its place among the reply's tool calls."""
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the JSON of a call that has started."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class Done:
    finish_reason: FinishReason
    has_calls: bool


Event = ReasoningDelta | TextDelta | CallStart | CallArguments | Done
