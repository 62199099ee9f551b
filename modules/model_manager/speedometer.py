"""The model's current and latest speeds, over the page's and the APIs' replies together."""

import threading

from modules.generation.reply import Reply


class Speedometer:
    """`decode` and `prompt` are the decode and prefill speeds of the latest finished reply, in tokens a second."""

    def __init__(self) -> None:
        self._decoding: dict[tuple[threading.Thread, int], float] = {}
        self.decode: float | None = None
        self.prompt: float | None = None

    def note(self, reply: Reply) -> None:
        """Record a reply's speed. Call it from the thread that reads the reply."""
        key = threading.current_thread(), reply.index
        if not reply.finish_reason:
            self._decoding[key] = reply.tokens_per_second
            return
        self._decoding.pop(key, None)
        self.decode = reply.tokens_per_second or self.decode
        if reply.prompt_seconds and (prefilled := reply.prompt_tokens - reply.cached_tokens) > 1:
            self.prompt = prefilled / reply.prompt_seconds

    def now(self) -> list[float]:
        """Return the decode speed of each reply that is under way."""
        return [speed for (thread, _), speed in self._decoding.copy().items() if thread.is_alive()]
