"""What prefix caching and batching gain, and what samplers and constraints cost.

python -m benchmarks.engine [SIZE], or python -m benchmarks.engine sampling
"""

import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import yaml

from benchmarks.common import MODELS, print_header, print_row
from modules.app.bench import processor, prose
from modules.core.settings import Settings
from modules.engine.decode_state import DecodeState
from modules.engine.detokenizer import Detokenizer
from modules.engine.sampling.sampler import Sampler
from modules.loader import load_model
from modules.models.model import Model
from modules.reply_formats.reply_parser import stop_rules
from modules.text_generation import generate_reply
from modules.weights.tokenizers.rwkv import GreedyTokenizer

ROUNDS = 3
VOCABULARY = 262_144
ENDLESS: dict[str, Any] = {"temperature": 0.7, "seed": 0, "ban_eos_token": True}
STORY = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
LOADED: dict[str, Any] = ENDLESS | {
    "top_p": 0.9,
    "min_p": 0.05,
    "repetition_penalty": 1.1,
    "dry_multiplier": 0.8,
    "custom_stopping_strings": [f"\nSpeaker {number}:" for number in range(20)],
    "json_schema": STORY,
}


def turn(text: str) -> str:
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def prose_tokens(model: Model, start: int, count: int) -> str:
    tokenizer = model.require_vocabulary().tokenizer
    return b"".join(map(tokenizer.piece, tokenizer.encode(prose(start, 8 * count))[:count])).decode(errors="ignore")


def next_turn(model: Model, number: int) -> tuple[float, float]:
    """Return the seconds to the first token of a 2,000-token chat, cold and then one turn later."""
    chat = turn(prose_tokens(model, number, 1990))
    cold = generate_reply(model, chat, max_new_tokens=24, **ENDLESS).result()
    chat += f"{cold.text}<|im_end|>\n{turn('Thank you. Which of those points matters most, and why?')}"
    start = time.perf_counter()
    generate_reply(model, chat, max_new_tokens=1, **ENDLESS).result()
    return cold.prompt_seconds, time.perf_counter() - start


def together(model: Model, jobs: int, number: int) -> float:
    """Return tokens a second, from when every job has begun until the first one ends."""
    prompts = [turn(f"Write story number {number}{job} about a voyage.") for job in range(jobs)]
    begun, times = set(), []
    for reply in generate_reply(model, prompts, max_new_tokens=48, **ENDLESS):
        if reply.finish_reason:
            break
        begun.add(reply.index)
        if len(begun) == jobs:
            times.append(time.perf_counter())
    times = times[jobs:]
    whole_steps = (len(times) - 1) // jobs * jobs
    return whole_steps / (times[whole_steps] - times[0])


def decode_speed(model: Model, prompt: str, settings: dict[str, Any]) -> float:
    """Return tokens a second. Forced tokens would flatter a constraint, so only those that took a pass count."""
    times = [time.perf_counter() for _ in generate_reply(model, prompt, max_new_tokens=64, **settings)]
    return 1 / mean([later - earlier for earlier, later in pairwise(times) if later - earlier > 0.003][1:])


def medians(measure: Callable[[int], tuple[float, float]], rounds: int = ROUNDS) -> list[float]:
    return [median(side) for side in zip(*map(measure, range(rounds)), strict=True)]


def overhead(model: Model, context: int) -> None:
    prompt = turn(f"{prose_tokens(model, 9, context - 30)}\n\nNow write a long story about a voyage, as JSON.")
    greedy = {"temperature": 0, "ban_eos_token": True}
    plain, loaded = medians(lambda _: (decode_speed(model, prompt, greedy), decode_speed(model, prompt, LOADED)), 7)
    name = f"A preset with DRY, 20 stops and a JSON schema, at {context:,} tokens"
    print_row([name, f"{loaded:.1f} tokens/s", f"{plain:.1f} greedy", f"{1 - loaded / plain:.1%} slower"])


def sampling_seconds(settings: Settings, exponent: float) -> float:
    """Return the median time to sample a token after 2,000 others. Probabilities fall as rank ** -exponent."""
    generator = np.random.default_rng(0)
    logits = generator.permutation(20 - exponent * np.log(np.arange(1, VOCABULARY + 1))).astype(np.float32)
    tokenizer = GreedyTokenizer("bytes", dict.fromkeys(range(1, VOCABULARY - 64), b"a"), frozenset({0}))
    tokens, times = generator.zipf(1.2, 2000) % VOCABULARY, []
    sampler = Sampler(settings, tokenizer, tokens.tolist())
    state = DecodeState(tokenizer, sampler, Detokenizer(tokenizer, stop_rules(settings)), [], budget=1000)
    for state.generated in range(200, 300):
        row, start = logits.copy(), time.thread_time()
        candidates = state.candidates(row, tokens)
        assert candidates is not None
        sampler.choose(candidates, state.generated)
        times.append(time.thread_time() - start)
    return median(times)


def sampling() -> None:
    presets = sorted((Path(__file__).parents[1] / "presets").glob("*.yaml"))
    cases = {path.stem: yaml.safe_load(path.read_text()) for path in presets}
    cases |= {"Temperature 1": {}, "Temperature 0.7": ENDLESS}
    cases["Top-k, top-p and min-p"] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    print(f"{processor()}. Sampling one of {VOCABULARY:,} tokens.\n")
    print_header("Settings", "A likely token", "An open choice")
    for name, values in cases.items():
        times = (sampling_seconds(Settings.parse({"seed": 0} | values), exponent) for exponent in (2.5, 1.2))
        print_row([name, *(f"{seconds * 1e3:.2f} ms" for seconds in times)])


def decoding(name: str) -> None:
    with load_model(name, cpu=True, no_speculation=True) as model:
        print(f"{processor()}. {model.name}.\n")
        print_header("Measure", "With", "Without", "Ratio")
        one, eight = medians(lambda number: (together(model, 1, number), together(model, 8, number)))
        print_row(["8 jobs at once", f"{eight:.1f} tokens/s", f"{one:.1f} for one", f"{eight / one:.2f}×"])
        overhead(model, 200)
        overhead(model, 4000)
        cold, cached = medians(lambda number: next_turn(model, number))
        print_row(
            [
                "The next turn of a 2,000-token chat",
                f"{cached:.2f} s",
                f"{cold:.1f} s cold",
                f"{cold / cached:.0f}× sooner",
            ]
        )


if __name__ == "__main__":
    choice = sys.argv[1] if len(sys.argv) > 1 else "360M"
    if choice == "sampling":
        sampling()
    else:
        decoding(MODELS[choice])
