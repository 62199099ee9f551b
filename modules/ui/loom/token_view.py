"""Texts as HTML in which each token can be pointed at. Text is escaped here, once."""

import codecs
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from html import escape
from typing import Final

from modules.filters import Vocabulary
from modules.notebook.passage import Span
from modules.replies.receipts import load_tokens
from modules.replies.tokens import Token
from modules.workspace.workspace import Workspace

_KEPT: Final = 256


class TokenView:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._finished = lru_cache(maxsize=_KEPT)(self._stored)

    def tokens(self, conversation: int, message: int) -> list[Token]:
        writing = self._workspace.writer.writing(conversation)
        if writing and message in writing.messages:
            return writing.tokens(writing.messages.index(message))
        return load_tokens(self._workspace.store, self._workspace.store.message(conversation, message).id)

    def reply(self, conversation: int, span: Span) -> str:
        writing = self._workspace.writer.writing(conversation)
        if writing and span.reply in writing.messages:
            index = writing.messages.index(span.reply)
            return _reply_html(span, writing.tokens(index), writing.content(index).raw_text)
        return self._finished(conversation, span)

    def typed(self, text: str) -> str:
        if not ((model := self._workspace.host.model) and model.vocabulary):
            return escape(text)
        spell = partial(_typed_html, model.vocabulary)
        return model.vocabulary.cached("typed tokens", lambda: lru_cache(maxsize=_KEPT)(spell))(text)

    def _stored(self, conversation: int, span: Span) -> str:
        raw = self._workspace.store.message(conversation, span.reply).message.raw_text
        return _reply_html(span, load_tokens(self._workspace.store, span.reply), raw)


def probability(logprob: float) -> float | None:
    return None if math.isnan(logprob) else math.exp(min(logprob, 0))


def _reply_html(span: Span, tokens: Sequence[Token], raw: str) -> str:
    """What an extension has changed stays plain, since the tokens are those of the raw text."""
    parts, position = [], 0
    for index, token in enumerate(tokens):
        start, end = token.start - span.offset, token.end - span.offset
        if start >= position and end <= len(span.text) and span.text[start:end] == raw[token.start : token.end]:
            chance = probability(token.chosen.logprob)
            marks = f'data-token="{span.reply} {index}" style="--p:{1 if chance is None else chance:.2f}"'
            parts += [escape(span.text[position:start]), _token_html(span.text[start:end], marks)]
            position = end
    return "".join([*parts, escape(span.text[position:])])


def _typed_html(vocabulary: Vocabulary, text: str) -> str:
    """The tokens that share a character are shown as one."""
    decoder, parts, ids = codecs.getincrementaldecoder("utf-8")("replace"), [], []
    for token in vocabulary.spell(text, specials=True):
        ids.append(str(token))
        if piece := decoder.decode(vocabulary.pieces[token]):
            parts.append(_token_html(piece, f'data-ids="{", ".join(ids)}"'))
            ids = []
    return "".join(parts)


def _token_html(text: str, marks: str) -> str:
    kind = " end" if not text else " line" if text.startswith("\n") else ""
    return f'<span class="token{kind}" {marks}>{escape(text)}</span>'
