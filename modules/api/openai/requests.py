"""The two request bodies. Any generation setting may stand beside their fields, under its own name."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

from pydantic import AliasChoices, ConfigDict, Field, StrictInt, field_validator

from modules.api.bodies import Body
from modules.core.limits import MOST_LOGPROBS, MOST_MESSAGES, MOST_REPLIES, MOST_TOOLS, require_at_most
from modules.core.settings import Settings
from modules.errors import InputError
from modules.presets import request_settings
from modules.storage.content import Content

_OTHER_NAMES: Final = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_length",
    "ignore_eos": "ban_eos_token",
    "repeat_penalty": "repetition_penalty",
    "grammar": "grammar_string",
}
_WITHOUT_EFFECT: Final = frozenset(
    ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prediction")
)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """As in vLLM: every chunk has the usage so far."""


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Common(Body):
    model: str = ""
    """Any name will do: the loaded model answers."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    preset: str | None = None
    """The settings to start from."""

    def settings(self, content: Content, length: int, **derived: Any) -> Settings:
        """Return the request's settings. `length` is the default length of the reply."""
        given = {name: value for name, value in (self.model_extra or {}).items() if name not in _WITHOUT_EFFECT}
        renamed = {ours: theirs for theirs, ours in _OTHER_NAMES.items() if theirs in given}
        values = _other_dialects(given) | {ours: given[theirs] for ours, theirs in renamed.items()}
        values = {name: value for name, value in values.items() if name not in _OTHER_NAMES} | derived
        if (form := self.response_format).type == "json_object":
            values["json_schema"] = (form.model_extra or {}).get("schema") or {"type": "object"}
        elif form.type == "json_schema":
            if form.json_schema is None:
                raise InputError("response_format.json_schema: Field required.")
            values["json_schema"] = form.json_schema.schema_
        try:
            return request_settings(
                values | {"preset": self.preset, "stream": self.stream}, content, {"max_new_tokens": length}
            )
        except InputError as error:
            raise InputError(re.sub(r"^\w+", lambda name: renamed.get(name[0], name[0]), str(error))) from None


def _other_dialects(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translate what clients of vLLM and llama.cpp send for "off", and for a bias."""
    values = {name: value for name, value in given.items() if (name, value) != ("json_schema", {})}
    if values.get("logprobs") is False:
        del values["logprobs"]
    pairs = values.get("logit_bias")
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        values["logit_bias"] = {str(token): -100 if amount is False else amount for token, amount in pairs}
    return values


Some = Field(min_length=1, fail_fast=True)
TokenIds = Annotated[list[StrictInt], Some]


class CompletionRequest(Common):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 20}]})

    prompt: str | TokenIds | Annotated[list[str], Some] | Annotated[list[TokenIds], Some]
    echo: bool = False
    """Begin the text, and the log-probabilities, with the prompt's."""
    suffix: Literal[""] = ""
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _within_limit(cls, prompt: object) -> object:
        """Check the number of prompts before the union does, which would blame the list for not being token ids."""
        if isinstance(prompt, list) and not any(isinstance(item, int) for item in prompt[:1]):
            require_at_most("it", len(prompt), MOST_REPLIES, "prompts")
        return prompt


class Part(Body):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None


class Function(Body):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class ChatRequest(Common):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]})

    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0
    character: str | None = None
    """A character whose text and greeting come first."""
    name1: str = ""
    """The user's name, for the character."""
    continue_: bool = Field(False, validation_alias=AliasChoices("continue_", "continue_final_message"))
    """Go on from the end of the last message, which is the assistant's."""
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: Annotated[int, Field(ge=-1)] | None = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )
    """The most tokens that the reasoning may have. -1 sets no limit."""
    chat_template_kwargs: dict[str, Any] = Field({})
    functions: Annotated[list[Any], Field(max_length=0)] = Field([])
    """Replaced by `tools`."""
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
