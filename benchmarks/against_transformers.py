"""Prefill speed, decode speed and memory beside `transformers.generate`, on a CPU.

python -m benchmarks.against_transformers [135M] [360M] [1.7B]
"""

import re
import sys
import time
from statistics import median

from llvmlite.binding import get_host_cpu_features

from benchmarks.common import MODELS, Side, print_header, print_row
from modules.app.bench import processor, prose
from modules.weights.checkpoints.local import weight_files
from modules.weights.download.hub import fetch_model

ROUNDS = 3
WORK = {"135M": (1200, 64), "360M": (1200, 48), "1.7B": (600, 24)}  # characters of prompt, tokens of reply
QUESTIONS = ("Explain how tides work, in detail.", "Write a long story about a lighthouse.", "Write a CSV parser.")
TEMPERATURE = 0.7


def question(number: int) -> str:
    return f"<|im_start|>user\n{QUESTIONS[number]}<|im_end|>\n<|im_start|>assistant\n"


class Ours:
    def __init__(self, name: str) -> None:
        from modules.loader import load_model

        self._model = load_model(name, cpu=True, no_speculation=True)

    def speeds(self, prompt: str, tokens: int) -> tuple[float, float]:
        from modules.text_generation import generate_reply

        start = time.perf_counter()
        replies = generate_reply(self._model, prompt, max_new_tokens=tokens, temperature=TEMPERATURE, seed=0)
        times = [(time.perf_counter(), reply) for reply in replies]
        (first, _), (last, reply) = times[0], times[-1]
        return reply.prompt_tokens / (first - start), (reply.completion_tokens - 1) / max(last - first, 1e-9)


class Transformers:
    def __init__(self, name: str, dtype: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer, logging

        logging.disable_progress_bar()
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._network = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self._times: list[float] = []

    def put(self, _: object) -> None:
        """As a streamer, this gets the prompt and then each token."""
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def speeds(self, prompt: str, tokens: int) -> tuple[float, float]:
        start, self._times = time.perf_counter(), []
        inputs = self._tokenizer(prompt, return_tensors="pt")
        self._network.generate(**inputs, max_new_tokens=tokens, do_sample=True, temperature=TEMPERATURE, streamer=self)
        times = self._times[1:]
        return inputs.input_ids.numel() / (times[0] - start), (len(times) - 1) / max(times[-1] - times[0], 1e-9)


def compare(size: str, prefill_peer: str) -> None:
    name, (characters, tokens) = MODELS[size], WORK[size]
    checkpoint = sum(path.stat().st_size for path in weight_files(fetch_model(name, lambda _: None)))
    ours, peers = Side(Ours, name), {dtype: Side(Transformers, name, dtype) for dtype in {"auto", prefill_peer}}
    for side in (ours, *peers.values()):
        side.call("speeds", "Warm up", 3)
    prompts, decodes = [], []
    for turn in range(ROUNDS):
        prompts.append([side.call("speeds", prose(turn, characters), 1)[0] for side in (ours, peers[prefill_peer])])
        decodes.append([side.call("speeds", question(turn), tokens)[1] for side in (ours, peers["auto"])])
    medians = [[median(side) for side in zip(*rounds, strict=True)] for rounds in (prompts, decodes)]
    speeds = [f"{our:.1f} / {their:.1f} = {our / their:.2f}×" for our, their in medians]
    print_row([size, *speeds, f"{checkpoint / 1e9:.2f} + {(ours.peak_memory() - checkpoint) / 1e9:.2f} GB"])
    for side in (ours, *peers.values()):
        side.close()


if __name__ == "__main__":
    # With bfloat16 instructions torch is fast but rounds the activations, so the fair peer for prefill is float32.
    has_bfloat16 = re.search(r"\+(avx512bf16|amx-bf16|bf16)\b", get_host_cpu_features().flatten())
    print(f"{processor()}. Prefill peer: transformers {'in float32' if has_bfloat16 else 'as it loads'}.\n")
    print_header("SmolLM2", "Prefill, tokens/s", "Decode, tokens/s", "Peak memory: checkpoint + ours")
    for size in sys.argv[1:] or MODELS:
        compare(size, "float32" if has_bfloat16 else "auto")
