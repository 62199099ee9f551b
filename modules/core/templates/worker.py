"""A program that renders chat templates as transformers does. Each request and each answer is a line of JSON.

It first prints its process id, because on Windows a virtual environment's Python is only a launcher.
"""

import faulthandler
import json
import os
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, Final, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from modules.core.limits import LONGEST_PROMPT
from modules.errors import describe

_ORPHAN_SECONDS: Final = 120  # a server that was killed cannot end a runaway template
_REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")
_DEFAULTS: Final = {"bos_token": "", "eos_token": "", "tools": None, "documents": None, "add_generation_prompt": False}


class _GenerationTag(Extension):
    """`{% generation %}` marks a reply for training, and does nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """A namespace without private names, by which it could pose as another kind of object."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        Namespace.__setitem__(self, name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter. Jinja's own would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    def plain_dict(*pairs: Any, **values: Any) -> dict[Any, Any]:
        """The templates' `dict`. The class itself would let `dict.update(a, b)` past the sandbox."""
        return dict(*pairs, **values)

    vars(plain_dict)["fromkeys"] = dict.fromkeys
    extensions = [loopcontrols, _GenerationTag]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    functions = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source, functions | {"dict": plain_dict, "namespace": _PublicNamespace})


def _normalised(message: dict[str, Any]) -> dict[str, Any]:
    """Return A message without its nulls, and with its reasoning under each name that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def _render(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    template, values = _compile(source), _DEFAULTS | variables | {"messages": list(map(_normalised, messages))}
    try:
        return template.render(values)
    except TypeError:
        if values["tools"] is not None:
            raise
    # Hermes's template loops over `tools` unasked. An empty list is no default, because Llama's takes it for tools.
    return template.render(values | {"tools": []})


def _answer(request: bytes) -> dict[str, Any]:
    try:
        return {"text": _render(**json.loads(request))[: LONGEST_PROMPT + 1]}
    except jinja2.TemplateSyntaxError as error:
        return {"problem": error.message, "line": error.lineno}
    except MemoryError:
        return {"is_too_large": True}
    except Exception as error:  # a template raises whatever it likes
        return {"problem": describe(error)[:1000]}


if __name__ == "__main__":
    print(os.getpid(), flush=True)
    for request in sys.stdin.buffer:
        faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True)
        print(json.dumps(_answer(request)), flush=True)
        faulthandler.cancel_dump_traceback_later()
