"""Clients of every kind at once, which cancel, vanish, send nonsense and switch the model under each other.

    python -m tests.soak --seconds 1800 --seed 1

Each reply is compared with that of a model that was loaded for that alone. The seed fixes what each client does, though
not how they interleave.
"""

import argparse
import gc
import json
import logging
import os
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random

import httpx2
import psutil

from modules.core.limits import MB
from modules.core.memory import give_back
from modules.loader import load_model
from modules.text_generation import generate_reply
from modules.ui.settings.values import PageSettings
from tests.clients import april_stream, posting, widget_caller
from tests.scripted import eventually, job_count
from tests.servers import serving_flags
from tests.small_models import random_rwkv, random_transformer

CLIENTS, CASES = 5, 8
ALLOWED_GROWTH = 24 * MB
WORDS = ("river", "mill", "owl", "🦉", "鬱", "a", "\n", "###", "Alice:", "the old road")
EXTRAS = (
    {},
    {"temperature": 0},
    {"stop": ["e", "\n", "a "]},
    {"regex": "[a-f]{5,12}"},
    {"num_beams": 2},
    {"no_repeat_ngram_size": 2, "top_k": 20},
    {"banned_strings": ["e", "k"], "repetition_penalty": 1.2},
    {"choices": ["yes", "no", "perhaps"]},
)
ENDLESS = {"max_new_tokens": 900, "ban_eos_token": True}
NONSENSE = (
    b'{"prompt": "a"',
    b"\xff\xfe",
    b"[]",
    b'{"prompt": 7}',
    b'{"prompt": [999999]}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "n": 100000}',
    b'{"prompt": "a", "regex": "("}',
    b'{"prompt": "a", "custom_stopping_strings": "\\"open"}',
    b'{"prompt": "a", "preset": "../x"}',
    b'{"prompt": "a", "json_schema": ' + b'{"items":' * 300 + b"{}" + b"}" * 301,
)


class Interrupted(Exception):
    """The server said that it could not finish a reply."""


class Soak:
    def __init__(self, server, cases, expected, pause):
        self.server, self.cases, self.expected, self.pause = server, cases, expected, pause
        self.http = httpx2.Client(base_url=server.url, timeout=120, headers={"Connection": "close"})
        self.chat_tab, self.panel = widget_caller(self.http, "chat"), PageSettings(server).values()
        self.done, self.chat_replies = Counter(), {}
        self.switching, self.switches = threading.Lock(), 0

    def run(self, seed, seconds):
        """Each client also does everything once, so that a slow machine leaves nothing out."""
        actions = [self.complete, self.stream, self.twice, self.textgen, self.websocket, self.page]
        actions += [self.leave, self.leave_textgen, self.nonsense]
        deadline = time.monotonic() + seconds

        def client(number):
            chance = Random(f"{seed} {number}")
            while True:
                for action in chance.sample(actions + [self.switch] * (number == 0), len(actions) + (number == 0)):
                    self.attempt(action, chance)
                    time.sleep(self.pause)
                if time.monotonic() > deadline:
                    return

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(client, range(CLIENTS)))

    def attempt(self, action, chance):
        before = self.switches, self.switching.locked()
        try:
            action(chance)
            self.done[action.__name__] += 1
        except Interrupted as cause:
            assert before[1] or self.switching.locked() or self.switches != before[0], f"no switch explains {cause}"
            self.done["interrupted"] += 1

    def settle(self):
        """Memory in use, once nothing is left running. The model is always the same then, and newly loaded."""
        eventually(lambda: "tokenloom_jobs 0.0" in self.http.get("/metrics").text, 60)
        eventually(lambda: not job_count(self.server.host.model), 60)
        eventually(lambda: all(thread.name != "run" for thread in threading.enumerate()), 60)
        self.load(min(self.expected))
        give_back()
        return psutil.Process().memory_info().rss

    def complete(self, chance):
        case = chance.randrange(CASES)
        self.check(case, *self.completion(self.cases[case]))

    def stream(self, chance):
        case = chance.randrange(CASES)
        self.check(case, *self.streamed(self.cases[case]))

    def twice(self, chance):
        """A prompt that no cache has seen."""
        request = make_case(chance, chance.choice(EXTRAS))
        whole, joined = self.completion(request), self.streamed(request)
        assert whole == joined or whole[1] != joined[1], request

    def textgen(self, chance):
        prompt, params = split(self.cases[case := chance.randrange(CASES)])
        with self.events(prompt, params) as lines:
            *_, event, data = filter(None, lines)
        if event != "event: complete":
            raise Interrupted(data)
        self.check(case, json.loads(data.removeprefix("data: "))[0])

    def websocket(self, chance):
        prompt, params = split(self.cases[case := chance.randrange(CASES)])
        *_, last = april_stream(self.server.url, prompt, params)
        if not last["success"]:
            raise Interrupted(last)
        self.check(case, last["output"]["data"][0].removeprefix(prompt))

    def page(self, chance):
        """A reply that is stopped keeps a start of the one that is not."""
        chat, seed = self.chat_tab("open_chat", character="Assistant", count=9)["chat"], chance.randrange(3)
        view = {"chat": chat, "count": 9}
        settings = self.panel | {"seed": seed, "max_new_tokens": 40}
        del settings["family"]  # the same ones for every model
        intent = {"action": "send", "text": "Hello", "opening": "", "attachments": [], "request_id": chance.random()}
        frame = self.chat_tab("generate", **view, **intent, settings=settings)
        if chance.random() < 0.5:
            self.chat_tab("stop", chat=chat)
        while frame["busy"]:
            frame = self.chat_tab("follow", **view, version=frame["version"])
        if frame["failure"]:
            raise Interrupted(frame["failure"])
        if frame["accepted"]:
            *_, asked, reply = self.server.store.branch(chat)
            key, is_whole = (reply.details["model"], seed), reply.details["finish_reason"] != "cancelled"
            whole = self.chat_replies.setdefault(key, reply.text) if is_whole else self.chat_replies.get(key)
            assert asked.text == "Hello"
            assert whole == reply.text if is_whole else whole is None or whole.startswith(reply.text)

    def leave(self, chance):
        request = make_case(chance, ENDLESS | {"stream": chance.random() < 0.5, "n": chance.randint(1, 3)})
        with posting(self.server.url, "/v1/completions", request):
            time.sleep(chance.choice([0, 0.01, 0.05]))

    def leave_textgen(self, chance):
        with self.events(*split(make_case(chance, ENDLESS))) as lines:
            next(lines)

    def nonsense(self, chance):
        response = self.http.post("/v1/completions", content=chance.choice(NONSENSE))
        if response.status_code == 503:
            raise Interrupted(response.text)
        assert response.status_code == 400, response.text

    def switch(self, chance):
        self.load(chance.choice(sorted(self.expected)))

    def load(self, name):
        with self.switching:
            assert self.http.post("/v1/internal/model/load", json={"model_name": name}).json() == "OK"
            self.switches += 1

    def check(self, case, text, model=None):
        """Gradio's routes do not say which model answered."""
        right = [replies[case] for name, replies in self.expected.items() if model in (None, name)]
        assert text in right, (self.cases[case], model, text, right)

    def completion(self, request):
        answer = accepted(self.http.post("/v1/completions", json=request)).json()
        return answer["choices"][0]["text"], answer["model"]

    def streamed(self, request):
        response = accepted(self.http.post("/v1/completions", json=request | {"stream": True}))
        *events, end, _ = response.text.split("\n\n")
        chunks = [json.loads(event.removeprefix("data: ")) for event in events]
        assert end == "data: [DONE]"
        if "error" in chunks[-1]:
            raise Interrupted(chunks[-1])
        return "".join(chunk["choices"][0]["text"] for chunk in chunks), chunks[0]["model"]

    @contextmanager
    def events(self, prompt, params):
        event = self.http.post("/gradio_api/call/textgen", json={"data": [prompt, params]}).json()["event_id"]
        with self.http.stream("GET", f"/gradio_api/call/textgen/{event}") as response:
            yield response.iter_lines()


def accepted(response):
    if response.status_code == 503:
        raise Interrupted(response.text)
    assert response.is_success, response.text
    return response


def make_case(chance, extras):
    """Half of the prompts begin alike, so that prefixes are reused."""
    prompt = "Once upon a time " * chance.choice([0, 4]) + " ".join(chance.choices(WORDS, k=chance.randint(1, 12)))
    return {"prompt": prompt, "seed": chance.randrange(1000), "max_new_tokens": chance.randint(8, 32)} | extras


def split(request):
    return request["prompt"], {name: value for name, value in request.items() if name != "prompt"}


@contextmanager
def tracebacks():
    """What the server logs with one."""
    found, handler = [], logging.Handler()
    handler.emit = lambda record: record.exc_info and found.append(handler.format(record))
    loggers = [logging.getLogger(name) for name in ("modules", "uvicorn.error", "asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield found
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def soak(folder, seconds, seed, rounds=3, pause=0):
    """The first third warms the caches up. After it, memory must stay level. Returns how often each thing was done."""
    models, chance = folder / "models", Random(seed)
    paths = [random_transformer(models / name, name) for name in ("llama", "gpt2")]
    paths.append(random_rwkv(models / "rwkv.pth", "7"))
    cases, expected = [make_case(chance, EXTRAS[case % len(EXTRAS)]) for case in range(CASES)], {}
    for path in paths:
        with load_model(path, cpu=True, no_speculation=True) as model:
            expected[path.name] = [
                generate_reply(model, text, **rest).result().text for text, rest in map(split, cases)
            ]
    with serving_flags(folder, "--chat", "--model", "llama") as server, tracebacks() as logged:
        eventually(lambda: server.host.model, 120)
        clients, memory = Soak(server, cases, expected, pause), []
        with closing(clients.http):
            for number in range(rounds):
                clients.run(f"{seed} {number}", seconds / rounds)
                memory.append(clients.settle())
                held = f"{len(gc.get_objects()):,} objects, {threading.active_count()} threads"
                print(
                    f"round {number + 1}: {clients.done.total():,} actions, {memory[-1] / MB:.1f} MB, {held}",
                    flush=True,
                )
                assert not logged, logged[0]
    assert memory[-1] - max(memory[: rounds // 3]) < ALLOWED_GROWTH, [round(each / MB) for each in memory]
    return clients.done


if __name__ == "__main__":
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    parser = argparse.ArgumentParser(description="Mix clients and faults on a server with tiny models.")
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15, help="memory is measured after each")
    parser.add_argument("--pause", type=float, default=0, help="seconds that a client rests after each action")
    logging.getLogger("modules").addHandler(logging.NullHandler())  # each refusal would be a line
    with tempfile.TemporaryDirectory() as temporary:
        print(dict(soak(Path(temporary), **vars(parser.parse_args()))))
