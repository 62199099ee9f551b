"""The whole application around a scripted model, as a process that can be timed or killed.

python -m tests.scripted_server DATA_DIR PORT TOKENS TOKENS_A_SECOND [TOKENIZER]

It prints its URL, and then the time at which each reply's last token was written.
"""

import os
import sys
import threading
import time
from pathlib import Path

from tests.scripted import scripted
from tests.servers import serving

WORDS = "The river ran **quietly** past the old mill, and nobody in the town had seen it otherwise.\n\n"


class Ending(threading.Event):
    def wait(self, timeout=None):
        print(time.time(), flush=True)


def make_model(tokens, speed, tokenizer_name=None):
    if not tokenizer_name:
        return scripted(*"x" * tokens, Ending(), delay=1 / speed)
    from transformers import AutoTokenizer

    from modules.weights.tokenizers.hugging_face import TransformersTokenizer

    tokenizer = TransformersTokenizer(AutoTokenizer.from_pretrained(tokenizer_name))
    script = tokenizer.encode(WORDS * tokens)[:tokens]
    model = scripted(*script, Ending(), min(tokenizer.ends), tokenizer=tokenizer, context_size=8192, delay=1 / speed)
    model.backend.prefill_chunk = 8192  # as if the prompt were cached
    return model


if __name__ == "__main__":
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    folder, port, tokens, speed, *name = sys.argv[1:]
    with serving(make_model(int(tokens), int(speed), *name), Path(folder), port=int(port)) as server:
        print(server.url, flush=True)
        sys.stdin.read()
