"""How a reply was made, in an exported chat: its receipt, and its tokens with their log-probabilities."""

import base64
import json
import math
import zlib
from dataclasses import replace
from typing import Any, Final, NamedTuple, Self

from pydantic import TypeAdapter

from modules.core.limits import LARGEST_REQUEST, MOST_FILE_VALUES, json_values, require_at_most, require_shallow
from modules.core.messages import Chat
from modules.core.openai_messages import chat_from_json
from modules.core.settings import Settings
from modules.errors import InputError
from modules.replies.receipts import Receipt, load_receipt, load_tokens
from modules.replies.tokens import ScoredToken, Token
from modules.storage.database import Store

_RECEIPT, _TOKENS, _CHAT = TypeAdapter(Receipt), TypeAdapter(list[Token]), TypeAdapter(Chat)
_LEAST_LOGPROB: Final = -9999.0  # JSON has no infinity


class Provenance(NamedTuple):
    receipt: Receipt
    tokens: list[Token]

    @classmethod
    def load(cls, store: Store, message: int) -> Self | None:
        try:
            return cls(load_receipt(store, message), load_tokens(store, message))
        except InputError:
            return None

    def as_json(self) -> dict[str, Any]:
        """Return it for an export.

        A token is `[start, end, chosen, alternatives]`, and a choice `[id, text, logprob, kind]`.
        """
        tokens = [(start, end, _written(chosen), list(map(_written, top))) for start, end, chosen, top in self.tokens]
        return {"receipt": vars(self.receipt), "tokens": tokens}

    @classmethod
    def parse(cls, given: dict[str, Any] | str) -> Self:
        """Read what `as_json` or `packed` gave. A mistake is a ValueError."""
        try:
            values = _unpacked(given) if isinstance(given, str) else given
            json.dumps(values, ensure_ascii=False).encode()  # fails on half of a surrogate pair
            tokens = [
                (start, end, _read(chosen), list(map(_read, top))) for start, end, chosen, top in values["tokens"]
            ]
            receipt = _RECEIPT.validate_python(values["receipt"])
            if isinstance(receipt.prompt, dict):
                _CHAT.validate_python(vars(chat_from_json(receipt.prompt)))
            settings = Settings.parse(receipt.settings).model_dump(mode="json", exclude_unset=True)
            return cls(replace(receipt, settings=settings), _TOKENS.validate_python(tokens))
        except (TypeError, KeyError, RecursionError, zlib.error) as error:
            raise ValueError("it is not a receipt with its tokens") from error


def packed(data: bytes) -> str:
    """Compress JSON as one short text."""
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _unpacked(text: str) -> Any:
    data = zlib.decompressobj().decompress(base64.b64decode(text), LARGEST_REQUEST)
    require_at_most("it", json_values(data), MOST_FILE_VALUES, "values")
    require_shallow("it", values := json.loads(data))
    return values


def _written(choice: ScoredToken) -> list[object]:
    """Return it for JSON. A log-probability that the model did not tell is NaN here, and null in JSON."""
    logprob = None if math.isnan(choice.logprob) else max(choice.logprob, _LEAST_LOGPROB)
    return [choice.id, choice.text, logprob, choice.kind]


def _read(choice: Any) -> list[object]:
    token, text, logprob, kind = choice
    return [token, text, math.nan if logprob is None else logprob, kind]
