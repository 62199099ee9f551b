"""Chat templates in Jinja. Other tools' lists of prefixes and suffixes are read as such a template."""

import json
from collections.abc import Mapping, Sized
from datetime import datetime
from functools import lru_cache
from math import prod
from typing import Any, Final, NoReturn

import jinja2
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modules.errors import InputError, describe
from modules.files import File, TextLoader, as_flag, as_text, lower_keys
from modules.library.template_budget import require_writable, within_budget

_Around = tuple[str, str]
_FIRST_TURN: Final = r"<|user|> <|user-message|>\n<|bot|> <|bot-message|>\n"
_SAMPLE: Final = "Your message"


class _Sandbox(ImmutableSandboxedEnvironment):
    """These two operators can fill the memory in one step, which a budget would notice too late."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            require_writable(right * left.bit_length() if isinstance(left, int) else 0)
        elif isinstance(left, Sized) or isinstance(right, Sized):
            require_writable(prod(len(side) if isinstance(side, Sized) else side for side in (left, right)))
        return super().call_binop(context, operator, left, right)


def read_template(file: File) -> str:
    source = file.text() if file.suffix == ".jinja" else _convert(lower_keys(file.mapping(TextLoader)), file.name)
    sample_prompt(source, file.name)
    return source


def sample_prompt(source: str, name: str) -> str:
    """What a template makes of one message. One that cannot write it is refused by its `name`."""
    try:
        text = within_budget(
            render_template, source, [{"role": "user", "content": _SAMPLE}], add_generation_prompt=True
        )
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{name} has a mistake on line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template raises whatever it likes
        raise InputError(f"{name} cannot write a message: {describe(error)}") from None
    if _SAMPLE not in text:
        raise InputError(f"{name} does not write the `content` of its `messages`.")
    return text


def is_template(values: dict[str, Any]) -> bool:
    return bool(values.keys() & {"instruction_template", "turn_template", "input_sequence"})


def render_template(source: str, messages: object, **variables: Any) -> str:
    """For a model whose tokenizer is not transformers', which would do this."""
    return _compile(source).render({"bos_token": "", "eos_token": ""} | variables, messages=messages)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    functions = {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source, functions)


def _convert(values: dict[str, Any], source: str) -> str:
    text = {key: as_text(value) for key, value in values.items()}
    if text.get("instruction_template"):
        return text["instruction_template"]
    if "input_sequence" in text:
        return _from_sequences(text, wrap=as_flag(values.get("wrap")))
    user, bot = text.get("user", text.get("your_name")), text.get("bot", text.get("name"))
    if user is None or bot is None:
        raise InputError(f"{source} is not a chat template: it has no `instruction_template`, or `user` and `bot`.")
    turn = (text.get("turn_template") or _FIRST_TURN).replace("\\n", "\n")
    before, _, rest = turn.partition("<|user-message|>")
    between, _, after = rest.partition("<|bot-message|>")
    closing, mark, opening = between.partition("<|bot|>")
    start, slot, end = text.get("context", "").partition("<|system-message|>")
    roles = {
        "system": (start, end) if slot else ("", "\n\n"),
        "user": (before.replace("<|user|>", user), closing),
        "assistant": ((bot if mark else "") + opening, after),
    }
    return _write_jinja(roles, start + text.get("system_message", "") + end)


def _from_sequences(text: Mapping[str, str], wrap: bool) -> str:
    """SillyTavern's `wrap` puts each sequence on a line of its own."""
    line = "\n" * wrap

    def around(name: str) -> _Around:
        prefix = text.get(f"{name}_sequence", "")
        return prefix + line * bool(prefix), text.get(f"{name}_suffix") or line

    return _write_jinja({"system": around("system"), "user": around("input"), "assistant": around("output")})


def _write_jinja(roles: Mapping[str, _Around], default_system: str = "") -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = ["{%- if messages[0].role != 'system' %}{{- " + quoted(default_system) + " }}{%- endif %}"]
    lines = [*lines * bool(default_system), "{%- for message in messages %}"]
    for role, (prefix, suffix) in roles.items():
        written = f"{quoted(prefix)} + message.content + {quoted(suffix)}"
        lines.append(f"    {{%- if message.role == '{role}' %}}{{{{- {written} }}}}{{%- endif %}}")
    opening = quoted(roles["assistant"][0].rstrip(" "))
    return "\n".join([*lines, "{%- endfor %}", "{%- if add_generation_prompt %}{{- " + opening + " }}{%- endif %}\n"])
