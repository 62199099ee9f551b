"""A receipt as code that asks a running server for the same reply."""

import json
import shlex
from collections.abc import Iterable
from typing import Any, Final

from modules.core.openai_messages import chat_from_json
from modules.core.settings import Settings
from modules.models.context_window import encode_prompt
from modules.models.model import Model
from modules.replies.receipts import Receipt

_KEY: Final = "TOKENLOOM_API_KEY"
_PYTHON: Final = """\
import json
import os
from urllib.request import Request, urlopen

body = {{
{fields}}}
headers = {{'Content-Type': 'application/json', 'Authorization': 'Bearer ' + os.environ.get({key!r}, '')}}
with urlopen(Request({url!r}, json.dumps(body).encode(), headers)) as response:
    print(json.load(response)['choices'][0]{text})
"""


def snippets(receipt: Receipt, model: Model | None, origin: str) -> dict[str, str]:
    """Return code that repeats a request, by language. `origin` is the server as the user reaches it."""
    receipt.require_prompt()
    body = _prompt_fields(receipt, model) | receipt.settings
    if not receipt.is_whole and receipt.completion_tokens is not None:  # the settings alone would not end it there
        body["max_new_tokens"] = receipt.completion_tokens
    is_chat = "messages" in body
    url = f"{origin}/v1/chat/completions" if is_chat else f"{origin}/v1/completions"
    headers = f"-H 'Content-Type: application/json' -H \"Authorization: Bearer ${_KEY}\""
    # On standard input, because an argument cannot hold a long prompt. No line of the JSON can end the quotation.
    fields = _lines(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in body.items()).removesuffix(",\n")
    curl = f"curl -sS {shlex.quote(url)} \\\n  {headers} \\\n  --data-binary @- <<'END'\n{{\n{fields}\n}}\nEND\n"
    fields = _lines(f"{name!r}: {value!r}" for name, value in body.items())
    text = "['message']['content']" if is_chat else "['text']"
    return {"curl": curl, "Python": _PYTHON.format(fields=fields, key=_KEY, url=url, text=text)}


def _lines(fields: Iterable[str]) -> str:
    return "".join(f"    {field},\n" for field in fields)


def _prompt_fields(receipt: Receipt, model: Model | None) -> dict[str, Any]:
    if isinstance(receipt.prompt, dict):
        chat = chat_from_json(receipt.prompt)
        options = {"chat_template_kwargs": chat.template_options, "thinking_budget": chat.thinking_budget}
        return {name: value for name, value in ({"continue_": chat.continues} | options).items() if value} | {
            "messages": receipt.prompt["messages"]
        }
    # Text reads better than ids, where it stands for the very same tokens.
    is_same = (
        model
        and model.vocabulary
        and receipt.prompt
        == encode_prompt(model.vocabulary.tokenizer, receipt.prompt_text, Settings.parse(receipt.settings))
    )
    return {"prompt": receipt.prompt_text if is_same else receipt.prompt_for(model) if model else receipt.prompt}
