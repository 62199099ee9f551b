"""How time and memory grow from a usual input to ten times that: python -m benchmarks.growth"""

import json
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from modules.api.bodies import load_json, parse_body
from modules.api.openai.requests import ChatRequest
from modules.conversation.chat_formats import Layout
from modules.conversation.context.lore import recall
from modules.conversation.context.macros import Macros
from modules.conversation.prompt import build_prompt
from modules.core.files import File, json_bytes
from modules.core.messages import Chat
from modules.core.openai_messages import from_openai
from modules.core.settings import Settings
from modules.core.stopping import Stops
from modules.filters.grammars import compile_grammar
from modules.importing.importer import Importer
from modules.loader import load_model
from modules.models.local import LocalModel
from modules.storage.content import Content
from modules.storage.database import Store
from modules.storage.library.lorebooks import parse_lorebook
from modules.ui.shared.markdown import Renderer, as_typed

Work = Callable[[], object]
SENTENCE = "The river ran quietly past the old mill, and nobody had seen it otherwise. "


def messages(count: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[at % 2], "content": f"{at} {SENTENCE * 3}"} for at in range(count + 1)]


def rules(count: int) -> str:
    choice = " | ".join(f"r{at}" for at in range(count))
    return "\n".join([f"root ::= {choice}", *(f'r{at} ::= "{at}" [a-z]+' for at in range(count))])


def stopping(stops: list[str]) -> Work:
    matcher = Stops(stops)
    return lambda: [matcher.cut(word) for word in SENTENCE.split() * 70]


def importing(name: str, data: bytes) -> None:
    with TemporaryDirectory() as folder:
        Importer(Store(Path(":memory:")), Content(Path(folder))).anything(File(name, data))


def lore(count: int) -> Work:
    book = parse_lorebook({"entries": [{"keys": [f"key{at}"], "content": SENTENCE} for at in range(count)]}, "book")
    return partial(recall, [book], [SENTENCE * 3] * 4, Macros("Odo", "Pip"), len, 2000)


def cases(model: LocalModel) -> dict[str, tuple[int, Callable[[int], Work]]]:
    """Return each case's usual size, and a function that makes its work for a size."""
    schema, grammar = partial(compile_grammar, "json_schema"), partial(compile_grammar, "grammar_string")
    truncating = Settings(truncation_length=8192)
    return {
        "Characters of a prompt": (30_000, lambda n: partial(model.fit, (SENTENCE * n)[:n], truncating)),
        "Messages in a request": (
            200,
            lambda n: lambda: parse_body(load_json(json_bytes({"messages": messages(n)}), "It"), ChatRequest),
        ),
        "Messages through a template": (
            200,
            lambda n: partial(build_prompt, model, Chat(from_openai(messages(n))), Settings(), Layout(), drop=True),
        ),
        "Stops, over 1,000 tokens": (100, lambda n: stopping([f"\nName{at}:" for at in range(n)])),
        "Characters of a stop": (400, lambda n: stopping(["x" * n])),
        "Properties of a schema": (100, lambda n: partial(schema, {"properties": {f"p{at}": {} for at in range(n)}})),
        "Levels of a schema": (10, lambda n: partial(schema, json.loads('{"items":' * (n - 1) + "{" + "}" * n))),
        "Rules of a grammar": (100, lambda n: partial(grammar, rules(n))),
        "Choices": (500, lambda n: partial(compile_grammar, "choices", [f"label {at}" for at in range(n)])),
        "Lorebook entries": (500, lore),
        "Placeholders in a card": (500, lambda n: partial(Macros("Odo", "Pip").fill, "{{char}} {{roll:d6}} {{a " * n)),
        "Lines of a YAML card": (
            500,
            lambda n: partial(importing, "a.yaml", b"context: |\n" + f"  {SENTENCE}\n".encode() * n),
        ),
        "Rows of a history": (
            500,
            lambda n: partial(importing, "a.json", json_bytes({"internal": [[SENTENCE, SENTENCE]] * n})),
        ),
        "Paragraphs of a reply": (100, lambda n: lambda: Renderer().reply(f"{SENTENCE} **a** $b [c\n\n" * n)),
        "Open code fences in a message": (500, lambda n: partial(as_typed, "```python\n" * n)),
    }


def measure(work: Work) -> tuple[float, float]:
    """Return the least processor time of three runs in ms, and the peak of Python's own allocations in MB."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times) * 1000, peak / 2**20


def main() -> None:
    with load_model("HuggingFaceTB/SmolLM2-135M-Instruct", cpu=True) as model:
        assert isinstance(model, LocalModel)
        print("| Input | Size | Time, ms | Memory, MB |\n| --- | --- | --- | --- |")
        for name, (size, make) in cases(model).items():
            (time_1, memory_1), (time_10, memory_10) = measure(make(size)), measure(make(10 * size))
            figures = f"{time_1:.1f} → {time_10:.1f} | {memory_1:.2f} → {memory_10:.2f}"
            print(f"| {name} | {size:,} → {10 * size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
