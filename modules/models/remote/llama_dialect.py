"""llama.cpp's dialect. It has most of our samplers, and is told to run them in our order."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Final

from modules.core.limits import LENGTH_WITHOUT_CONTEXT
from modules.core.messages import Chat
from modules.core.settings import Settings
from modules.engine.sampling.logits_processors import LOGITS_PROCESSORS
from modules.models.remote.dialects import TEMPLATE_CHAT, Dialect, Fields, gbnf_rules, same, schema_of

_SAMPLERS: Final[Mapping[str, str]] = {
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), "penalties"),
    **same("dry", "top_n_sigma", "temperature", "top_k", "top_p", "min_p", "xtc"),
    "dynamic_temperature": "temperature",
    "typical_p": "typ_p",
}


def _order(settings: Settings) -> Fields:
    ours = [name for name in (*settings.sampler_priority, *LOGITS_PROCESSORS) if name in _SAMPLERS]
    theirs = list(
        dict.fromkeys(_SAMPLERS[name] for name in ours if LOGITS_PROCESSORS[name].when_greedy or not settings.greedy)
    )
    if settings.temperature_last or settings.greedy:
        theirs = [*(name for name in theirs if name != "temperature"), "temperature"]
    return {"samplers": theirs}


def _temperature(settings: Settings) -> Fields | str:
    if settings.greedy or not settings.dynamic_temperature:
        return {"temperature": 0 if settings.greedy else settings.temperature, "dynatemp_range": 0}
    low, high = settings.dynatemp_low, settings.dynatemp_high
    if low > high:
        return "dynatemp_low above dynatemp_high"
    return {"temperature": (low + high) / 2, "dynatemp_range": (high - low) / 2}


def _mirostat(settings: Settings) -> Fields | str:
    if settings.greedy or not settings.mirostat_mode:
        return {"mirostat": 0}
    switches = (LOGITS_PROCESSORS[name].switch for name in _SAMPLERS if name != "temperature")
    others = list(filter(settings.is_on, switches))
    return f"mirostat_mode together with {others[0]}" if others else {"mirostat": settings.mirostat_mode}


def _range(context_size: int, settings: Settings) -> Fields:
    """Return the penalty range, at most the context: it has no value for "all", and allocates whatever it is sent."""
    tokens = min(settings.repetition_penalty_range or context_size, context_size)
    return dict.fromkeys(("repeat_last_n", "dry_penalty_last_n"), tokens)


def _breakers(settings: Settings) -> Fields:
    return {"dry_sequence_breakers": settings.dry_sequence_breakers or ["\0"]}  # it refuses an empty list


def _biases(settings: Settings) -> Fields:
    return {"logit_bias": [*settings.logit_bias.items(), *((token, False) for token in settings.custom_token_bans)]}


def _tool_choice(chat: Chat) -> Fields:
    """Return `tool_choice`. It takes no function's name, so a forced function is the only one that it is offered."""
    if isinstance(chat.tool_choice, str):
        return {"tool_choice": chat.tool_choice}
    name = chat.tool_choice["function"]["name"]
    return {"tool_choice": "required", "tools": [tool for tool in chat.tools if tool["function"]["name"] == name]}


# Read from tools/server/server-schema.cpp.
LLAMA_CPP: Final = Dialect(
    name="llama.cpp",
    settings={
        **same("top_k", "top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold", "dynatemp_exponent"),
        **same("presence_penalty", "frequency_penalty", "dry_multiplier", "dry_base", "dry_allowed_length"),
        **same("mirostat_tau", "mirostat_eta"),
        **dict.fromkeys(("temperature", "do_sample"), _temperature),
        **dict.fromkeys(("dynamic_temperature", "dynatemp_low", "dynatemp_high"), _temperature),
        **dict.fromkeys(("sampler_priority", "temperature_last"), _order),
        **dict.fromkeys(("logit_bias", "custom_token_bans"), _biases),
        **gbnf_rules("grammar", takes_left_recursion=False),
        "max_new_tokens": "max_tokens",
        "top_n_sigma": lambda s: {"top_n_sigma": s.top_n_sigma or -1},
        "mirostat_mode": _mirostat,
        "repetition_penalty": "repeat_penalty",
        "dry_sequence_breakers": _breakers,
        "ban_eos_token": "ignore_eos",
        "json_schema": lambda s: {"json_schema": schema_of(s)},
    },
    chat={**TEMPLATE_CHAT, "tool_choice": _tool_choice, "thinking_budget": "thinking_budget_tokens"},
    always={"timings_per_token": True},  # the counts are then known at a stop of ours too
    always_continues=True,
    enforces_calls=False,
    tokenizer=lambda text: ("/tokenize", {"content": text, "add_special": True}),
    seeds=2**32 - 1,  # the highest value asks for a random seed
)


def llama_cpp_for(context_size: int | None, takes_tools: bool) -> Dialect:
    """Return the dialect for one model. The server silently drops tools if the model's template has none."""
    ranges = {"repetition_penalty_range": partial(_range, context_size or LENGTH_WITHOUT_CONTEXT)}
    return replace(LLAMA_CPP, settings={**LLAMA_CPP.settings, **ranges}, takes_tools=takes_tools)
