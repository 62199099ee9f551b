"""Our stop matcher, for people who call `transformers.generate` themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import StoppingCriteria

from modules.core.settings import Settings
from modules.engine.detokenizer import Detokenizer
from modules.reply_formats.reply_parser import stop_rules
from modules.weights.tokenizers.hugging_face import TransformersTokenizer


class StopOnStrings(StoppingCriteria):  # type: ignore[misc]
    """Stops each row or beam at a stop string. `prompt_length` counts padding, and is 1 for an encoder-decoder."""

    def __init__(self, tokenizer: Any, custom_stopping_strings: str | Sequence[str], prompt_length: int) -> None:
        self._tokenizer = TransformersTokenizer(tokenizer)
        self._rules = stop_rules(Settings.parse({"custom_stopping_strings": custom_stopping_strings}))
        self._prompt_length = prompt_length
        self._texts: dict[tuple[int, ...], Detokenizer] = {}  # of the last step's rows, which beams reorder

    def __call__(self, input_ids: torch.Tensor, scores: Any = None, **_: Any) -> torch.Tensor:
        rows = [tuple(row) for row in input_ids[:, self._prompt_length :].tolist()]
        texts = {}
        for row in rows:
            known = self._texts.get(row[:-1]) if row else None
            texts[row] = text = known.copy() if known else self._new_text()
            self._read(text, row[-1:] if known else row)
        self._texts = texts
        return torch.tensor([texts[row].stop is not None for row in rows], device=input_ids.device)

    def text(self, output_ids: torch.Tensor) -> str:
        """Return one row of `generate`'s output as the reply's text, without the prompt and cut before its stop."""
        text = self._new_text()
        return self._read(text, output_ids[self._prompt_length :].tolist()) + text.release(finished=True)

    def _new_text(self) -> Detokenizer:
        follows_nothing = self._prompt_length <= 1 and bool(self._tokenizer.eos)  # as an encoder-decoder's text does
        return Detokenizer(self._tokenizer, self._rules, leading_space=follows_nothing)

    def _read(self, text: Detokenizer, tokens: Sequence[int]) -> str:
        released = []
        for token in tokens:
            if text.stop is not None or token in self._tokenizer.ends:
                break
            text.add_token(token)
            released.append(text.release())
        return "".join(released)
