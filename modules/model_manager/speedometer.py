"""How fast the model is writing now, for the page and the APIs together, and how fast it was last."""

import threading

from modules.generation.reply import Reply


class Speedometer:
    def __init__(self) -> None:
        self._writing: dict[tuple[threading.Thread, int], float] = {}
        self.decode: float | None = None
        self.prompt: float | None = None

    def note(self, reply: Reply) -> None:
        """From the thread that reads the reply."""
        key = threading.current_thread(), reply.index
        if not reply.finish_reason:
            self._writing[key] = reply.tokens_per_second
            return
        self._writing.pop(key, None)
        self.decode = reply.tokens_per_second or self.decode
        if reply.prompt_seconds and (read := reply.prompt_tokens - reply.cached_tokens) > 1:
            self.prompt = read / reply.prompt_seconds

    def now(self) -> list[float]:
        """Tokens a second, for each reply that is under way."""
        return [speed for (thread, _), speed in self._writing.copy().items() if thread.is_alive()]
