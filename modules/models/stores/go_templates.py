"""Tell which of our Jinja templates writes the same turns as one of Ollama's Go templates."""

import logging
from typing import Final

from modules.core.files import File
from modules.core.paths import SHIPPED
from modules.models.stores.entry import Entry
from modules.weights.gguf.header import read_header

logger = logging.getLogger(__name__)

# The first row whose markers are all there counts. None stands for a format that only resembles a later one.
_MARKERS: Final = (
    (("<|im_sep|>",), None),
    (("<|im_start|>", "<|im_end|>"), "ChatML"),
    (("<|start_header_id|>", "<|eot_id|>"), "Llama 3"),
    (("<start_of_turn>", "<end_of_turn>"), "Gemma"),
    (("[INST]", "<<SYS>>"), "Llama 2"),
    (("[SYSTEM_PROMPT]",), None),
    (("[INST]", "[/INST]"), "Mistral"),
    (("<|assistant|>", "<|end|>"), "Phi-3"),
    (("<|assistant|>", "</s>"), "Zephyr"),
    (("### Instruction:", "### Response:"), "Alpaca"),
    (("USER:", "ASSISTANT:"), "Vicuna"),
)


def jinja_template(entry: Entry) -> str | None:
    """Return the Jinja template for an Ollama model whose GGUF has none, and log the outcome."""
    if not entry.go_template or "tokenizer.chat_template" in read_header(entry.path).metadata:
        return None
    text = File.read(entry.go_template).text()
    name = next((name for markers, name in _MARKERS if all(marker in text for marker in markers)), None)
    if name:
        logger.info("%s has only a Go template, so the matching Jinja one is used: %s.", entry.name, name)
        return (SHIPPED / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    logger.warning("%s has only a Go template, and no Jinja one matches it. Choose a template to chat.", entry.name)
    return None
