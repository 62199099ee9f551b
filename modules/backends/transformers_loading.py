"""Load a transformers checkpoint with its own values, on the fastest path that computes the same."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from sentencepiece import SentencePieceProcessor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, TokenizersBackend
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import logging as transformers_logging

from modules.backends import devices
from modules.backends.architectures.decoder import Decoder
from modules.backends.architectures.registry import FAMILIES
from modules.backends.contract import Backend
from modules.backends.loading import require_room
from modules.backends.packer import MAPPED, Packer, as_quantised, fingerprint
from modules.backends.tuned import TunedBackend, wants_mtp
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.weights.checkpoint import EMBEDDING, HEAD, type_name
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import weight_files
from modules.weights.checkpoints.sizes import footprint
from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.support import stays_packed
from modules.weights.layer_sizes import expert_sizes, expert_weights
from modules.weights.lora import AdaptedCheckpoint
from modules.weights.safetensors_reader import Weights
from modules.weights.text_part import canonical_names, text_config
from modules.weights.tokenizers.contract import Tokenizer
from modules.weights.tokenizers.hugging_face import TransformersTokenizer

_MISTRAL: Final = ("ministral", "mistral", "mistral3", "pixtral", "voxtral")
_TEKKEN_SIZE: Final = 131072


def load_transformers(
    folder: Path, options: LoadOptions, adapters: Sequence[Adapter] = ()
) -> tuple[Backend, Tokenizer]:
    _quieten()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    tokenizer, text = _load_tokenizer(folder, config, options), text_config(config)
    family = FAMILIES.get(text.model_type)
    rename = canonical_names(text is not config, family.renamed if family else {})
    weights = Weights(folder, text, adapters, rename)
    reason = _unsupported_reason(folder, config, weights, options)
    if reason and options.weights != "exact" and (options.cpu_memory or not devices.is_on_cpu(options)):
        raise ModelError(f"--weights {options.weights} needs a tuned forward, or --cpu and room in memory ({reason}).")
    files, adapter_files = weight_files(folder), [file for each in adapters for file in each.files]
    needed = footprint(folder, on_cpu=True)._replace(expert_share=expert_weights(text) / max(weights.count, 1))
    if not (maps_experts := not reason and devices.is_on_cpu(options) and needed.must_map_experts(options.weights)):
        require_room(folder, options)
    identity = fingerprint([*files, folder / "config.json", *adapter_files])
    if reason or not family:
        # These imports take seconds.
        from modules.backends.general.loading import general_backend
        from modules.backends.general.tracing import Traces
        from modules.backends.general.transformers_network import load_network

        packer: Packer[Any] = Packer(devices.cpu_ops(options, Traces()), options.weights, files, adapter_files)
        model, how = load_network(folder, config, Weights(folder, config, adapters), packer, options)
        description = f"general path: transformers {how} ({reason})"
        return general_backend(model, packer.ops, description, options, weights.count, identity), tokenizer
    if is_quantised := hasattr(config, "quantization_config"):
        options = as_quantised(options, folder.name)
    packer = Packer(devices.tuned_ops(options, weights.dtype), options.weights, files, adapter_files, maps_experts)
    text.tie_word_embeddings = text.tie_word_embeddings or (
        getattr(config, "tie_word_embeddings", False) and HEAD not in weights
    )
    network = Decoder(family, AdaptedCheckpoint(weights, adapters, rename), packer, wants_mtp(options))
    weight_type = "MXFP4" if is_quantised else type_name(weights.dtype)
    backend = TunedBackend(network, weights.count, weight_type, options, is_quantised or maps_experts)
    backend.description += MAPPED if maps_experts else ""
    backend.name_caches(identity)
    return backend, tokenizer


def load_general_gguf(file: GgufFile, options: LoadOptions) -> Backend:
    """Load a GGUF file on the general path: packed where that is possible, and else dequantised by transformers."""
    from modules.backends.general.gguf_model import gguf_config, load_packed
    from modules.backends.general.loading import general_backend
    from modules.backends.general.tracing import Traces
    from modules.backends.general.transformers_network import load_gguf_network

    _quieten()
    on_cpu = devices.is_on_cpu(options)
    config = gguf_config(file, is_packed := on_cpu and stays_packed(file))
    options = (
        as_quantised(options, file.path.name, warns=False) if file.is_quantised else replace(options, weights="exact")
    )
    ops = devices.cpu_ops(options, Traces())
    if is_packed:
        model = load_packed(file, config, Packer(ops, "exact", file.paths))
        how = f"with the tuned CPU kernel, {file.type_name} weights (from GGUF)"
    else:
        model, place = load_gguf_network(file.path, config, on_cpu)
        how = f"{place} (unpacked from GGUF)"
    return general_backend(
        model, ops, f"general path: transformers {how}", options, file.count, fingerprint(file.paths)
    )


def _quieten() -> None:
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()


def _unsupported_reason(folder: Path, config: Any, weights: Weights, options: LoadOptions) -> str | None:
    size = footprint(folder, devices.is_on_cpu(options)).size(options.weights)
    if reason := devices.unsupported_reason(options, size):
        return reason
    text, stated = weights.config, json.loads((folder / "config.json").read_bytes())
    if text.model_type not in FAMILIES:
        return f"{text.model_type} has no tuned forward"
    if options.trust_remote_code and "auto_map" in stated:
        return "it has code of its own"
    if text is not config:
        stated = stated.get("text_config", {}) | {"quantization_config": stated.get("quantization_config")}
    if reason := FAMILIES[text.model_type].unsupported_reason(stated, text):
        return reason
    if weights.adapters and expert_sizes(text).number:
        return "the tuned forward runs experts only without adapters"
    readable = weights.dtype and EMBEDDING in weights
    return None if readable else "the tuned forward reads only plain safetensors"


def _load_tokenizer(folder: Path, config: Any, options: LoadOptions) -> TransformersTokenizer:
    declared = get_tokenizer_config(folder)
    has_own_code = options.trust_remote_code and "auto_map" in declared
    if (folder / "tokenizer.model").is_file() and not ((folder / "tokenizer.json").is_file() or has_own_code):
        tokenizer = _load_sentencepiece(folder, declared)
    else:
        # Older checkpoints of Mistral's have another regex than the Tekken tokenizer that they were trained with.
        is_tekken = config.model_type in _MISTRAL and config.get_text_config().vocab_size == _TEKKEN_SIZE
        fixes = {"fix_mistral_regex": True} if is_tekken and not has_own_code else {}
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=options.trust_remote_code, **fixes
        )
    if not tokenizer.encode("a", add_special_tokens=False):  # transformers makes up an empty one
        raise ModelError("its tokenizer files are missing.")
    configs = [config, config.get_text_config()]
    with suppress(OSError):
        configs.append(GenerationConfig.from_pretrained(folder))
    return TransformersTokenizer(tokenizer, _end_tokens(configs))


def _load_sentencepiece(folder: Path, declared: dict[str, Any]) -> Any:
    """Load tokenizer.model with the generic class, because only that follows the file's merge order and normaliser."""
    try:
        model = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    except (OSError, RuntimeError) as error:
        raise ModelError("its tokenizer.model is damaged, or is not a SentencePiece model.") from error
    return TokenizersBackend.from_pretrained(folder, add_bos_token=declared.get("add_bos_token", model.bos_id() >= 0))


def _end_tokens(configs: list[Any]) -> list[int | None]:
    declared = (getattr(config, "eos_token_id", None) for config in configs)
    return [end for ids in declared for end in (ids if isinstance(ids, list) else [ids])]
