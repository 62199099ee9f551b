"""Write a reply again from its receipt, to see whether it comes out the same. Nothing is stored."""

from collections.abc import Sequence
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

from modules.conversation.thinking_budget import ThinkingBudget
from modules.errors import UnavailableError
from modules.extensions import Extension
from modules.generation.loop import Generation
from modules.model_manager.host import ModelHost
from modules.models.model import Model
from modules.replies.background import BackgroundReply
from modules.replies.receipts import Receipt
from modules.text_generation import generate_reply

_SHOWN_AFTER: Final = 120  # characters, once the two have parted
_HOOK: Final = "logits_processor_modifier"
_UNKNOWN: Final = "unknown"


class Comparison(NamedTuple):
    same: str
    then: str
    """What the reply goes on with, where the two part."""
    now: str


class Replay(BackgroundReply):
    """A reply written again from its receipt.

    Output modifiers are left out: they cannot change the raw text, and some of them speak it.
    """

    def __init__(self, host: ModelHost, receipt: Receipt, extensions: Sequence[Extension]) -> None:
        receipt.require_prompt()
        self._receipt = receipt
        self.changes: list[str] = []
        """What is not as it was."""

        def begin(model: Model) -> Generation:
            processors = [each for each in extensions if each.name in receipt.processors and each.has(_HOOK)]
            self.changes = _changes(receipt, model, processors)
            hooks = [SimpleNamespace(**{_HOOK: getattr(each.script, _HOOK)}) for each in processors]
            filters = [ThinkingBudget(*receipt.thinking)] if receipt.thinking else []
            prompt = receipt.prompt_for(model)
            settings: dict[str, Any] = receipt.settings | (
                {} if model.capabilities.filters else {"token_healing": False}
            )
            return generate_reply(model, prompt, extensions=hooks, filters=filters, **settings)

        super().__init__(host, begin)

    def compare(self) -> Comparison:
        """Compare it with the receipt. A reply that was cut short is compared as far as it goes."""
        is_over, then = self.done, self._receipt.text
        now = self.reply.raw_text if self.reply else ""
        same = commonprefix([then, now])
        if (same == then and not self._receipt.is_whole) or (same == now and not is_over):
            return Comparison(same, "", "")
        return Comparison(same, then[len(same) :][:_SHOWN_AFTER], now[len(same) :][:_SHOWN_AFTER])

    def record(self, finished: bool) -> None:
        if self.was_unloaded and not finished:
            raise UnavailableError("The model was unloaded during the replay.")
        same, _, now = self.compare()
        if len(now) == _SHOWN_AFTER or (same == self._receipt.text and not self._receipt.is_whole):
            self.cancel()


def _changes(receipt: Receipt, model: Model, processors: Sequence[Extension]) -> list[str]:
    pairs = {
        "The model": (receipt.model, model.name),
        "Its revision": (receipt.revision, model.revision),
        "Its setup": (receipt.description, model.description),
    }
    changed = [
        f"{name} was {then or _UNKNOWN}, and is now {now or _UNKNOWN}."
        for name, (then, now) in pairs.items()
        if then != now
    ]
    missing = [name for name in receipt.processors if name not in {each.name for each in processors}]
    return changed[:1] + [f"The extension {name} is not loaded." for name in missing]
