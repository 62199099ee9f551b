"""What each kind of server calls our settings. A setting that is not in a server's table is refused there."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from modules.core.files import as_pasted
from modules.core.messages import Chat
from modules.core.settings import Settings
from modules.filters.grammars import compile_grammar, is_gbnf
from modules.models.remote.left_recursion import is_left_recursive

Fields = dict[str, Any]
Rule = str | Callable[[Settings], Fields | str]
"""The server's name for a setting, or a function that gives the fields to send, or words for what it cannot do."""
ChatRule = str | Callable[[Chat], Fields | str]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One kind of server: its names for our settings, and what it can do."""

    name: str
    settings: Mapping[str, Rule]
    """Later rules win where two give the same field. Those of constraints run only for one that is set."""
    chat: Mapping[str, ChatRule]
    """For the fields of Chat. A rule runs only if its field is set."""
    text_only: Mapping[str, Rule] = field(default_factory=dict)
    chat_only: Mapping[str, Rule] = field(default_factory=dict)
    always: Mapping[str, Any] = field(default_factory=dict)
    seeds: int = 2**63
    """How many different seeds it takes."""
    takes_empty_prompt: bool = False
    takes_unlimited_length: bool = False
    takes_token_ids: bool = True
    continues_text: bool = True
    """Whether /completions continues the raw prompt, with no chat template around it."""
    always_continues: bool = False
    """Whether it continues a final assistant message, asked or not."""
    takes_tools: bool = True
    enforces_calls: bool = True
    """Whether a forced tool call is the whole of its answer."""
    mixes_calls_and_schema: bool = False
    """Whether a reply may call a tool although it has a schema."""
    tokenizer: Callable[[str], tuple[str, Fields]] | None = None
    """Gives the path and body of a request for a text's `tokens`."""
    text_logprobs: bool = True
    scores_prompts: bool = False
    reserves_reply: bool = False
    """Whether it refuses a request whose longest reply would not fit the context."""


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _temperature(settings: Settings) -> Fields:
    return {"temperature": 0 if settings.greedy else settings.temperature}


def _biases(settings: Settings) -> Fields:
    """Return `logit_bias` within OpenAI's range of ±100, where -100 is a ban."""
    biases = settings.logit_bias | dict.fromkeys(settings.custom_token_bans, -100)
    return {"logit_bias": {str(token): min(max(bias, -100), 100) for token, bias in biases.items()}} if biases else {}


def _top_p(settings: Settings) -> Fields:
    return {"top_p": max(settings.top_p, 1e-6)}  # 0 is refused, or taken for "not set"


def _response_format(settings: Settings) -> Fields:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema_of(settings)}}}


def schema_of(settings: Settings) -> Fields:
    """Return the schema to send. Servers take an empty one for none, so that becomes "any JSON"."""
    return settings.json_schema or {"type": ["object", "array", "string", "number", "boolean", "null"]}


def gbnf_rules(name: str, takes_left_recursion: bool = True) -> dict[str, Rule]:
    def grammar(settings: Settings) -> Fields | str:
        text = as_pasted(settings.grammar_string)
        if not is_gbnf(text):
            return "grammar_string in Lark (write it in GBNF)"
        compile_grammar("grammar_string", text)  # llama.cpp goes on without a grammar that it cannot read
        if not takes_left_recursion and is_left_recursive(text):
            return "grammar_string with a rule that begins with itself"
        return {name: text}

    def choices(settings: Settings) -> Fields:
        return {name: "root ::= " + " | ".join(map(_gbnf_literal, settings.choices or ()))}

    return {"grammar_string": grammar, "choices": choices}


def _gbnf_literal(text: str) -> str:
    escaped = (f"\\u{ord(each):04x}" if each < " " else f"\\{each}" if each in '"\\' else each for each in text)
    return f'"{"".join(escaped)}"'


def _continue(_: Chat) -> Fields:
    return {"continue_final_message": True, "add_generation_prompt": False}


_OPENAI: Final[Mapping[str, Rule]] = {
    **same("presence_penalty", "frequency_penalty"),
    "max_new_tokens": "max_tokens",
    "temperature": _temperature,
    "do_sample": _temperature,
    "top_p": _top_p,
}
_BIASES: Final[Mapping[str, Rule]] = {"logit_bias": _biases, "custom_token_bans": _biases}
_OPENAI_CHAT: Final = same("tool_choice", "parallel_tool_calls", "reasoning_effort")
TEMPLATE_CHAT: Final[Mapping[str, ChatRule]] = {
    **_OPENAI_CHAT,
    "template_options": "chat_template_kwargs",
    "continues": _continue,
}
_RUNNING_USAGE: Final = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

OPENAI: Final = Dialect(
    name="OpenAI-compatible",
    settings={**_OPENAI, **_BIASES},
    chat=_OPENAI_CHAT,
    chat_only={"json_schema": _response_format},
    mixes_calls_and_schema=True,
)

# Read from vllm/entrypoints/openai/{completion,chat_completion}/protocol.py.
VLLM: Final = Dialect(
    name="vLLM",
    settings={
        **_OPENAI,
        **_BIASES,
        **same("top_k", "min_p", "repetition_penalty", "skip_special_tokens"),
        "ban_eos_token": "ignore_eos",
        "min_length": lambda s: {"min_tokens": min(s.min_length, s.max_new_tokens)},
        "json_schema": lambda s: {"structured_outputs": {"json": schema_of(s)}},
        "regex": lambda s: {"structured_outputs": {"regex": s.regex}},
        "grammar_string": lambda s: {"structured_outputs": {"grammar": s.grammar_string}},
        "choices": lambda s: {"structured_outputs": {"choice": s.choices}},
    },
    chat={**TEMPLATE_CHAT, "thinking_budget": "thinking_token_budget"},
    text_only={"add_bos_token": "add_special_tokens"},
    always=_RUNNING_USAGE,
    scores_prompts=True,
    reserves_reply=True,
)

# Read from python/sglang/srt/entrypoints/openai/protocol.py.
SGLANG: Final = Dialect(
    name="SGLang",
    settings={
        **_OPENAI,
        **_BIASES,
        **same("min_p", "repetition_penalty", "skip_special_tokens", "regex"),
        **gbnf_rules("ebnf"),
        "top_k": lambda s: {"top_k": s.top_k or -1},
        "ban_eos_token": "ignore_eos",
        "min_length": lambda s: {"min_tokens": min(s.min_length, s.max_new_tokens)},
    },
    chat={**TEMPLATE_CHAT, "continues": "continue_final_message"},
    text_only={"json_schema": lambda s: {"json_schema": json.dumps(schema_of(s))}},
    chat_only={"json_schema": _response_format},
    always=_RUNNING_USAGE,
    reserves_reply=True,
)


def _ollama_thinking(chat: Chat) -> Fields | str:
    if chat.template_options.keys() != {"enable_thinking"}:
        return "chat_template_kwargs"
    return {} if chat.template_options["enable_thinking"] else {"reasoning_effort": "none"}


# Read from openai/openai.go.
OLLAMA: Final = Dialect(
    name="Ollama",
    settings=_OPENAI,
    chat={
        "reasoning_effort": "reasoning_effort",
        "template_options": _ollama_thinking,
        "tool_choice": lambda chat: {"tools": []} if chat.tool_choice == "none" else "tool_choice",
    },
    chat_only={"json_schema": _response_format},
    seeds=2**32 - 1,
    takes_token_ids=False,
    continues_text=False,
    enforces_calls=False,
    text_logprobs=False,
    always_continues=True,  # with some templates only, so neither choice can be promised
)

TOKENLOOM: Final = Dialect(
    name="Tokenloom",
    settings={**same(*Settings.model_fields), "json_schema": lambda s: {"json_schema": schema_of(s)}},
    chat={**TEMPLATE_CHAT, "thinking_budget": "thinking_budget"},
    always=_RUNNING_USAGE,
    seeds=2**64,
    takes_empty_prompt=True,
    takes_unlimited_length=True,
    mixes_calls_and_schema=True,
    tokenizer=lambda text: ("/v1/internal/encode", {"text": text}),
    scores_prompts=True,
)
