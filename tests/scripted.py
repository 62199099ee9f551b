"""A model that writes exactly the tokens that a test lists."""

import threading
import time

import numpy as np

from modules.backends.contract import Backend
from modules.models.local import LocalModel
from modules.weights.tokenizers.rwkv import GreedyTokenizer

EOS = 256


class Special(str):
    """A control token."""


class ScriptedBackend(Backend):
    """A step is a token id, a row of logits, an exception to raise, or an event to wait for first."""

    description = "scripted"
    budget = 10**9

    def __init__(self, steps, width, context_size, delay):
        self.steps, self.width, self.context_size, self.delay = steps, width, context_size, delay
        self.passes = 0
        self.prompts = []

    def cache_bytes(self, length):
        return length

    def open(self, source=()):
        self.prompts.append([])
        return {"prompt": self.prompts[-1], "steps": None}

    def forward(self, items):
        self.passes += 1
        time.sleep(self.delay)
        return [self._logits(*item[:3]) for item in items]

    def fork(self, cache):
        return {}

    def rewind_point(self, cache, length):
        return 0

    def rewind(self, cache, length):
        return 0

    def free(self, cache):
        pass

    def _logits(self, cache, tokens, count):
        if cache["steps"] is None:
            cache["prompt"] += tokens
        logits = np.full((count, self.width), -1e4, np.float32)
        if count:
            cache["steps"] = cache["steps"] or iter(self.steps)
            while isinstance(step := next(cache["steps"], EOS), threading.Event):
                step.wait(30)
            if isinstance(step, Exception):
                raise step
            if isinstance(step, np.ndarray):
                logits[-1, : len(step)] = step
            else:
                logits[-1, step] = 0
        return logits


def scripted(*script, tokenizer=None, context_size=None, delay=0.0, width=None):
    """Each text or bytes in the script becomes one token. After the script, the model writes EOS."""
    spelled = [step.encode() if isinstance(step, str) else step for step in script]
    if tokenizer is None:
        pieces = {byte: bytes([byte]) for byte in range(256)}
        ids = {piece: token for token, piece in pieces.items()}
        for piece in spelled:
            if isinstance(piece, bytes) and piece not in ids:
                ids[piece] = EOS + len(pieces) - 255
                pieces[ids[piece]] = piece
        tokenizer = GreedyTokenizer("bytes", pieces, frozenset({EOS}))
        tokenizer.specials = frozenset(ids[step.encode()] for step in script if isinstance(step, Special))
        spelled = [ids[step] if isinstance(step, bytes) else step for step in spelled]
    backend = ScriptedBackend(spelled, width or int(tokenizer.ids[-1]) + 1, context_size, delay)
    model = LocalModel("scripted", lambda: (backend, tokenizer))
    model.backend = backend
    return model


class OracleBackend(ScriptedBackend):
    def open(self, source=()):
        return []

    def fork(self, cache):
        return list(cache)

    def rewind_point(self, cache, length):
        return length

    def rewind(self, cache, length):
        del cache[length:]
        return length

    def _logits(self, cache, tokens, count):
        cache += tokens
        logits = np.full((count, self.width), -1e4, np.float32)
        for piece, logit in self.steps(b"".join(map(self.tokenizer.piece, cache)).decode(errors="replace")).items():
            logits[:, EOS if piece is None else self.tokenizer.encode(piece)[0]] = logit
        return logits


def oracle(next_logits, pieces=()):
    """A model whose logits are a function of the text so far: a dict by piece, in which None is EOS."""
    with scripted(*pieces) as source:
        backend = OracleBackend(next_logits, source.backend.width, None, 0)
    backend.tokenizer = source.tokenizer
    model = LocalModel("oracle", lambda: (backend, source.tokenizer))
    model.backend = backend
    return model


def job_count(model):
    return sum(not job.finished for job in list(model.engine._jobs))


def last_prompt(model):
    return b"".join(map(model.tokenizer.piece, model.backend.prompts[-1])).decode()


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
