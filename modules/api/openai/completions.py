"""`/v1/completions`."""

import math
from typing import Any, Final

from fastapi import Request, Response

from modules.api.bodies import read_body
from modules.api.openai.requests import CompletionRequest
from modules.api.openai.responses import Answer, Json, ReturnedTokens, finite
from modules.api.request_tracker import RequestTracker
from modules.engine.logprobs import TokenLogprob
from modules.errors import InputError
from modules.generation.loop import Generation
from modules.generation.reply import Reply
from modules.models.model import Model
from modules.text_generation import generate_reply
from modules.workspace.workspace import Workspace

_DEFAULT_LENGTH: Final = 16  # OpenAI's


async def complete(request: Request, workspace: Workspace, tracker: RequestTracker) -> Response:
    body = await read_body(request, CompletionRequest)
    settings = body.settings(workspace.content, _DEFAULT_LENGTH)
    if body.best_of not in (None, settings.n):
        raise InputError("best_of is not supported. Use n, or num_beams.")
    values: dict[str, Any] = settings.model_dump() | {"prompt_logprobs": body.echo and settings.logprobs is not None}
    prompts: list[Any] = (
        [body.prompt] if isinstance(body.prompt, str) or isinstance(body.prompt[0], int) else body.prompt
    )
    answers = []

    def begin(model: Model) -> Generation:
        generation = generate_reply(model, prompts, extensions=workspace.extensions, **values)
        texts = [p if isinstance(p, str) else model.decode(p) if body.echo else "" for p in prompts]
        hidden = None if settings.logprobs is None else model.hidden_tokens(settings)

        def choice(index: int) -> _Choice:
            return _Choice(texts[index // settings.n], body.echo, hidden)

        answers.append(Answer(body, "text_completion", model.name, choice, settings.n))
        return generation

    stream = await tracker.start(request, begin, len(prompts) * settings.n)
    return await answers[0].send(stream)


class _Choice:
    def __init__(self, prompt: str, echo: bool, hidden: frozenset[int] | None) -> None:
        self._echo = prompt if echo else ""
        self._tokens = None if hidden is None else ReturnedTokens(hidden)
        self._offset, self._scored = 0 if echo else len(prompt), 0

    def delta(self, reply: Reply) -> Json | None:
        text, self._echo = self._echo + reply.delta, ""
        entries = [*reply.prompt_logprobs[self._scored :], *self._tokens.take(reply)] if self._tokens else []
        self._scored = len(reply.prompt_logprobs)
        if not (text or entries or reply.finish_reason):
            return None
        return {"text": text, "logprobs": self._tokens and self._logprobs(entries)}

    def whole(self, final: Json) -> Json:
        return final

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.piece)  # the bytes that begin a character
        known = [None if math.isnan(entry.logprob) else entry for entry in entries]  # a prompt's first token has none
        return {
            "tokens": [entry.spelling for entry in entries],
            "token_logprobs": [entry and finite(entry.logprob) for entry in known],
            "top_logprobs": [
                entry and {each.spelling: finite(each.logprob) for each in (*entry.top, entry)} for entry in known
            ],
            "text_offset": offsets,
        }
