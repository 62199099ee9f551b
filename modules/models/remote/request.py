"""From a prompt and settings to one server's request, or to a refusal that names what it cannot do."""

import json
from dataclasses import dataclass, fields, replace
from typing import Final

from modules.core.limits import LENGTH_WITHOUT_CONTEXT
from modules.core.messages import Chat, Message, Prompt, guess_tokens
from modules.core.openai_messages import to_openai
from modules.core.settings import CONSTRAINT_NAMES, SWITCHES, UNLIMITED, Settings
from modules.errors import InputError
from modules.models.remote.dialects import Fields
from modules.models.remote.discovery import ServedModel

# Settings that need no rule: they are the same on every server, or are applied here.
_WITHOUT_RULE: Final = (
    "custom_stopping_strings",
    "stop",
    "stopping_strings",
    "stream",
    "n",
    "seed",
    "logprobs",
    "reply_format",
)
_CHAT_FIELD_NAMES: Final = {"continues": "continuing a message", "template_options": "chat_template_kwargs"}
_SCORING_FIELDS: Final = ("model", "logprobs", "add_bos_token", "add_special_tokens", "truncation_length")
_SEED_STRIDE: Final = 0x9E3779B1  # so that the second choice of seed 1 is not the first of seed 2


@dataclass(frozen=True)
class ServerRequest:
    """What to send to a server for one reply."""

    path: str
    body: Fields | None
    """None if no token is wanted."""
    scoring: Fields | None
    """A request that only scores the prompt. Within a stream, servers do not mark where an echo ends."""
    prefix: str
    """A forced prefix that went into the prompt, and so will not come back."""
    alternatives: int | None
    """How many top log-probabilities to keep for each token. None for no log-probabilities."""


def build_request(served: ServedModel, prompt: Prompt, settings: Settings, seed: int, choice: int) -> ServerRequest:
    dialect, is_chat = served.dialect, isinstance(prompt, Chat)
    refused = _check_prompt(served, prompt)
    if "truncation_length" not in dialect.settings and guess_tokens(prompt) < settings.truncation_length:
        settings = settings.model_copy(update={"truncation_length": 0})  # some clients always send it
    if settings.max_new_tokens == UNLIMITED and not dialect.takes_unlimited_length:
        room = (served.context_size or LENGTH_WITHOUT_CONTEXT) - (0 if is_chat else guess_tokens(prompt))
        settings = settings.model_copy(update={"max_new_tokens": max(room, 1)})
    prefix = "" if "forced_prefix" in dialect.settings else settings.unwritten_prefix
    if (sent := _with_prefix(served, prompt, settings, prefix)) is None:
        refused.append(f"forced_prefix with {next(iter(settings.constraints), 'this kind of prompt')}")
    body: Fields = {"model": served.model, "stream": True, "stream_options": {"include_usage": True}, **dialect.always}
    refused += _translate(served, settings, is_chat, body)
    body["seed"] = (seed + choice * _SEED_STRIDE) % dialect.seeds
    if isinstance(sent, Chat):
        refused += _translate_chat(served, sent, body)
        if dialect.reserves_reply and served.context_size and settings.max_new_tokens >= served.context_size:
            del body["max_tokens"]
    else:
        body["prompt"] = sent or (sent if dialect.takes_empty_prompt else "\n")
    if settings.logprobs is not None:
        count = max(settings.logprobs, 1)  # some take 0 for "none at all"
        body |= {"logprobs": True, "top_logprobs": count} if is_chat else {"logprobs": count}
        if not (is_chat or dialect.text_logprobs):
            refused.append("logprobs")
    if settings.prompt_logprobs and (is_chat or not dialect.scores_prompts):
        refused.append("prompt_logprobs")
    if "reply_so_far" in refused and settings.constraints:
        raise InputError(
            f"The {dialect.name} server cannot apply a constraint to a reply that has begun (reply_so_far). "
            "Write the reply anew, or remove the constraint."
        )
    if refused:
        raise InputError(f"The {dialect.name} server cannot honour {', '.join(dict.fromkeys(refused))}.")
    _require_json(body)
    path = "/chat/completions" if is_chat else "/completions"
    scoring = _scoring(body, prompt) if settings.prompt_logprobs else None
    return ServerRequest(
        path=path,
        body=body if settings.max_new_tokens else None,
        scoring=scoring,
        prefix=prefix,
        alternatives=settings.logprobs,
    )


def _scoring(body: Fields, prompt: Prompt) -> Fields:
    shared = {name: body[name] for name in _SCORING_FIELDS if name in body}
    return {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 1} | shared


def _translate(served: ServedModel, settings: Settings, is_chat: bool, body: Fields) -> list[str]:
    """Add the settings to `body`, and return those that cannot be. Neutral ones go too, or the server's own apply."""
    dialect = served.dialect
    rules = {**dialect.settings, **(dialect.chat_only if is_chat else dialect.text_only)}
    refused = [name for name in Settings.model_fields if name not in rules and _needs_rule(served, settings, name)]
    for name, rule in rules.items():
        if name in (*_WITHOUT_RULE, "prompt_logprobs") or (
            name in CONSTRAINT_NAMES and name not in settings.constraints
        ):
            continue
        result = {rule: getattr(settings, name)} if isinstance(rule, str) else rule(settings)
        if isinstance(result, str):
            refused.append(result)
        else:
            body |= result
    return refused


def _needs_rule(served: ServedModel, settings: Settings, name: str) -> bool:
    if name in (*_WITHOUT_RULE, "prompt_logprobs", "forced_prefix"):
        return False
    if name == "truncation_length" and served.context_size and settings.truncation_length >= served.context_size:
        return False  # what fits the server needs no cut, and it refuses the rest
    return settings.is_on(name) and any(map(settings.is_on, SWITCHES.get(name, (name,))))


def _translate_chat(served: ServedModel, chat: Chat, body: Fields) -> list[str]:
    body["messages"] = list(map(to_openai, chat.messages))
    if chat.tools:  # servers differ in the defaults, and some refuse a tool_choice without tools
        body |= {"tools": list(chat.tools), "tool_choice": "auto", "parallel_tool_calls": True}
    refused, plain = [], Chat(chat.messages, chat.tools)
    if chat.offered_tools and not served.dialect.takes_tools:
        refused.append("tools, which the model's template does not know")
    ends_with_reply = any(message.role == "assistant" for message in chat.messages[-1:])
    if ends_with_reply and served.dialect.always_continues and not chat.continues:
        refused.append("a new turn straight after the assistant's message")
    for name in (field.name for field in fields(chat)):
        if getattr(chat, name) == getattr(plain, name) or ("tool" in name and not chat.tools):
            continue
        rule = served.dialect.chat.get(name)
        result = {rule: getattr(chat, name)} if isinstance(rule, str) else rule(chat) if rule else name
        if isinstance(result, str):
            refused.append(_CHAT_FIELD_NAMES.get(result, result))
        else:
            body |= result
    return refused


def _check_prompt(served: ServedModel, prompt: object) -> list[str]:
    if isinstance(prompt, str | Chat):
        return []
    if not isinstance(prompt, list | tuple) or not all(type(token) is int for token in prompt):
        raise InputError(f"A prompt is text or a list of token ids, not {type(prompt).__name__}.")
    return [] if served.dialect.takes_token_ids else ["a prompt of token ids"]


def _with_prefix(served: ServedModel, prompt: Prompt, settings: Settings, prefix: str) -> Prompt | None:
    """Return the prompt with the forced prefix at its end, or None if the server cannot continue that."""
    if not prefix:
        return prompt
    if settings.constraints:  # the server would begin the constraint after a prefix that may be part of it
        return None
    if not isinstance(prompt, Chat):
        return prompt + prefix if isinstance(prompt, str) and served.dialect.continues_text else None
    if "continues" not in served.dialect.chat:
        return None
    earlier = list(prompt.messages)
    so_far = earlier.pop().raw_text if prompt.continues else ""
    return replace(prompt, messages=[*earlier, Message.of("assistant", so_far + prefix)], continues=True)


def _require_json(body: Fields) -> None:
    try:
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"The request cannot be sent as JSON: {error}.") from None
